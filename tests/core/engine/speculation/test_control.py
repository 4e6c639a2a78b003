"""How many tokens are proposed, on devices whose step times a test makes up."""

import random

import pytest

from epd.engine.sequence import Proposal
from epd.engine.speculation.control import Control
from epd.engine.speculation.odds import Odds


def speedup(sequences, right, row_cost, steps=1500, control=None):
    """Tokens a second, against plain steps. Each proposed token is right with that probability."""
    draw, control, odds = random.Random(0), control or Control(), Odds(Odds())
    proposal, tokens, total_s = Proposal("test", (0,) * 15), 0, 0.0
    plain_s = 1 + row_cost * sequences
    for _ in range(steps):
        counts = control.choose(sequences, [odds.chances("test", 0, 15)] * sequences, 64)
        for count in counts:
            came = [0]
            while len(came) <= count + 1 and draw.random() < right:
                came.append(0)
            came = [*came[1:], 1][: count + 1]
            odds.judge(proposal, came)
            tokens += len(came)
        total_s += (step_s := plain_s + row_cost * sum(counts))
        hiccup = 5 if draw.random() < 0.03 else draw.uniform(0.97, 1.03)
        control.measure(sequences, sum(counts), step_s * hiccup)
    return tokens / total_s / (sequences / plain_s)


@pytest.mark.parametrize(
    ("sequences", "right", "row_cost", "least"),
    [
        (1, 0.95, 0.03, 6),  # a copy
        (1, 0.6, 0.03, 1.9),
        (1, 0.05, 0.1, 0.97),  # free text
        (8, 0.3, 0.1, 0.97),
        (1, 0.7, 50, 0.97),  # bound by arithmetic
        (8, 0.7, 50, 0.97),
        (32, 0.7, 0.002, 1.7),  # as on a GPU, where even a batch has rows to spare
    ],
)
def test_it_takes_what_there_is_to_gain_and_loses_next_to_nothing(
    sequences, right, row_cost, least
):
    assert speedup(sequences, right, row_cost) >= least


def test_it_tries_again_after_a_time_in_which_rows_were_dear():
    speedup(1, 0.7, 50, control=(control := Control()))
    assert speedup(1, 0.7, 0.03, control=control) > 1.9


def test_the_likeliest_tokens_get_the_rows():
    (control := Control()).measure(3, 0, elapsed_s=1.0)
    assert control.choose(3, [[0.9, 0.8, 0.7], [0.01], [0.85, 0.3]], most=3) == [2, 0, 1]


def test_a_proposers_own_time_counts_against_it():
    control, chances = Control(), [[0.7**n for n in range(1, 9)]]
    control.measure(1, 0, elapsed_s=1.0)
    assert [control.depth(1, chances, token_s) for token_s in (0, 0.3, 0.9)] == [5, 2, 0]


def test_a_sequence_starts_from_its_workers_odds_and_soon_has_its_own():
    worker, proposal = Odds(), Proposal("test", (1,))
    for _ in range(100):
        Odds(worker).judge(proposal, [1])
    odds = Odds(worker)
    assert odds.chances("test", 0, 1)[0] > 0.95
    for _ in range(10):
        odds.judge(proposal, [2])
    assert odds.chances("test", 0, 1)[0] < 0.2
    assert odds.chances("test", 1, 1) == [0.5]  # another grade
