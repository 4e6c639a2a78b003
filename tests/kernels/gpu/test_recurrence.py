import itertools

import pytest
import torch

from epd_kernels.ops import DeltaGates, StateBatch
from tests.kernels.gpu.rig import (
    DEVICE,
    ON_CARD,
    ORACLE,
    Random,
    among_nans,
    assert_close,
    backend,
    each_dtype,
    ints,
    wide,
)

TOKENS = 70 if ON_CARD else 7


def batch_of(*chunks):
    """A chunk is (rows, source slot, {row: target slot})."""
    starts = [0, *itertools.accumulate(len(rows) for rows, _, _ in chunks)]
    targets = [saved.get(row, -1) for rows, _, saved in chunks for row in rows]
    batch = StateBatch(ints(starts), ints([source for _, source, _ in chunks]), ints(targets))
    return [row for rows, _, _ in chunks for row in rows], batch


def check_recurrence(run, expected, state_shape, dtype):
    """`run(rows, states, batch)` is right from a zero state, and may stop and go on anywhere."""
    pool = torch.full((6, 2, *state_shape), torch.nan, device=DEVICE)
    states, last = pool[:, 1], TOKENS - 1

    def step(*chunks):
        rows, batch = batch_of(*chunks)
        return run(rows, states, batch)

    whole = step((range(TOKENS), -1, {0: 0, 3: 1, last: 2}))
    assert_close(whole, expected, dtype)

    # From a snapshot in mid-chunk, from zeros again, and from a state younger than the taps.
    chunks = (range(4, TOKENS), 1, {last: 3}), (range(1), -1, {}), (range(1, 2), 0, {1: 4})
    empty = [(range(0), -1, {})] * 20  # as a graph's batch ends
    assert torch.equal(step(*chunks, *empty), whole[[*range(4, TOKENS), 0, 1]])
    assert torch.equal(states[3], states[2])
    assert torch.equal(step((range(2, 3), 4, {})), whole[2:3])
    assert pool[:, 0].isnan().all()
    assert states[5].isnan().all()


@each_dtype
@pytest.mark.parametrize(("taps", "channels"), [(4, 136), (2, 7), (8, 16)])
def test_the_convolution_is_right_and_has_the_same_bits_in_any_chunk(dtype, taps, channels):
    kernels, random = backend(dtype), Random(0, dtype)
    x, weights = random.normal(TOKENS, channels), random.normal(taps, channels).float()
    shape, (_, batch) = (taps - 1, channels), batch_of((range(TOKENS), -1, {}))
    expected = ORACLE.causal_conv(wide(x), wide(weights), torch.zeros(1, *shape).double(), batch)

    def run(rows, states, batch):
        return kernels.causal_conv(among_nans(x[rows], 8, 8), weights, states, batch)

    check_recurrence(run, expected, shape, dtype)


def test_the_convolution_finds_each_rows_sequence_among_many():
    random, lengths = Random(0, torch.float32), [1, 9, 1, 1, 2, 5, 1, 3, 1, 1, 4]
    rows, batch = batch_of(*((range(n), s, {n - 1: 11 + s}) for s, n in enumerate(lengths)))
    x, taps, states = random.normal(len(rows), 8), random.normal(4, 8), random.normal(22, 3, 8)
    expected_states = wide(states)
    y = backend(torch.float32).causal_conv(x, taps, states, batch)
    assert_close(y, ORACLE.causal_conv(wide(x), wide(taps), expected_states, batch), torch.float32)
    assert torch.equal(wide(states), expected_states)


# (type, key heads, heads, key size, value size)
DELTA_SHAPES = [(torch.float32, 2, 4, 48, 16), (torch.float16, 1, 1, 128, 32)]
if ON_CARD:
    DELTA_SHAPES += [(torch.bfloat16, 16, 32, 128, 128), (torch.float32, 1, 1, 256, 256)]


@pytest.mark.parametrize(("dtype", "key_heads", "heads", "key_dim", "dim"), DELTA_SHAPES, ids=str)
def test_the_delta_rule_is_right_and_has_the_same_bits_in_any_chunk(
    dtype, key_heads, heads, key_dim, dim, monkeypatch
):
    if not ON_CARD:  # so that a program takes several sequences here too
        monkeypatch.setattr("epd_kernels.triton.delta_rule._PROGRAMS_PER_MULTIPROCESSOR", 8)
    kernels, random = backend(dtype), Random(0, dtype)
    qk, v = (
        random.normal(TOKENS, 2 * key_heads, key_dim),
        random.normal(TOKENS, heads, dim, scale=30.0),
    )
    qk[5] *= 1e-4  # where the 1e-6 counts
    gates = random.normal(TOKENS, 2 * heads, scale=2.0)
    gates[2, 0], gates[5, 0] = -100, 100
    constants = random.normal(heads).float().abs() / 4, random.normal(heads).float()

    def run(rows, states, batch):
        q, k = among_nans(qk[rows], 8, 8).chunk(2, dim=1)
        taken = DeltaGates(*gates[rows].chunk(2, dim=1), *constants)
        return kernels.delta_rule(q, k, among_nans(v[rows], 8, 16), taken, states, batch)

    shape, (_, batch) = (heads, key_dim, dim), batch_of((range(TOKENS), -1, {}))
    on_host = DeltaGates(*gates.cpu().chunk(2, dim=1), *(x.cpu() for x in constants))
    expected = ORACLE.delta_rule(
        *qk.cpu().chunk(2, dim=1), v.cpu().float(), on_host, torch.zeros(1, *shape), batch
    )
    check_recurrence(run, expected, shape, dtype)
