"""The proposer that copies from earlier in a sequence."""

from hypothesis import given
from hypothesis import strategies as st

from epd.engine.speculation.repeats import _Text


def guesses(text, prompt_len, most=4):
    """What it proposes after each character from `prompt_len` on."""
    tokens, state = list(map(ord, text)), _Text()
    found = (state.guess(tokens[:length], most) for length in range(prompt_len, len(text) + 1))
    return [guess and "".join(map(chr, guess.tokens)) for guess in found]


def test_the_longest_match_wins_and_then_the_latest():
    assert guesses("abc1234 bc5678 abc", 18) == ["1234"]
    assert guesses("c1234 c5678 c", 11, most=2) == [None, "c5", "56"]


def test_a_loop_goes_round_for_as_many_tokens_as_are_wanted():
    assert guesses("xabab", 5, most=7) == ["abababa"]


def test_a_copy_goes_on_where_it_was_after_a_correction():
    source = "the quick brXwn fox; a wolf and a worm|"
    assert guesses(source + "the quick brow", len(source) + 10)[-1] == "n fo"


def test_a_longer_match_has_a_higher_grade():
    grades = [_Text().guess([*range(20), *range(n)], 1).grade for n in (1, 2, 4, 8)]
    assert grades == sorted(set(grades))


@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 262_143]), min_size=1, max_size=80),
    st.lists(st.integers(1, 9), min_size=80, max_size=80),
)
def test_a_guess_followed_a_longest_match_however_the_tokens_came(tokens, strides):
    state, length = _Text(), 0
    for stride in strides:
        if (length := length + stride) > len(tokens):
            break
        known, followers = tokens[:length], set()
        for size in range(1, 9):
            ends = (e for e in range(size, length) if known[e - size : e] == known[-size:])
            followers = {known[end] for end in ends} or followers
        guess = state.guess(known, 3)
        assert guess.tokens[0] in followers if followers else guess is None
