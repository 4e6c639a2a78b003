"""LoRA adapters on the simulated card: graphs, waits and memory, and no values."""

import asyncio
import json

import pytest

from epd.keys import adapted_fingerprint, fingerprint_digest
from epd.memory import Footprint
from epd.models import adapter_weights
from epd.models.networks.lora import Factors
from epd.models.registry import open_model
from epd.models.tensor_index import read_index
from epd.plan import Plan, Ticket, text_positions
from epd.roles import Roles
from epd.settings import Compute, EngineSettings
from tests.dry_run.card import H100
from tests.dry_run.stand_ins import simulated
from tests.dry_run.test_estimate import MOST_EXCESS_BYTES, measured, with_one_layer_of_each_kind
from tests.dry_run.test_serving import SAMPLED, Steps
from tests.dry_run.workers import started
from tests.support import hollow
from tests.support.adapters import WEIGHTS
from tests.support.speculating import eagerly


@pytest.fixture(autouse=True)
def values_are_not_checked(monkeypatch):
    def factors(weights, update, dtype):
        return Factors(update.module, weights.raw(update.a.key).float(), weights.raw(update.b.key))

    monkeypatch.setattr(adapter_weights, "_factors", factors)
    monkeypatch.setattr(adapter_weights, "_digest", lambda factors: str(id(factors)))


def hollow_adapters(model, folder, ranks):
    """The flag's values, for adapters of every linear layer within the model's layers."""
    layers = tuple(f"layers.{number}." for number in range(len(model.language.layers)))
    for rank in ranks:
        tensors = {}
        for name, stored in read_index(model.checkpoint.weight_files).items():
            module = name.removesuffix(".weight")
            if len(stored.shape) == 2 and (model.within_language(module) or "").startswith(layers):
                tensors[f"{module}.lora_A.weight"] = "BF16", (rank, stored.shape[1])
                tensors[f"{module}.lora_B.weight"] = "BF16", (stored.shape[0], rank)
        (own := folder / f"r{rank}").mkdir()
        (own / "adapter_config.json").write_text(json.dumps({"r": rank}))
        hollow.write_weights(tensors, own / WEIGHTS)
        yield f"r{rank}={own}"


async def test_a_mix_runs_in_graphs_and_never_makes_the_host_wait(tiny_llama, tmp_path):
    model = open_model(str(tiny_llama))
    adapters = tuple(hollow_adapters(model, tmp_path, (4, 16)))
    settings = EngineSettings(lora_modules=adapters, max_num_seqs=4, max_num_batched_tokens=32)

    async def generate(number, digest):
        fingerprint = adapted_fingerprint(fingerprint_digest(engine.fingerprint), digest)
        plan = Plan(fingerprint, "", (number,) * 50, text_positions(50))
        async with engine.reserve(Ticket(str(number)), plan, SAMPLED) as held:
            engine.generate(held.sequence, None)
            await held.until(lambda: len(held.sequence.samples) == SAMPLED.max_tokens)

    with simulated(H100) as card, eagerly():
        async with started(model, "pd", 128, Compute(engine=settings)) as worker:
            engine = worker.engine
            await generate(9, "")  # its thread waits once, to start
            steps, accepted = Steps(card, engine), engine.counters.accepted_tokens
            await asyncio.gather(*map(generate, range(3), ("", *engine.adapters.values())))
            accepted = engine.counters.accepted_tokens - accepted
            assert steps.replayed == steps.count > SAMPLED.max_tokens - accepted
            assert accepted > 0
            assert engine.counters.largest_step_sequences == 3
            assert {wait.cause for wait in steps.waits} == {"Event.synchronize"}


def test_the_estimate_grows_by_what_adapters_take_and_not_far_more(model_of, tmp_path):
    model = with_one_layer_of_each_kind(model_of("Qwen2.5-VL-7B"))
    adapters = tuple(hollow_adapters(model, tmp_path, (8, 16, 64)))
    both = Compute(), Compute(engine=EngineSettings(lora_modules=adapters))
    taken = [measured(model, Roles.PREFILL, 32768, compute) for compute in both]
    estimates = [Footprint.estimate(model, compute, on_gpu=True) for compute in both]
    estimated = [estimate.total_bytes(Roles.PREFILL, 32768) for estimate in estimates]
    assert taken[0] < taken[1] < estimated[1] < taken[1] + max(MOST_EXCESS_BYTES, estimated[1] / 4)
