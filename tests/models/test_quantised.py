"""Each quantised format is read as exactly the numbers that it stands for, and stays narrow."""

import itertools
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from epd.errors import StartupError
from epd.models.networks.loader import Loader
from epd.models.networks.matrices import read_matrix
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd_kernels import backends
from epd_kernels.ops import Fp8Weight, Int4Weight
from epd_kernels.quantization import to_fp8, to_int8, widen
from tests.support import quantised
from tests.support.checkpoints import edit_json
from tests.support.quantised import FORMATS, TWIN, quantise


@pytest.fixture(scope="module")
def kernels():
    return backends.load("cpu", torch.device("cpu"), torch.float32, exact=True, threads=1)


@pytest.fixture
def weights_of(tmp_path):
    paths = (tmp_path / f"{number}.safetensors" for number in itertools.count())

    def make(tensors):
        save_file({name: x.contiguous() for name, x in tensors.items()}, path := next(paths))
        return Weights([path])

    return make


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stored(layer, form, outputs, inputs):
    """A random layer's tensors, and the matrix that they mean. No `form` is bfloat16."""
    matrix = (torch.randn(outputs, inputs) * torch.rand(outputs, 1) / inputs**0.5).bfloat16()
    parts, meaning = FORMATS[form].write(matrix) if form else ({"weight": matrix}, matrix.float())
    return {f"{layer}.{part}": tensor for part, tensor in parts.items()}, meaning


def meaning_of(matrix, inputs):
    wide = widen(matrix.weight)
    if matrix.columns is None:
        return wide
    return torch.zeros(len(wide), inputs).index_add_(1, matrix.columns, wide)


def words(*rows):
    return torch.tensor(rows).to(torch.int32)


@pytest.mark.parametrize("shape", [(256, 384), (200, 328), (3, 84), (1, 8)], ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_a_matrix_is_exactly_what_was_stored_and_as_narrow(form, shape, weights_of):
    tensors, meaning = stored("layer", form, *shape)
    matrix = read_matrix(weights_of(tensors), "layer.weight", shape[0], shape[1:])
    assert isinstance(matrix.weight, Fp8Weight if "fp8" in form else Int4Weight)
    assert torch.equal(meaning_of(matrix, shape[1]), meaning)


def test_compressed_tensors_packs_signed_values_plus_eight_from_the_lowest_nibble(weights_of):
    tensors = {"w.weight_packed": words([0xF6543210], [0x89ABCDEF])}
    tensors["w.weight_scale"] = torch.tensor([[1.0], [0.5]])
    values = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 15], [15, 14, 13, 12, 11, 10, 9, 8]])
    symmetric = read_matrix(weights_of(tensors), "w.weight", 2, (8,))
    assert torch.equal(widen(symmetric.weight), (values - 8) * tensors["w.weight_scale"])

    tensors["w.weight_zero_point"] = words([0xB3])
    shifted = values - torch.tensor([[3], [11]])
    asymmetric = read_matrix(weights_of(tensors), "w.weight", 2, (8,))
    assert torch.equal(widen(asymmetric.weight), shifted * tensors["w.weight_scale"])


def test_awq_packs_the_even_outputs_and_then_the_odd_ones(weights_of):
    tensors = {"w.qweight": words(*[[0xFDB9ECA8]] * 8), "w.qzeros": words([0x00010000])}
    tensors["w.scales"] = torch.full((1, 8), 2.0).half()
    matrix = widen(read_matrix(weights_of(tensors), "w.weight", 8, (8,)).weight)
    assert matrix.T.tolist() == [[16, 16, 20, 22, 24, 26, 28, 30]] * 8


def test_a_block_of_fp8_is_multiplied_by_its_inverse_scale(weights_of):
    tensors = {"w.weight": torch.full((130, 192), 1.5).to(torch.float8_e4m3fn)}
    tensors["w.weight_scale_inv"] = torch.tensor([[2, 4], [8, 16]]).to(torch.float8_e8m0fnu)
    matrix = widen(read_matrix(weights_of(tensors), "w.weight", 130, (192,)).weight)
    assert matrix[127:129, 127:129].tolist() == [[3, 6], [12, 24]]


MIXTURES = [
    ("fp8_tensor", "fp8_tensor"),
    ("awq_32", "awq_32"),
    ("fp8_block", None),
    (None, "w4a16"),
    ("w4a16", "w4a16_asymmetric"),
    ("w4a16_reordered", "w4a16_reordered"),
]


