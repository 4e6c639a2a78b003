"""Start-up and the memory estimate, on the configs and tensor layouts of published models."""

import asyncio
import math
import os
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from epd.errors import StartupError
from epd.memory import Footprint
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd.settings import Compute
from epd_decode.grammar import Grammars
from epd_gateway import request
from epd_gateway.budget import Account, MemoryBudget
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning.group import Group
from epd_gateway.planning.planner import Planner
from epd_gateway.settings import GatewaySettings, LimitSettings
from epd_kernels.cpu import checks
from epd_kernels.reference import ReferenceKernels
from tests.support import hollow, published
from tests.support.requests import file_of

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
DTYPES["I32"] = torch.int32
LANGUAGE = re.compile(r"language_model|lm_head|^llm\.|^model\.(decoder|layers|embed_tokens|norm)\.")
UNUSED = re.compile(r"^mtp\.|audio")


@pytest.fixture(scope="module", params=published.MODELS)
def case(request, tmp_path_factory):
    facts, folder = published.MODELS[request.param], tmp_path_factory.mktemp("published")
    built = hollow.skeleton(facts)
    shapes = hollow.plain_shapes(facts, built)
    tensors = hollow.stored_tensors(facts, shapes)
    hollow.write_description(facts, folder)
    hollow.write_weights(tensors, folder / "model.safetensors")
    model = open_model(str(folder))
    footprint = Footprint.estimate(model, Compute(), on_gpu=True)
    yield SimpleNamespace(
        facts=facts, built=built, shapes=shapes, tensors=tensors, model=model, footprint=footprint
    )
    (folder / "model.safetensors").unlink()  # lest anything copy its tens of gigabytes of zeros


def values(shapes):
    return sum(map(math.prod, shapes))


def test_the_config_gives_exactly_the_published_number_of_parameters(case):
    assert values(case.shapes.values()) == case.facts.parameters
    if case.facts.stored_values:
        assert values(shape for _, shape in case.tensors.values()) == case.facts.stored_values


async def plan_of(model, prompt):
    length = model.context_length(None)
    planner = Planner(model, length, MediaSettings(), LimitSettings(), GatewaySettings())
    asked = request.Request(prompt, request.Options())
    parts, group = planner.media.parts_of(asked), Group(b"", b"", 16, length)
    planned = await planner.plan(asked, parts, group, Account(MemoryBudget(4 << 30)))
    await planner.media.close()
    return planned.plan


def test_a_request_is_planned_and_only_the_weights_are_missing(case, tmp_path, caplog):
    model = open_model(str(hollow.write_description(case.facts, tmp_path)))
    if model.vision:
        photo = request.Image(file_of(Image.new("RGB", published.PHOTO_SIZE), "JPEG"), "auto", "")
        plan = asyncio.run(plan_of(model, (request.Message("user", (photo, "What is this?")),)))
    else:
        plan = asyncio.run(plan_of(model, "The quick brown fox"))
        # Only OPT starts every prompt with a token.
        assert (plan.tokens[0] == 2) == (case.facts.config["model_type"] == "opt")
    assert sum(span.length for span in plan.spans) == case.facts.photo_tokens
    Grammars(model)
    assert "Structured output is off" not in caplog.text
    with pytest.raises(StartupError, match=r"lacks model\.safetensors"):
        Footprint.estimate(model, Compute(), on_gpu=True)


class Headers(Weights):
    """Gives tensors without memory, and notes which were asked for."""

    def __init__(self, files):
        super().__init__(files)
        self.asked = set()

    def raw(self, name):
        self.asked.add(name)
        stored = self._find(name)
        return torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device="meta")


