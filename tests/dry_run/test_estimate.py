"""The estimate that places workers, against what their start-up measures on a simulated card."""

from dataclasses import replace
from unittest import mock

import pytest

from epd import host
from epd.device.cuda import CudaDevice
from epd.engine.build import build_engine
from epd.fleet.announcer import HeldKeys
from epd.memory import EmbeddingBudget, Footprint
from epd.pool_size import PoolNeeds
from epd.roles import Roles
from epd.settings import Compute, EncoderSettings, EngineSettings
from epd.telemetry.counters import Counters
from epd_encoder.build import build_encoder
from tests.dry_run.card import H100
from tests.dry_run.stand_ins import simulated

MOST_EXCESS_BYTES = 1 << 30


class Measured(Exception):
    pass


def stop_at_the_pool(needs, memory, requested):
    raise Measured(memory.used + needs.least_bytes)


def measured(model, roles, max_model_len, compute):
    """The least allowance with which the worker starts."""
    with simulated(H100):
        device, counters = CudaDevice(0, compute.device), Counters()
        if roles == Roles.ENCODER:
            budget, held = EmbeddingBudget(1, 1), HeldKeys(announced=False)
            with mock.patch.object(host, "return_large_buffers"):
                _encoder = build_encoder(
                    model, budget, compute.encoder, device, held, counters, max_model_len
                )
            device.reserve_peak_memory()
            return device.memory().used
        with mock.patch.object(PoolNeeds, "fit", stop_at_the_pool), pytest.raises(Measured) as end:
            build_engine(
                model, roles, max_model_len, compute, device, counters, on_indexed=id, on_evicted=id
            )
        return end.value.args[0]


def with_one_layer_of_each_kind(model):
    """A step's memory does not grow with the layers, and a test's time does."""
    layers = model.language.layers
    layers = layers[: max(2, 1 + max(map(layers.index, layers)))]
    return replace(model, language=replace(model.language, layers=layers))


@pytest.mark.parametrize(
    ("name", "initials", "compute"),
    [
        ("Qwen2.5-VL-7B", "e", Compute(encoder=EncoderSettings(max_batched_patches=100_000))),
        ("Qwen2.5-VL-7B", "p", Compute(engine=EngineSettings(max_num_batched_tokens=32768))),
        ("Qwen2.5-VL-7B", "d", Compute(engine=EngineSettings(max_num_seqs=512))),
        *(("Qwen3.5-4B", initials, Compute()) for initials in "epd"),
        *(("gemma-4-E2B", initials, Compute()) for initials in "ep"),
        *((name, "e", Compute()) for name in ("MiniCPM-V-4.6", "MiniCPM-V-2.6")),
    ],
)
def test_a_worker_takes_no_more_than_its_estimate_and_not_far_less(
    model_of, name, initials, compute
):
    model, roles = model_of(name), Roles.from_initials(initials)
    if "gemma" not in name:  # whose table of layer embeddings needs them all
        model = with_one_layer_of_each_kind(model)
    estimate = Footprint.estimate(model, compute, on_gpu=True).total_bytes(roles, 32768)
    excess = estimate - measured(model, roles, 32768, compute)
    assert 0 < excess < max(MOST_EXCESS_BYTES, estimate / 4)
