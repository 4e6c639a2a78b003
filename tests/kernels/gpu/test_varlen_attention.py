import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.gpu.rig import (
    ON_CARD,
    ORACLE,
    Random,
    around,
    assert_close,
    backend,
    each_dtype,
    examples,
    ints,
    neighbours,
    seeds,
    wide,
)

LONG = around(64, 128, 729, 1024) if ON_CARD else around(64, 128)


@each_dtype
@pytest.mark.parametrize("dim", [16, 64, 72, 80, 128])
@examples(2)
@given(seed=seeds, lengths=st.tuples(around(1, 32), LONG).flatmap(st.permutations))
def test_matches_the_reference_and_a_segment_keeps_its_bits_alone(dtype, dim, seed, lengths):
    kernels, heads = backend(dtype), 16 if ON_CARD else 1 + (dim == 72)
    starts = [0, *itertools.accumulate(lengths)]
    qkv = Random(seed, dtype).normal(starts[-1], 3, heads, dim)

    together = kernels.varlen_attention(*qkv.unbind(1), ints(starts), max(lengths), 0.2)

    expected = ORACLE.varlen_attention(*wide(qkv).unbind(1), ints(starts), max(lengths), 0.2)
    assert_close(together, expected, dtype)
    # The same segment at another offset, between NaNs, under a looser bound.
    nans = qkv.new_full((3, 3, heads, dim), torch.nan)
    moved = torch.cat([nans, qkv[starts[1] :], nans])
    alone = kernels.varlen_attention(*moved.unbind(1), ints([3, 3 + lengths[1]]), 5000, 0.2)
    assert torch.equal(alone[3:-3], together[starts[1] :])


@each_dtype
def test_segments_on_each_side_of_every_step_and_tile(dtype):
    starts = [0, *itertools.accumulate(neighbours(1, 32, 64, 128))]
    qkv = Random(0, dtype).normal(3, starts[-1], 1, 72)
    actual = backend(dtype).varlen_attention(*qkv, ints(starts), 129, 0.2)
    assert_close(actual, ORACLE.varlen_attention(*wide(qkv), ints(starts), 129, 0.2), dtype)