class ReadsZeros(TorchFunctionMode):
    """For the few places where loading looks at values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("max", "isfinite", "cpu", "__float__") and args[0].is_meta:
            shape = args[0].shape if function.__name__ == "cpu" else ()
            return function(torch.zeros(shape, dtype=args[0].dtype))
        return function(*args, **kwargs or {})


def test_loading_finds_every_tensor_and_leaves_none_that_matters(case):
    model, weights = case.model, Headers(case.model.checkpoint.weight_files)
    layers = model.language.layers
    # Later layers repeat earlier ones, but a table of layer embeddings needs them all.
    if not any(getattr(layer.ffn, "layer_embedding_size", 0) for layer in layers):
        layers = layers[: 1 + max(map(layers.index, layers))]
    model = replace(model, language=replace(model.language, layers=layers))
    load = Loader(weights, ReferenceKernels(torch.device("meta"), torch.bfloat16))
    with ReadsZeros():
        model.load_decoder(load, 2)
        if model.vision:
            model.vision.load_tower(load)

    def is_needed(name):
        layer = LANGUAGE.search(name) and re.search(r"layers\.(\d+)", name)
        is_left_out = layer and int(layer[1]) >= len(layers)
        return not (is_left_out or name.startswith(model.skipped) or name.endswith("weight_shape"))

    unread = set(filter(is_needed, case.tensors.keys() - weights.asked))
    assert unread == set(hollow.unused_projections(case.built))


def test_the_estimate_of_the_weights_is_their_published_size(case):
    unused = hollow.unused_projections(case.built)
    sizes = {"language": 0, "vision": 0}
    for name, (dtype, shape) in case.tensors.items():
        if not UNUSED.search(name) and name not in unused:
            half = "language" if LANGUAGE.search(name) else "vision"
            sizes[half] += math.prod(shape) * hollow.BYTES[dtype]
    if not any("lm_head" in name for name in case.tensors):  # a tied head is laid out again
        sizes["language"] += 2 * case.built.lm_head.weight.numel()
    # Scales and zeros are wider in memory than in a file, by up to 5% of their matrix.
    most = 1.05 if "quantization_config" in case.facts.config else 1
    assert 0.998 <= case.footprint.language_bytes / sizes["language"] <= most  # without the norms
    assert case.footprint.vision_bytes == pytest.approx(sizes["vision"], rel=1e-5)


def test_the_estimate_of_the_pools_is_what_transformers_layers_keep(case):
    whole = window = state = 0
    for name, layer in case.built.named_modules():
        if name.endswith("linear_attn"):
            state += layer.conv_dim * (layer.conv_kernel_size - 1)
            state += layer.num_v_heads * layer.head_k_dim * layer.head_v_dim
        elif LANGUAGE.search(name) and name.endswith("self_attn") and hasattr(layer, "k_proj"):
            if getattr(layer, "is_sliding", False):
                window += 2 * layer.k_proj.out_features
            else:
                whole += 2 * layer.k_proj.out_features
    assert case.footprint.kv_bytes_per_token == 2 * whole
    assert case.footprint.state_bytes == 4 * state
    assert case.footprint.window_bytes_per_token == 2 * window


def test_its_heads_are_within_the_limits_of_the_kernels(case):
    for mixer in {layer.mixer for layer in case.model.language.layers}:
        if mixer.states:
            checks.delta_heads(mixer.key_heads, mixer.key_dim, mixer.heads, mixer.head_dim)
            assert 2 <= mixer.taps <= checks.MAX_TAPS
        else:
            pool = torch.empty(1, 2, mixer.kv_heads, 16, mixer.head_dim)
            checks.pool(pool, mixer.heads, mixer.head_dim)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_file_larger_than_the_hosts_memory_is_read(dtype, tmp_path):
    """The large Gemma 4 models have one of 50 GB, which Linux will not map for writing."""
    path, wanted = tmp_path / "model.safetensors", torch.arange(6).view(2, 3).to(DTYPES[dtype])
    hollow.write_weights({"large": ("BF16", (2**39,)), "small": (dtype, (2, 3))}, path)
    try:
        with path.open("r+b") as file:
            file.seek(-wanted.nbytes, os.SEEK_END)
            file.write(wanted.view(torch.uint8).numpy().tobytes())
        found = Weights([path]).raw("small")
    finally:
        path.unlink()
    assert (found.dtype, found.tolist()) == (wanted.dtype, wanted.tolist())
