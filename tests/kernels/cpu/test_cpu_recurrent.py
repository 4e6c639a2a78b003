import itertools

import pytest
import torch

from epd_kernels.ops import DeltaGates, StateBatch
from tests.kernels.cpu.cases import (
    REFERENCE,
    assert_close,
    ints,
    kernels,
    normal,
    same_bits,
    variants,
)

TOKENS = 21


class Conv:
    def __init__(self, taps, channels):
        self.state_shape = (taps - 1, channels)
        self.taps = normal(0, taps, channels)
        self.inputs = normal(1, TOKENS, channels + 3)

    def __call__(self, backend, inputs, states, batch):
        return backend.causal_conv(inputs[:, 3:], self.taps, states, batch)


class Delta:
    def __init__(self, key_heads, key_dim, heads, dim):
        self.state_shape = (heads, key_dim, dim)
        self.key_heads = key_heads
        self.widths = [key_heads * key_dim, key_heads * key_dim, heads * dim, heads, heads]
        self.inputs = 3 * normal(1, TOKENS, sum(self.widths))
        # From heads that forget nothing to heads that forget all at once.
        self.rates, self.bias = torch.logspace(-3, 2, heads), normal(2, heads)

    def __call__(self, backend, inputs, states, batch):
        q, k, v, decay, strength = inputs.split(self.widths, dim=1)
        q, k = (x.unflatten(1, (self.key_heads, -1)) for x in (q, k))
        gates = DeltaGates(decay, strength, self.rates, self.bias)
        v = v.unflatten(1, (len(self.rates), -1))
        return backend.delta_rule(q, k, v, gates, states, batch)


LAYERS = pytest.mark.parametrize(
    "layer",
    [
        Conv(2, 5),
        Conv(4, 1100),
        Conv(8, 32),
        Delta(1, 16, 1, 16),
        Delta(6, 48, 18, 80),
        Delta(1, 128, 2, 128),
        Delta(1, 256, 1, 256),
    ],
    ids=lambda layer: f"{type(layer).__name__}{layer.state_shape}",
)


def pool(layer, slots):
    """One layer's view of a pool that is NaN until it is written."""
    return torch.full((slots, 2, *layer.state_shape), torch.nan)[:, 1]


def run(backend, layer, states, *spans):
    """Each span is (first token, end, source). The state after token t goes to slot t, if any."""
    tokens = [token for first, end, _ in spans for token in range(first, end)]
    starts = [0, *itertools.accumulate(end - first for first, end, _ in spans)]
    targets = [token if token < len(states) else -1 for token in tokens]
    batch = StateBatch(ints(starts), ints([source for *_, source in spans]), ints(targets))
    return layer(backend, layer.inputs[tokens], states, batch)


@LAYERS
def test_it_is_right_and_every_backend_has_the_same_outputs_and_states(layer):
    states = pool(layer, 5)
    out = run(kernels(), layer, states, (0, TOKENS, -1))
    assert_close(out, run(REFERENCE, layer, pool(layer, 5), (0, TOKENS, -1)))
    for backend in variants():
        others = pool(layer, 5)
        assert same_bits(run(backend, layer, others, (0, TOKENS, -1)), out)
        assert same_bits(others, states)


@LAYERS
def test_a_sequence_may_stop_after_any_token_and_go_on_beside_any_other(layer):
    whole = run(kernels(), layer, pool(layer, 0), (0, TOKENS, -1))
    states, stepped = pool(layer, TOKENS), pool(layer, TOKENS)
    assert same_bits(run(kernels(), layer, states, (0, TOKENS, -1)), whole)
    steps = [run(kernels(), layer, stepped, (t, t + 1, t - 1)) for t in range(TOKENS)]
    assert same_bits(torch.cat(steps), whole)
    assert same_bits(stepped, states)

    tails = [layer.inputs[first:] for first in range(TOKENS + 1)]
    starts = [0, *itertools.accumulate(map(len, tails))]
    batch = StateBatch(ints(starts), ints(range(-1, TOKENS)), ints([-1] * starts[-1]))
    together = layer(kernels(), torch.cat(tails), states, batch)
    assert same_bits(together, torch.cat([whole[first:] for first in range(TOKENS)]))
    assert same_bits(states, stepped)


@pytest.mark.parametrize("layer", [Conv(4, 40), Delta(1, 16, 2, 32)], ids=["conv", "delta"])
def test_a_replay_follows_its_slots_later_values(layer):
    whole = run(kernels(), layer, pool(layer, 0), (0, TOKENS, -1))
    inputs, states = layer.inputs[:1].clone(), pool(layer, 2)
    batch = StateBatch(ints([0, 1]), ints([-1]), ints([0]))
    recording = kernels().record(lambda: layer(kernels(), inputs, states, batch))
    for token in range(1, 5):
        inputs[0], batch.sources[0], batch.targets[0] = layer.inputs[token], ~token & 1, token & 1
        assert same_bits(recording.launch()()[0], whole[token])
    batch.targets[0] = 2
    with pytest.raises(ValueError, match="slot is outside"):
        recording.launch()()


@pytest.mark.parametrize("layer", [Conv(4, 40), Delta(1, 16, 2, 32)], ids=["conv", "delta"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sources": [3]}, "slot is outside"),
        ({"sources": [-2]}, "slot is outside"),
        ({"targets": [1, 3]}, "slot is outside"),
        ({"targets": [1, 1]}, "target of another token"),
        ({"targets": [1, 0]}, "also a source"),
        ({"targets": [1]}, "targets must"),
        ({"query_starts": [0, 3]}, "starts must rise"),
        ({"query_starts": [0, 1, 2]}, "query_starts must"),
    ],
)
def test_a_bad_batch_is_refused(layer, changes, message):
    def call(**changes):
        fields = {"query_starts": [0, 2], "sources": [0], "targets": [1, 2], **changes}
        batch = StateBatch(**{name: ints(values) for name, values in fields.items()})
        layer(kernels(), layer.inputs[:2], pool(layer, 3), batch)

    call()
    with pytest.raises(ValueError, match=message):
        call(**changes)


@pytest.mark.parametrize(
    ("layer", "states", "message"),
    [
        (Conv(9, 4), torch.ones(1, 8, 4), "2 to 8 taps"),
        (Conv(3, 4), torch.ones(1, 1, 4), "states must"),
        (Conv(3, 4), torch.ones(1, 1, 4).expand(1, 2, 4), "contiguous"),
        (Delta(1, 16, 1, 16), torch.ones(1, 1, 16, 16).half(), "states must"),
        (Delta(1, 24, 1, 16), torch.ones(1, 1, 24, 16), "multiples of 16"),
        (Delta(1, 272, 1, 16), torch.ones(1, 1, 272, 16), "up to 256"),
        (Delta(2, 16, 3, 16), torch.ones(1, 3, 16, 16), "cannot share"),
    ],
)
def test_a_bad_shape_is_refused(layer, states, message):
    with pytest.raises(ValueError, match=message):
        run(kernels(), layer, states, (0, 1, -1))
