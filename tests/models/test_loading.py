"""Checkpoints load as publishers ship them, or are refused at start-up with the reason."""

import re
import shutil

import pytest
import torch
from safetensors import safe_open

from epd.errors import StartupError
from epd.models.networks.loader import Loader
from epd.models.networks.rope import Rope
from epd.models.networks.weights import Weights
from epd.models.registry import FAMILIES, open_model
from epd_kernels import backends
from epd_kernels.reference import ReferenceKernels
from tests.support import families
from tests.support.checkpoints import edit_json

WITH_PICTURES = ["idefics3", *(make.__name__ for make in families.WITH_VIDEO)]


@pytest.fixture(scope="module")
def kernels():
    return backends.load("cpu", torch.device("cpu"), torch.float32, exact=True, threads=1)


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda name: shutil.copytree(folder_of(name), tmp_path / name)


class Recording(Weights):
    def __init__(self, files):
        super().__init__(files)
        self.read = {}

    def tensor(self, name, *shape):
        self.read[name] = super().tensor(name, *shape)
        return self.read[name]


def tensors_read(folder, kernels):
    """By the encoder, and by prefill or decode."""
    model = open_model(str(folder))
    encoder, decode = (Recording(model.checkpoint.weight_files) for _ in range(2))
    if model.vision:
        model.vision.load_tower(Loader(encoder, kernels))
    model.load_decoder(Loader(decode, kernels), 64)
    return encoder.read, decode.read


@pytest.mark.parametrize("name", WITH_PICTURES)
def test_each_role_reads_only_its_own_tensors(name, folder_of, kernels):
    model = open_model(str(folder_of(name)))
    encoder, decode = tensors_read(folder_of(name), kernels)
    assert not any(map(model.is_language_tensor, encoder))
    assert all(map(model.is_language_tensor, decode))
    stored = {t for path in model.checkpoint.weight_files for t in safe_open(path, "pt").keys()}  # noqa: SIM118
    unread = {
        tensor
        for tensor in stored - encoder.keys() - decode.keys()
        if "post_layernorm" not in tensor
    }
    assert unread == {tensor for tensor in stored if tensor.startswith(model.skipped)}


QWEN_NOW = {r"^model\.(?!visual|language)": "model.language_model.", r"^visual": "model.visual"}
QWEN_FIRST = {r"^model\.language_model": "model", r"^model\.visual": "visual"}
ONEVISION_FIRST = {
    r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "language_model.model.",
    r"^lm_head": "language_model.lm_head",
    r"^(model\.)?vision_tower\.(vision_model\.)?": "vision_tower.vision_model.",
    r"^model\.": "",
}
ONEVISION_NOW = ONEVISION_FIRST | {
    r"^language_model\.lm_head": "lm_head",
    r"^language_model\.model": "language_model",
    r"\.vision_model": "",
    r"^(?!lm_head)": "model.",
}


@pytest.mark.parametrize(
    ("name", "spellings"),
    [("qwen2_5_vl", (QWEN_FIRST, QWEN_NOW)), ("llava_onevision", (ONEVISION_FIRST, ONEVISION_NOW))],
    ids=["qwen", "onevision"],
)
def test_the_original_and_the_current_tensor_names_both_load(name, spellings, copy_of, kernels):
    folder, loads = copy_of(name), []
    assert name != "qwen2_5_vl" or len(open_model(str(folder)).checkpoint.weight_files) > 1
    for rules in spellings:

        def rename(tensor, rules=rules):
            for pattern, replacement in rules.items():
                tensor = re.sub(pattern, replacement, tensor)
            return tensor

        families.rename_tensors(folder, rename)
        encoder, decode = tensors_read(folder, kernels)
        loads.append(encoder | decode)
    first, now = loads
    assert not first.keys() & now.keys() - {"lm_head.weight"}
    assert all(torch.equal(*pair) for pair in zip(first.values(), now.values(), strict=True))


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("qwen2", {"model_type": "mamba"}, f"'mamba'.*{', '.join(FAMILIES)}"),
        ("qwen2", {"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}}, "remote code"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "generates no text"),
        ("qwen2_5_vl", {"use_sliding_window": True}, "sliding-window"),
        ("qwen2_5_vl", {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 1]}}, "add up"),
        ("llama3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "type dynamic"),
        ("llava_onevision", {"vision_feature_layer": [0, 1]}, "one layer"),
        ("llava_onevision", {"text_config": {"model_type": "gemma"}}, "gemma language model"),
        ("qwen2", {"hidden_act": "mish"}, "activation 'mish'"),
        ("qwen2", {"intermediate_size": 64}, "has shape .* the config says"),
        ("qwen3", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("qwen2", {"hidden_size": "wide"}, "cannot read .*config.json"),
    ],
)
def test_a_config_that_cannot_run_rightly_is_refused(name, change, reason, copy_of, kernels):
    folder = copy_of(name)
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(StartupError, match=reason):
        tensors_read(folder, kernels)


@pytest.mark.parametrize(
    ("pattern", "damage", "reason"),
    [
        ("model-00002*", lambda path: path.unlink(), "lacks model-00002"),
        ("model-00002*", lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot read"),
        ("*.index.json", lambda path: path.unlink(), "reads safetensors"),
        ("config.json", lambda path: path.write_text("{"), "cannot read"),
        ("config.json", lambda path: path.unlink(), "no config.json"),
        ("config.json", lambda path: path.rename(path.with_name("adapter_config.json")), "LoRA"),
        ("preprocessor_config.json", lambda path: path.unlink(), "no preprocessor_config.json"),
    ],
)
def test_a_missing_or_damaged_file_is_named(pattern, damage, reason, copy_of, kernels):
    folder = copy_of("qwen2_5_vl")
    damage(next(folder.glob(pattern)))
    with pytest.raises(StartupError, match=reason):
        tensors_read(folder, kernels)


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "linear", "factor": 2.0}, 32768),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        (
            {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
            32768,
        ),
    ],
    ids=["linear", "yarn", "llama3"],
)
def test_rope_scaling_in_its_original_spelling_is_transformers(scaling, context, copy_of):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    def respell(config):
        del config["rope_parameters"]
        config.update(rope_scaling=scaling, rope_theta=5e5, head_dim=128)
        config.update(max_position_embeddings=32768)

    folder = copy_of("llama3")
    edit_json(folder / "config.json", respell)
    model, positions = open_model(str(folder)), torch.arange(1024)[None]
    ours = Rope(model.language.layers[0].mixer.rope, 1024, torch.device("cpu"))(positions.T)
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder))(torch.zeros(1), positions)
    for table, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(table, expected[0, :, :64], atol=2e-4, rtol=0)
    assert model.context_length(None) == context


@pytest.mark.parametrize("name", WITH_PICTURES)
def test_a_tower_in_bfloat16_is_near_its_float32_self(name, folder_of, kernels):
    model = open_model(str(folder_of(name)))
    shape = (2, 224, 448, 3) if name.startswith("qwen") else model.vision.sample_shape()
    pixels = torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()
    narrow = ReferenceKernels(torch.device("cpu"), torch.bfloat16)
    (exact,), (rounded,) = (
        model.vision.load_tower(Loader(Weights(model.checkpoint.weight_files), backend))([pixels])
        for backend in (kernels, narrow)
    )
    assert rounded.dtype == torch.bfloat16
    assert rounded.shape == (model.vision.rows(shape), model.vision.width)
    assert (rounded - exact).norm() < 0.05 * exact.norm()
