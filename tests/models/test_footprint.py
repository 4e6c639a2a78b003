"""The memory estimate, against what loading allocates."""

import gc
import shutil
import subprocess
import sys
import types

import pytest
import torch

from epd.memory import HOST_STEP_TOKENS, LEAST_STATES, Footprint
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd.pool_size import PoolNeeds
from epd.roles import Roles
from epd.settings import Compute, DeviceSettings
from epd_kernels import backends
from epd_kernels.reference import ReferenceKernels
from tests.support import families, gemma4, quantised

CPU = torch.device("cpu")


def held_bytes(root):
    """Of the tensors that `root` keeps alive."""
    seen, storages, todo = set(), {}, [root]
    while todo:
        if id(thing := todo.pop()) in seen or isinstance(thing, type | types.ModuleType):
            continue
        seen.add(id(thing))
        if isinstance(thing, torch.Tensor):
            storages[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
        elif isinstance(thing, types.FunctionType):
            todo += thing.__closure__ or ()
        else:
            todo += gc.get_referents(thing)
    return sum(storages.values())


def measure(folder, kernels, quantization="none"):
    """The estimate, and the bytes of the language model and of the tower."""
    model, on_gpu = open_model(str(folder)), kernels.dtype == torch.bfloat16
    compute = Compute(DeviceSettings(quantization=quantization))
    weights = Weights(model.checkpoint.weight_files)
    decoder = model.load_decoder(Loader(weights, kernels, quantization), 2)
    tower = model.vision and model.vision.load_tower(Loader(weights, kernels))
    return Footprint.estimate(model, compute, on_gpu=on_gpu), held_bytes(decoder), held_bytes(tower)


@pytest.fixture(scope="module")
def copy_of(folder_of, tmp_path_factory):
    def copy(name):
        folder = tmp_path_factory.mktemp(name)
        if name.startswith("gemma4"):
            return getattr(gemma4, name)(folder)
        return shutil.copytree(folder_of(name), folder, dirs_exist_ok=True)

    return copy


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "gemma4_moe", "llava_onevision", "opt"])
def test_each_kind_of_model_takes_its_estimate_in_a_cards_types(name, copy_of):
    """Norms and biases are not counted, and are up to 2% of so small a model."""
    folder, kernels = copy_of(name), ReferenceKernels(CPU, torch.bfloat16)
    plain = measure(folder, kernels)
    quantised.quantise(folder, "fp8_block", r"k_proj|\.gate$", twin=False)
    for footprint, language, vision in (plain, measure(folder, kernels)):
        assert footprint.language_bytes == pytest.approx(language, rel=0.02)
        assert footprint.vision_bytes == pytest.approx(vision, rel=0.02)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """With sides that the cpu kernels need not pad."""
    return quantised.text_model(tmp_path_factory.mktemp("wide"), vocab_size=512, head_dim=32)


@pytest.mark.parametrize("form", ["none", "int8", "fp8", *quantised.FORMATS])
def test_each_format_takes_its_estimate_on_a_cpu(form, wide_model, tmp_path):
    folder, flag = wide_model, form
    if form in quantised.FORMATS:
        folder, flag = shutil.copytree(wide_model, tmp_path / form), "none"
        quantised.quantise(folder, form, "k_proj", twin=False)
    kernels = backends.load("cpu", CPU, torch.float32, exact=True, threads=1)
    footprint, language, _ = measure(folder, kernels, flag)
    assert footprint.language_bytes == pytest.approx(language, rel=0.03)


@pytest.mark.parametrize(
    ("name", "unread"),
    [("qwen3_5", "mtp.layers.0.weight"), ("gemma4", "model.audio_tower.x.weight")],
)
def test_tensors_that_no_role_reads_are_not_counted(name, unread, copy_of):
    folder = copy_of(name)
    before = Footprint.estimate(open_model(str(folder)), Compute(), on_gpu=False)
    families.replace_tensors(folder, families.tensors_of(folder) | {unread: torch.zeros(500, 500)})
    assert Footprint.estimate(open_model(str(folder)), Compute(), on_gpu=False) == before


def test_the_smallest_pool_of_a_hybrid_model_has_room_for_its_states(folder_of):
    footprint = Footprint.estimate(open_model(str(folder_of("qwen3_5"))), Compute(), on_gpu=True)
    # Three recurrent layers: four heads of 128 by 128, and three inputs of 1024 channels.
    assert footprint.state_bytes == 3 * (4 * 128 * 128 + 3 * 1024) * 4
    assert footprint.kv_bytes_per_token == 2 * 256 * 2  # and one layer of one KV head
    pool = 100 * footprint.kv_bytes_per_token + LEAST_STATES * footprint.state_bytes
    rest = footprint.runtime_bytes + footprint.language_bytes
    rest += footprint.card_bytes(Roles.DECODE, 100)
    assert footprint.total_bytes(Roles.DECODE, 100) == pool + rest


@pytest.mark.parametrize("length", [64, 2048])
def test_the_estimate_holds_the_least_pool_of_a_model_with_sliding_layers(length, copy_of):
    model = open_model(str(copy_of("gemma4_moe")))
    footprint = Footprint.estimate(model, Compute(), on_gpu=False)
    needs = PoolNeeds.of(model.language, 4, 16, max_model_len=length, step_tokens=HOST_STEP_TOKENS)
    rest = footprint.runtime_bytes + footprint.step_bytes + footprint.language_bytes
    assert needs.tail_block_bytes
    assert footprint.total_bytes(Roles.DECODE, length) - rest == pytest.approx(
        needs.least_bytes, abs=needs.tail_block_bytes
    )


def test_pickled_weights_have_the_same_estimate_and_it_needs_no_torch(copy_of):
    folder = copy_of("opt")
    expected = Footprint.estimate(open_model(str(folder)), Compute(), on_gpu=False)
    torch.save(families.tensors_of(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from epd import memory, settings; from epd.models.registry import open_model\n"
        "model = open_model(sys.argv[1])\n"
        "print(memory.Footprint.estimate(model, settings.Compute(), on_gpu=False))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, folder], text=True)
    assert printed.strip() == str(expected)
