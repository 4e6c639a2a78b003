"""Language models in this process, in the variants that the suite of families has no time for."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf

from epd.device.cpu import CpuDevice
from epd.engine.kv_store import Stores
from epd.engine.runner import Runner
from epd.engine.sampler import Sampler
from epd.engine.scheduler import Limits
from epd.engine.step import NO_STATE, Chunk, FirstToken, Step
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd.plan import Sampling, text_positions
from epd.settings import DeviceSettings
from tests.support import families, gemma4

TOKENS = tuple(range(20, 90))
NEXT = FirstToken(Sampling(max_tokens=1, logprobs=5), 0)
OPT_125M = {"word_embed_proj_dim": 120, "do_layer_norm_before": True}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 32, "partial_rotary_factor": 0.25}

VARIANTS = {
    "opt_125m": partial(families.opt, **OPT_125M),
    "opt_bare": partial(
        families.opt, **OPT_125M, enable_bias=False, layer_norm_elementwise_affine=False
    ),
    "qwen3_moe_renormalised": partial(
        families.text_model, kind="qwen3_moe", norm_topk_prob=True, **families.EXPERTS
    ),
    "qwen3_5_text_with_yarn": partial(
        families.text_model,
        kind="qwen3_5_text",
        head_dim=64,
        rope_parameters=YARN,
        **families.DELTA,
    ),
    "qwen3_5_moe": families.qwen3_5_moe,
    "gemma4": gemma4.gemma4,
    "gemma4_moe": gemma4.gemma4_moe,
}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    """Its model, and transformers' logprobs after the tokens."""
    folder = VARIANTS[request.param](tmp_path_factory.mktemp(request.param))
    model = open_model(str(folder))
    kind = hf.AutoModelForImageTextToText if model.vision else hf.AutoModelForCausalLM
    with torch.inference_mode():
        logits = kind.from_pretrained(folder, dtype=torch.float32)(torch.tensor([TOKENS])).logits
    return model, logits[0, -1].log_softmax(-1)


def last_sample(model, kernels, cuts, mixed_graphs=()):
    """A chunk of one token runs as a graph, as does one that fits `mixed_graphs`."""
    device, language = CpuDevice(DeviceSettings(kernels=kernels, threads=1)), model.language
    load = Loader(Weights(model.checkpoint.weight_files), device.kernels)
    runner = Runner(
        model.load_decoder(load, 128),
        None,
        Sampler(2, language.vocab_size, device),
        Stores.of(language, 5, 8, 16, device),
        Limits(128, 128, 2, 1),
        device,
    )
    runner.capture_graphs([2], list(mixed_graphs))
    positions = text_positions(len(TOKENS), language.position_axes)
    table, state = np.array([3, 1, 4, 0, 2], np.int32), NO_STATE
    for slot, (start, end) in enumerate(zip((0, *cuts), (*cuts, len(TOKENS)), strict=True)):
        next_token = NEXT if end == len(TOKENS) else None
        where = positions[start:end], table
        tail = state, ((end, slot),), table + 2
        chunk = Chunk(start, TOKENS[start:end], *where, (), next_token, *tail)
        (sample,), state = runner.start(Step(chunks=(chunk,)))(), slot
    return sample


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logprobs_agree_with_transformers(variant, kernels):
    model, expected = variant
    tokens, logprobs = zip(*last_sample(model, kernels, (30, 69)).top_logprobs, strict=True)
    assert list(tokens) == expected.topk(5).indices.tolist()
    assert logprobs == pytest.approx(expected.topk(5).values.tolist(), abs=1e-3)


def test_chunks_and_a_graph_give_the_bits_of_one_step(variant):
    model, _ = variant
    expected = last_sample(model, "cpu", ())
    assert last_sample(model, "cpu", (1, 2, 19, 33, 69)) == expected
    assert last_sample(model, "cpu", (2, 19, 35, 69), mixed_graphs=(16, 40)) == expected
