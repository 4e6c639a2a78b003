"""`--vision-quantization int8`, in the tower of every family."""

import shutil

import pytest
import torch

from epd.errors import StartupError
from epd.memory import Footprint
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd.settings import Compute, EncoderSettings
from epd_kernels import backends
from epd_kernels.ops import W8A8Weight
from epd_kernels.reference import ReferenceKernels
from tests.support import families
from tests.support.quantised import quantise

CPU = torch.device("cpu")
each_tower = pytest.mark.parametrize(
    "name", [name for name, make in families.MAKERS.items() if make not in families.TEXT_ONLY]
)


def load_tower(folder, kernels, quantization="int8"):
    model = open_model(str(folder))
    weights = Weights(model.checkpoint.weight_files)
    return model.vision.load_tower(Loader.for_tower(weights, kernels, quantization))


def cpu_kernels(threads):
    return backends.load("cpu", CPU, torch.float32, exact=True, threads=threads)


@each_tower
def test_it_is_near_the_float_tower_and_has_the_same_bits_in_any_batch(name, folder_of):
    folder, generator = folder_of(name), torch.Generator().manual_seed(0)
    shape = open_model(str(folder)).vision.sample_shape()
    units = [torch.randint(256, shape, generator=generator).byte() for _ in range(3)]
    together = load_tower(folder, cpu_kernels(3))(units)
    alone = load_tower(folder, cpu_kernels(1))
    exact = load_tower(folder, cpu_kernels(1), "none")(units)
    for unit, rows, float_rows in zip(units, together, exact, strict=True):
        assert torch.equal(alone([unit])[0], rows)
        assert 1e-4 < (rows - float_rows).norm() / float_rows.norm() < 0.05


@each_tower
def test_the_layer_that_reads_pixels_stays_float(name, folder_of):
    rounded = []

    class Noting(ReferenceKernels):
        def linear(self, weight, *args, **options):
            rounded.append(isinstance(weight, W8A8Weight))
            return super().linear(weight, *args, **options)

    load_tower(folder_of(name), Noting(CPU))
    assert rounded[:2] == [False, True]


@each_tower
def test_the_estimate_counts_one_byte_for_each_rounded_weight(name, folder_of):
    folder = folder_of(name)
    model, layers = open_model(str(folder)), []

    class Noting(ReferenceKernels):
        def _linear(self, weight, *args):
            if isinstance(weight, W8A8Weight):
                layers.append(len(weight.values) * weight.inputs)
            return super()._linear(weight, *args)

    load_tower(folder, Noting(CPU))
    plain, int8 = (
        Footprint.estimate(
            model, Compute(encoder=EncoderSettings(vision_quantization=flag)), on_gpu=True
        )
        for flag in ("none", "int8")
    )
    assert plain.vision_bytes - int8.vision_bytes == sum(layers)
    assert int8.language_bytes == plain.language_bytes


def test_a_tower_that_was_published_quantised_is_refused(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen2_5_vl"), tmp_path / "fp8")
    quantise(folder, "fp8_block", leave_out=None, twin=False)
    with pytest.raises(StartupError, match=r"--vision-quantization int8 .*visual.*Leave the flag"):
        load_tower(folder, cpu_kernels(1))
