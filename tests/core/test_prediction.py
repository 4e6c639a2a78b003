import pytest
from hypothesis import given
from hypothesis import strategies as st

from epd.prediction import Prediction

TEXT = list(range(100, 300))


def unforeseen(predicted, reply):
    """The reply's tokens that were not proposed, and the prediction's that did not appear."""
    prediction, missed = Prediction(predicted), 0
    for token in reply:
        missed += prediction.ahead(1) != [token]
        prediction.push(token)
    return missed, len(prediction) - prediction.accepted


@pytest.mark.parametrize(
    ("reply", "counts"),
    [
        (TEXT, (0, 0)),
        (TEXT[:50], (0, 150)),
        ([*TEXT, 1, 2], (2, 0)),
        ([*TEXT[:50], 1, *TEXT[51:]], (2, 1)),
        ([*TEXT[:50], 1, 2, 3, *TEXT[50:]], (4, 0)),
        (TEXT[:50] + TEXT[53:], (1, 3)),
        (TEXT[:50] + TEXT[80:], (2, 30)),
        (TEXT[:50] + TEXT[150:], (3, 100)),
        (TEXT[100:] + TEXT[:100], (6, 0)),
        ([*range(40), *TEXT], (41, 0)),
        (list(range(100)), (100, 200)),
    ],
)
def test_the_place_is_found_again_after_an_edit(reply, counts):
    assert unforeseen(TEXT, reply) == counts


def test_of_equal_lines_it_follows_the_one_after_the_edit():
    lines = [[1, 2, 3, 4, 10 + number] for number in range(20)]
    predicted = [token for line in lines for token in line]
    reply = [99 if token == 20 else token for token in predicted]
    assert unforeseen(predicted, reply) == (2, 1)


def test_any_token_id_is_a_token():
    tokens = [0, 0xD800, 0xDC00, 262_143]
    assert Prediction(tokens).ahead(9) == tokens
    assert unforeseen(tokens, tokens) == (0, 0)


@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 4)))
def test_no_more_is_accepted_than_the_reply_and_the_prediction_hold(predicted, reply):
    _, rejected = unforeseen(predicted, reply)
    assert 0 <= rejected <= len(predicted)
    assert len(predicted) - rejected <= len(reply)