@pytest.mark.parametrize("forms", MIXTURES, ids=str)
def test_layers_stack_however_each_is_stored(forms, weights_of, kernels):
    (a, first), (b, second) = stored("m.a", forms[0], 40, 160), stored("m.b", forms[1], 40, 160)
    bias, x, residual = torch.randn(80), torch.randn(5, 160), torch.randn(5, 80)
    load = Loader(weights_of(a | b | {"m.a.bias": bias[:40], "m.b.bias": bias[40:]}), kernels)
    both = F.linear(x, torch.cat([first, second]), bias)

    linear = load.linear("m", 160, "relu", a=40, b=40)
    gated = load.gated_linear("m", 160, "silu", a=40, b=40)
    torch.testing.assert_close(linear(x, residual), both.relu() + residual)
    expected = F.silu(both[:, :40]) * both[:, 40:] + residual[:, :40]
    torch.testing.assert_close(gated(x, residual[:, :40]), expected)
    for layer in (linear, gated):
        assert torch.equal(torch.cat([layer(row[None]) for row in x]), layer(x))


def assert_are_experts(layers, ups, downs):
    """`ups` has each expert's gate and then its value."""
    x, chosen = torch.randn(4, 1, ups.shape[2]), torch.tensor([[0, 1], [1, 2], [0, 2], [1, 2]])

    def run(rows):
        experts = chosen[rows].int()
        return layers[1](layers[0](x[rows].expand(-1, 2, -1), experts), experts)

    gate, value = (ups[chosen] @ x[..., None]).chunk(2, dim=2)
    together = run(slice(4))
    torch.testing.assert_close(together, (downs[chosen] @ (F.silu(gate) * value))[..., 0])
    assert torch.equal(torch.cat([run(slice(row, row + 1)) for row in range(4)]), together)


@pytest.mark.parametrize("odd_one", ["1.up_proj", "1."])
@pytest.mark.parametrize("forms", [(None, None), *MIXTURES], ids=str)
def test_experts_load_singly_however_each_is_stored(forms, odd_one, weights_of, kernels):
    tensors, meanings = {}, []
    shapes = {"gate_proj": (72, 160), "up_proj": (72, 160), "down_proj": (160, 72)}
    for expert, (part, shape) in itertools.product(range(3), shapes.items()):
        layer = f"e.{expert}.{part}"
        parts, meaning = stored(layer, forms[odd_one in layer], *shape)
        tensors |= parts
        meanings.append(meaning)
    layers = Loader(weights_of(tensors), kernels).experts("e", 3, 160, 72, "silu")
    gates, values, downs = (torch.stack(meanings[start::3]) for start in range(3))
    assert_are_experts(layers, torch.cat([gates, values], dim=1), downs)


@pytest.mark.parametrize("inner", [80, 160, 136], ids=["square up", "square down", "oblong"])
@pytest.mark.parametrize(
    ("form", "transposed"),
    [
        *itertools.product([None, "fp8_block", "compressed_fp8_channel"], [False, True]),
        ("fp8_tensor", True),
        ("w4a16_asymmetric", False),
    ],
)
def test_fused_experts_load_either_way_round(form, transposed, inner, weights_of, kernels):
    tensors, meanings = {}, []
    for name, shape in {"gate_up_proj": (2 * inner, 160), "down_proj": (160, inner)}.items():
        parts, matrices = zip(*(stored("e", form, *shape) for _ in range(3)), strict=True)
        meanings.append(torch.stack(matrices))
        for part in parts[0]:
            fused = torch.stack([each[part] for each in parts])
            turn = transposed and fused.dim() == 3
            tensors[part.replace("weight", name)] = fused.mT if turn else fused
    layers = Loader(weights_of(tensors), kernels).experts("e", 3, 160, inner, "silu")
    assert_are_experts(layers, *meanings)


