"""Real workers serve published models on a simulated card: order, shapes and memory, no values."""

import asyncio

import pytest

from epd.keys import fingerprint_digest
from epd.plan import Plan, Sampling, Ticket, text_positions
from tests.dry_run import workers
from tests.dry_run.card import RTX_4090
from tests.dry_run.stand_ins import simulated
from tests.support import published

SAMPLED = Sampling(max_tokens=12, temperature=0.7, top_p=0.9, repetition_penalty=1.05, logprobs=2)


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    return workers.write_checkpoint(published.QWEN2_5_VL, tmp_path_factory.mktemp("7b"))


async def generate(engine, number, length, sampling=SAMPLED, after=None):
    positions = text_positions(length, engine.model.language.position_axes)
    plan = Plan(fingerprint_digest(engine.fingerprint), "", (number,) * length, positions)
    async with engine.reserve(Ticket(str(number), arrival_ns=number), plan, sampling) as held:
        if after:
            await after.wait()
        engine.allow(held.sequence, engine.scheduler.limits.max_model_len)
        await held.until(lambda: len(held.sequence.samples) == sampling.max_tokens)
        return [sample.token for sample in held.sequence.samples]


async def test_a_7b_model_serves_on_24_gb(seven_b):
    with simulated(RTX_4090) as card:
        async with workers.started(seven_b, "epd", 16384) as worker:
            card.waits.clear()
            replies = await asyncio.gather(*(generate(worker.engine, n, 700) for n in range(9)))
            assert replies == [[0] * SAMPLED.max_tokens] * 9
            assert card.replays >= SAMPLED.max_tokens - 1
            assert len(card.waits) <= worker.engine.counters.steps + 1
