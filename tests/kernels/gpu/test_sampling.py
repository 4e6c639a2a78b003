import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epd_kernels.ops import MAX_TOP_LOGPROBS, SamplingBatch
from tests.kernels.gpu.rig import (
    DEVICE,
    ON_CARD,
    ORACLE,
    Random,
    among_nans,
    assert_close,
    backend,
    examples,
    ints,
    seeds,
    wide,
)
from tests.kernels.penalty_cases import penalty_case

VOCABULARIES = [7, 300, 4096, 4097, *([152064] if ON_CARD else [])]
each_vocabulary = pytest.mark.parametrize("vocabulary", VOCABULARIES)

# (temperature, top_k, top_p, min_p, noise key)
settings = st.tuples(
    st.sampled_from([1.0, 0.0, 0.3, 5.0, 1e-6]),
    st.sampled_from([0, 1, 5, 50, 4097, 10**6]),
    st.sampled_from([1.0, 0.93, 0.31, 1e-6]),
    st.sampled_from([0.0, 0.07, 1.0]),
    st.integers(-(2**63), 2**63 - 1),
)


def batch_of(rows):
    types = (torch.float32, torch.int32, torch.float32, torch.float32, torch.int64)
    columns = zip(zip(*rows, strict=True), types, strict=True)
    return SamplingBatch(*(torch.tensor(c, dtype=t, device=DEVICE) for c, t in columns))


def sample(logits, rows):
    return backend(torch.float32).sample(logits.to(DEVICE), batch_of(rows)).tolist()


def random_logits(seed, rows, vocabulary, ties):
    logits = Random(seed, torch.float32).normal(rows, vocabulary, scale=2.0)
    logits = logits.round() if ties else logits  # rounding also makes both zeros
    logits[:, seed % 3 :: 3] = -torch.inf
    return logits


@each_vocabulary
@examples(4)
@given(seed=seeds, rows=st.lists(settings, min_size=3, max_size=3), ties=st.booleans())
def test_picks_the_references_token_in_any_batch(vocabulary, seed, rows, ties):
    logits = random_logits(seed, len(rows), vocabulary, ties)
    together = sample(among_nans(logits, 8, 8), rows)
    assert together == ORACLE.sample(logits, batch_of(rows)).tolist()
    assert sample(logits[-1:], rows[-1:]) == together[-1:]


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "kept"),
    [
        (0, 1.0, 0.0, {0, 1, 2, 3, 4}),
        (2, 1.0, 0.0, {1, 2, 4}),  # a tie at the threshold stays together
        (4, 1.0, 0.0, {1, 2, 3, 4}),
        (0, 0.27, 0.0, {2}),
        (0, 0.29, 0.0, {1, 2, 4}),
        (0, 0.73, 0.0, {1, 2, 3, 4}),
        (3, 0.38, 0.0, {2}),  # top_p is a share of what top_k left
        (0, 1.0, 0.55, {1, 2, 3, 4}),
    ],
)
def test_filters_keep_exactly_their_tokens(top_k, top_p, min_p, kept):
    logits = torch.tensor([0.12, 0.22, 0.28, 0.16, 0.22]).log()[None]
    unfiltered = [(1.0, 0, 1.0, 0.0, key) for key in range(64)]
    winners = ORACLE.sample(logits.expand(64, -1), batch_of(unfiltered)).tolist()
    # Each key makes another token win unless a filter removes it.
    keys = [winners.index(token) for token in range(5)]
    tokens = sample(logits.expand(5, -1), [(1.0, top_k, top_p, min_p, key) for key in keys])
    assert {token for token in range(5) if tokens[token] == token} == kept


def test_the_smallest_noise_decides_a_flat_row_as_in_the_reference():
    logits, rows = torch.zeros(4, 50_000), [(1.0, 0, 1.0, 0.0, key) for key in range(4)]
    assert sample(logits, rows) == ORACLE.sample(logits, batch_of(rows)).tolist()


def test_greedy_ties_go_to_the_lower_token():
    logits = torch.full((2, 5000), -1.0)
    logits[0, [4500, 17]] = 3.0
    logits[1, [9, 4999]] = torch.tensor([-0.0, 0.0])
    assert sample(logits, [(0.0, 0, 1.0, 0.0, 0)] * 2) == [17, 9]


@pytest.mark.parametrize(
    "row", [(0.0, 0, 1.0, 0.0, 1), (1.0, 0, 0.5, 0.0, 2), (0.7, 3, 0.9, 0.1, 3)]
)
def test_any_row_gives_a_token_of_the_vocabulary(row):
    logits = torch.tensor([torch.nan, -torch.inf, torch.nan, 0.0, -torch.inf])[:, None].repeat(
        1, 11
    )
    logits[2, 6], logits[3, 8], logits[4, 10] = -5.0, torch.inf, -3e38
    assert sample(logits, [row] * 5) == [0, 0, 6, 8, 10]


@each_vocabulary
@pytest.mark.parametrize("top", [0, 1, MAX_TOP_LOGPROBS])
@examples(2)
@given(seed=seeds, ties=st.booleans())
def test_logprobs_match_the_reference_with_the_same_bits_in_any_batch(vocabulary, top, seed, ties):
    kernels, logits = backend(torch.float32), random_logits(seed, 2, vocabulary, ties) + 90
    tokens = ints([vocabulary - 1, seed % vocabulary])

    together = kernels.logprobs(among_nans(logits, 8, 8), tokens, top)

    expected = ORACLE.logprobs(wide(logits), tokens.cpu(), top)
    assert torch.equal(together.top_ids.cpu(), expected.top_ids)
    assert_close(together.chosen, expected.chosen, torch.float32)
    assert_close(together.top, expected.top, torch.float32)
    alone = kernels.logprobs(logits[1:], tokens[1:], 1)
    assert torch.equal(alone.chosen, together.chosen[1:])
    assert torch.equal(alone.top[:, :top], together.top[1:, :1])


def test_logprobs_show_a_nan_and_still_name_real_tokens():
    logits = torch.full((1, 7), torch.nan, device=DEVICE)
    result = backend(torch.float32).logprobs(logits, ints([0]), 3)
    assert result.chosen.isnan().all()
    assert result.top_ids.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("vocabulary", [7, 1024, 2051])
def test_penalties_have_the_specified_bits(vocabulary):
    logits, batch, expected = penalty_case(0, vocabulary, DEVICE)
    penalised = backend(torch.float32).penalise(among_nans(logits, 8, 8), batch)
    assert torch.equal(penalised.cpu().view(torch.int32), expected.view(torch.int32))