@pytest.mark.parametrize(("flag", "rounding"), [("int8", to_int8), ("fp8", to_fp8)])
def test_the_flag_rounds_experts_and_no_router(flag, rounding, weights_of, kernels):
    ups, downs, router = torch.randn(3, 48, 64) / 8, torch.randn(3, 64, 24) / 5, torch.randn(3, 64)
    weights = weights_of({"e.gate_up_proj": ups, "e.down_proj": downs, "r.weight": router})
    load = Loader(weights, kernels, flag)
    rounded = (torch.stack([widen(rounding(matrix)) for matrix in each]) for each in (ups, downs))
    assert_are_experts(load.experts("e", 3, 64, 24, "silu"), *rounded)
    assert torch.equal(load.router("r", 3, 64)(torch.eye(64)), router.T)


def test_the_flag_is_refused_for_a_checkpoint_that_is_quantised(weights_of, kernels):
    load = Loader(weights_of(stored("m.a", "fp8_block", 8, 32)[0]), kernels, "fp8")
    with pytest.raises(StartupError, match=r"--quantization fp8 .*m\.a\.weight.*Leave the flag"):
        load.linear("m", 32, a=8)


def as_nan(byte):
    return lambda x: x.view(torch.uint8).index_fill(1, torch.tensor(5), byte).view(x.dtype)


@pytest.mark.parametrize(
    ("form", "part", "damage", "reason"),
    [
        ("fp8_block", "weight", as_nan(0x7F), "w.weight holds NaN"),
        ("fp8_block", "weight", as_nan(0xFF), "w.weight holds NaN"),
        ("fp8_block", "weight", lambda x: x.view(torch.int8), "stored as torch.int8"),
        ("fp8_block", "weight", lambda x: x.view(torch.float8_e5m2), "float8_e5m2"),
        ("fp8_block", "weight_scale_inv", None, "stored as torch.float8_e4m3fn"),
        ("fp8_block", "weight_scale_inv", lambda x: x / 0, "not finite"),
        ("fp8_block", "weight_scale_inv", lambda x: x.byte(), "is not scales"),
        ("fp8_block", "weight_scale_inv", lambda x: torch.ones(1, 16), "16 scales along"),
        ("w4a16", "weight_packed", lambda x: x.repeat(1, 2), "has shape .* the config says"),
        ("w4a16", "weight_scale", None, "lacks the tensor w.weight_scale"),
        ("w4a16_reordered", "weight_g_idx", lambda x: x // 2, "32 inputs in each group"),
        ("awq", "qweight", lambda x: x.T, "has shape .* the config says"),
        ("awq", "qzeros", None, "packed in 4 bits"),
    ],
)
def test_a_tensor_that_does_not_fit_its_format_is_named(form, part, damage, reason, weights_of):
    tensors, _ = stored("w", form, 16, 256)
    tensor = tensors.pop(f"w.{part}")
    if damage:
        tensors[f"w.{part}"] = damage(tensor)
    with pytest.raises(StartupError, match=reason):
        read_matrix(weights_of(tensors), "w.weight", 16, (256,))


@pytest.mark.parametrize(
    ("name", "form"),
    [("qwen2_5_vl", "fp8_block"), ("llava_onevision", "awq_32"), ("qwen3_vl", "w4a16_reordered")],
)
def test_a_quantised_tower_computes_what_its_twin_does(name, form, folder_of, tmp_path, kernels):
    folder = quantise(shutil.copytree(folder_of(name), tmp_path / name), form, leave_out=None)
    plain = folder_of(name)
    models = [open_model(str(each)) for each in (folder, folder / TWIN, plain)]
    shape = (2, 224, 448, 3) if name.startswith("qwen") else models[0].vision.sample_shape()
    pixels = torch.randint(256, shape).byte()
    (narrow,), (twin,), (unrounded,) = (
        model.vision.load_tower(Loader(Weights(model.checkpoint.weight_files), kernels))([pixels])
        for model in models
    )
    assert (narrow - twin).norm() < 1e-5 * twin.norm() < 1e-2 * (unrounded - twin).norm()


def test_a_tied_model_uses_the_packed_head_that_it_has(tmp_path, kernels):
    folder = quantised.MAKERS["awq"](tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    model = open_model(str(folder))
    load = Loader(Weights(model.checkpoint.weight_files), kernels)
    twin, x = load_file(folder / TWIN / "model.safetensors"), torch.randn(2, 256)
    normed = F.rms_norm(x, [256], twin["model.norm.weight"].float(), 1e-6)
    logits = model.load_decoder(load, 64).logits(x)
    torch.testing.assert_close(logits, normed @ twin["lm_head.weight"].T)
