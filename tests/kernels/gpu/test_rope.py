import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epd_kernels.ops import BLOCK_SIZES
from tests.kernels.gpu.rig import (
    DEVICE,
    ORACLE,
    TOLERANCE,
    Random,
    among_nans,
    around,
    assert_close,
    backend,
    each_dtype,
    examples,
    ints,
    seeds,
    wide,
)

# (heads, KV heads, head size, block size)
SHAPES = [(7, 1, 128, 16), (4, 2, 16, 32), (3, 3, 72, 64), (2, 1, 80, 128), (6, 2, 64, 16)]
assert {shape[3] for shape in SHAPES} == set(BLOCK_SIZES)


@each_dtype
@examples(10)
@given(
    seed=seeds,
    shape=st.sampled_from(SHAPES),
    tokens=around(1, 16, 32),
    margin=st.sampled_from([0, 3]),
)
def test_rotates_and_writes_only_its_slots(dtype, seed, shape, tokens, margin):
    heads, kv_heads, dim, block_size = shape
    kernels, random = backend(dtype), Random(seed, dtype)
    fused = among_nans(random.normal(tokens, heads + 2 * kv_heads, dim), margin, margin)
    qkv = fused.split([heads, kv_heads, kv_heads], dim=1)
    angles = random.normal(tokens, dim // 2, scale=3.0).float()
    inputs = (*qkv, angles.cos(), among_nans(angles.sin(), 0, 8))
    slots = random.order(4 * block_size)[:tokens].to(DEVICE, torch.int32)
    pool = fused.new_full((4, 3, 2, kv_heads, block_size, dim), torch.nan)
    expected_pool, piecewise_pool = wide(pool), pool.clone()

    q = kernels.rope_write_kv(*inputs, pool[:, 1], slots)

    expected = ORACLE.rope_write_kv(*map(wide, inputs), expected_pool[:, 1], slots.cpu())
    assert_close(q, expected, dtype)
    bound = TOLERANCE[dtype]
    torch.testing.assert_close(wide(pool), expected_pool, rtol=bound, atol=bound, equal_nan=True)

    for part in (slice(0, 1), slice(1, None))[:tokens]:
        alone = kernels.rope_write_kv(*(x[part] for x in inputs), piecewise_pool[:, 1], slots[part])
        assert torch.equal(alone, q[part])
    assert torch.equal(piecewise_pool.nan_to_num(), pool.nan_to_num())


@each_dtype
@pytest.mark.parametrize("dim", [16, 72, 80])
def test_rotates_a_slice_of_a_fused_projection(dtype, dim):
    kernels, random = backend(dtype), Random(dim, dtype)
    x = among_nans(random.normal(19, 3, dim), 8, 8)
    angles = random.normal(19, dim // 2, scale=3.0).float()
    inputs = (x, angles.cos(), angles.sin())
    out = kernels.rope(*inputs)
    assert_close(out, ORACLE.rope(*map(wide, inputs)), dtype)
    assert torch.equal(kernels.rope(*(x[7:8] for x in inputs)), out[7:8])


@pytest.mark.parametrize(("dim", "pairs"), [(256, 32), (512, 256), (80, 3), (64, 0)])
def test_rotates_part_of_a_head_and_copies_the_rest(dim, pairs):
    kernels, random = backend(torch.float16), Random(0, torch.float16)
    q, k, v = among_nans(random.normal(3, 4, dim), 8, 8).split([2, 1, 1], dim=1)
    angles = random.normal(3, pairs, scale=3.0).float()
    angles, pool = (angles.cos(), angles.sin()), q.new_zeros(1, 2, 1, 16, dim)

    rotated = kernels.rope_write_kv(q, k, v, *angles, pool, ints([0, 1, 2]))

    assert_close(rotated, ORACLE.rope(wide(q), *map(wide, angles)), torch.float16)
    assert torch.equal(rotated[..., 2 * pairs :], q[..., 2 * pairs :])
    stored = torch.stack([kernels.rope(k, *angles), v])
    assert torch.equal(pool[0, :, 0, :3], stored[:, :, 0])
