import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epd_kernels.ops import SamplingBatch
from tests.kernels.cpu.cases import (
    REFERENCE,
    assert_close,
    examples,
    ints,
    kernels,
    normal,
    same_bits,
    variants,
)
from tests.kernels.penalty_cases import penalty_case

VOCABULARIES = st.integers(1, 70) | st.sampled_from([1023, 1024, 1025, 5000, 49280])


def sample(backend, logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, first_key=0):
    rows = len(logits)
    batch = SamplingBatch(
        torch.full((rows,), float(temperature)),
        ints([top_k] * rows),
        torch.full((rows,), float(top_p)),
        torch.full((rows,), float(min_p)),
        (torch.arange(rows) + first_key) * 0x2545F4914F6CDD1D,
    )
    return backend.sample(logits, batch)


def drawn(logits, **settings):
    """Every token that many draws from one row produce."""
    return set(sample(kernels(), torch.as_tensor(logits).expand(3000, -1), **settings).tolist())


@examples(80)
@given(
    vocabulary=VOCABULARIES,
    spread=st.sampled_from([0.1, 3, 30]),
    tied=st.booleans(),
    temperature=st.sampled_from([0.7, 1, 2, 0.01, 0]),
    top_k=st.sampled_from([0, 1, 5, 50, 4000]),
    top_p=st.sampled_from([1, 0.93, 0.47, 1e-6, 0]),
    min_p=st.sampled_from([0, 0.05, 1]),
)
def test_sampling_picks_the_reference_token_in_any_batch(vocabulary, spread, tied, **settings):
    logits = (normal(vocabulary, 4, vocabulary + 1) * spread)[:, 1:]
    logits = logits.round() if tied else logits
    logits[:, 1::7] = -torch.inf
    tokens = sample(kernels(), logits, **settings)
    assert torch.equal(tokens, sample(REFERENCE, logits, **settings))
    assert sample(kernels(), logits[3:], first_key=3, **settings) == tokens[3]
    for backend in variants():
        assert torch.equal(sample(backend, logits, **settings), tokens)


def test_draws_follow_the_softmax():
    logits, draws = normal(0, 20), 100_000
    counts = sample(kernels(), logits.expand(draws, -1), temperature=1.5).bincount()
    expected = (logits / 1.5).softmax(0) * draws
    assert ((counts - expected) ** 2 / expected).sum() < 43.8  # chi-squared, 19 degrees, p = 0.001


def test_filters_keep_exactly_their_tokens_and_equal_logits_stay_together():
    logits = [math.log(p) for p in (0.15, 0.4, 0.05, 0.15, 0.25)]
    assert drawn(logits, top_k=2) == {1, 4}
    assert drawn(logits, top_k=3) == {0, 1, 3, 4}
    assert drawn(logits, top_p=0.64) == {1, 4}
    assert drawn(logits, top_p=0.66) == {0, 1, 3, 4}
    assert drawn(logits, top_k=2, top_p=0.6) == {1}
    assert drawn(logits, min_p=0.5) == {1, 4}


def test_thresholds_are_exact_in_a_large_flat_vocabulary():
    logits = normal(0, 5000) * 0.01
    ranked = logits.argsort(descending=True)
    assert drawn(logits, top_k=100) == set(ranked[:100].tolist())
    kept = int((logits.double().softmax(0)[ranked].cumsum(0) < 0.02).sum()) + 1
    assert drawn(logits, top_p=0.02) == set(ranked[:kept].tolist())


def test_greedy_ties_go_to_the_lower_token():
    logits = torch.zeros(1, 100)
    logits[0, [37, 38, 53, 99]] = 1
    assert sample(kernels(), logits, temperature=0) == 37


@pytest.mark.parametrize("settings", [{}, {"top_k": 10}, {"top_p": 0.999}, {"temperature": 1e38}])
def test_masked_tokens_and_nan_never_win(settings):
    logits = [-math.inf, math.nan] * 10 + [0.0, -math.inf, 0.0]
    assert drawn(logits, **settings) == {20, 22}


@examples(150)
@given(
    logits=st.lists(st.floats(width=32), min_size=1, max_size=40),
    temperature=st.floats(width=32) | st.just(1),
    top_k=st.integers(-1, 45),
    top_p=st.floats(width=32) | st.just(0.5),
    min_p=st.floats(width=32),
)
def test_any_floats_give_one_token_within_the_vocabulary(logits, **settings):
    row = torch.tensor([logits])
    token = sample(kernels(), row, **settings)
    assert 0 <= token < len(logits)
    assert all(sample(backend, row, **settings) == token for backend in variants())


@examples(40)
@given(vocabulary=VOCABULARIES, top=st.integers(0, 20), tied=st.booleans())
def test_logprobs_are_right_and_a_row_keeps_its_bits(vocabulary, top, tied):
    logits = (normal(top, 3, vocabulary + 1) * 4)[:, 1:]
    logits = logits.round() if tied else logits
    logits[:, 1::3] = -torch.inf
    tokens = ints([0, vocabulary // 2, vocabulary - 1])
    out, expected = kernels().logprobs(logits, tokens, top), REFERENCE.logprobs(logits, tokens, top)
    assert torch.equal(out.top_ids, expected.top_ids)
    assert_close((out.chosen, out.top), (expected.chosen, expected.top))
    for backend in variants():
        alone = backend.logprobs(logits[2:], tokens[2:], top)
        assert same_bits(alone.chosen, out.chosen[2:])
        assert same_bits(alone.top, out.top[2:])
        assert torch.equal(alone.top_ids, out.top_ids[2:])


@examples(25)
@given(seed=st.integers(0, 99), vocabulary=VOCABULARIES)
def test_penalties_have_the_specified_bits_on_every_backend(seed, vocabulary):
    logits, batch, expected = penalty_case(seed, vocabulary)
    for backend in (kernels(), *variants(), REFERENCE):
        assert same_bits(backend.penalise(logits, batch), expected)


def test_penalties_refuse_a_row_outside_the_counts():
    logits, batch, _ = penalty_case(0, 20)
    batch.count_rows[0] = len(batch.counts)
    with pytest.raises(ValueError, match="outside the counts"):
        kernels().penalise(logits, batch)
