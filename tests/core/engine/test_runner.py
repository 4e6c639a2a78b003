"""The runner and the decoder, on layers that differ from each other."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from epd.engine import warm_up
from epd.engine.kv_store import Stores
from epd.engine.runner import Runner
from epd.engine.sampler import Sampler
from epd.engine.scheduler import Limits
from epd.engine.step import Chunk, FirstToken, Step
from epd.models.language import DecoderConfig, LayerConfig
from epd.models.layers import AttentionConfig, MlpConfig, RopeConfig
from epd.models.networks.decoder import Decoder
from epd.models.networks.loader import Loader
from epd.plan import Sampling, text_positions


def layer(heads, kv_heads, dim, theta, inner):
    rope = RopeConfig({"rope_type": "default", "rope_theta": theta}, dim)
    return LayerConfig(AttentionConfig(heads, kv_heads, dim, rope), MlpConfig(inner, "silu"))


CONFIG = DecoderConfig(50, 24, (layer(4, 2, 8, 1e2, 20), layer(3, 1, 32, 1e4, 9)), 1e-6, 64, False)
TOKENS = tuple(range(3, 43))
NEXT = FirstToken(Sampling(max_tokens=1, logprobs=3), 0)


class RandomWeights:
    def __init__(self):
        self.parameters = 0
        self._generator = torch.Generator().manual_seed(0)

    def __contains__(self, name):
        return name.endswith("weight")

    def tensor(self, name, *shape):
        self.parameters += np.prod(shape) * (len(shape) > 1)
        return torch.randn(shape, generator=self._generator) / shape[-1] ** 0.5 + (len(shape) == 1)

    raw = tensor


@pytest.fixture
def new_runner(cpu):
    def make(config=CONFIG, weights=None):
        decoder = Decoder(config, Loader(weights or RandomWeights(), cpu.kernels), "m", 64)
        stores, sampler = Stores.of(config, 6, 0, 16, cpu), Sampler(2, config.vocab_size, cpu)
        return Runner(decoder, None, sampler, stores, Limits(64, 48, 2, 1), cpu)

    return make


def run(runner, start, end, table, next_token=None):
    positions, table = text_positions(end)[start:], np.array(table, np.int32)
    step = Step(chunks=(Chunk(start, TOKENS[start:end], positions, table, (), next_token),))
    (output,) = runner.start(pickle.loads(pickle.dumps(step)))()
    return output


def test_the_pool_and_the_estimate_follow_what_each_layer_declares(new_runner):
    weights = RandomWeights()
    store = new_runner(weights=weights).stores.kv
    assert [tuple(cache.shape[1:]) for cache in store.layers] == [(2, 2, 16, 8), (2, 1, 16, 32)]
    assert store.block_bytes == 16 * 4 * CONFIG.kv_values_per_token == 16 * 4 * (32 + 64)
    assert weights.parameters == CONFIG.parameters


def test_chunks_a_graph_and_blocks_from_another_pool_give_the_bits_of_one_step(new_runner):
    whole, first, second = new_runner(), new_runner(), new_runner()
    expected = run(whole, 0, 40, [0, 1, 2], NEXT)
    assert run(first, 0, 7, [5]) is run(first, 7, 39, [5, 3, 1]) is None

    second.capture_graphs([2], [])
    blocks = first.stores.kv.run_buffer(3)
    first.stores.kv.read([5, 3, 1], blocks)
    second.stores.kv.write([2, 4, 0], blocks)
    warm_up.run_every_size(second)  # which must touch no block of a sequence
    assert run(second, 39, 40, [2, 4, 0], NEXT) == expected


def test_each_layer_turns_by_its_own_rope(new_runner):
    slower = replace(CONFIG, layers=(CONFIG.layers[0], layer(3, 1, 32, 1e5, 9)))
    runners = new_runner(), new_runner(slower)
    for runner in runners:
        run(runner, 0, 16, [0])
    equal = [
        torch.equal(a[0], b[0]) for a, b in zip(*(r.stores.kv.layers for r in runners), strict=True)
    ]
    assert equal == [True, False]
