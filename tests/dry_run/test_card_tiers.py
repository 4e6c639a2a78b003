"""A 7B model's KV goes from the simulated card to each tier, and back."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from epd.fleet.channels import Channels, StreamCall
from epd.keys import fingerprint_digest
from epd.settings import Compute, EngineSettings, FleetSettings
from epd.v1.plan_pb2 import Plan
from epd.v1.prefill_pb2 import PrefillRequest
from epd.v1.prefill_pb2_grpc import PrefillServiceStub
from tests.dry_run import workers
from tests.dry_run.card import H100
from tests.dry_run.stand_ins import simulated
from tests.support import published

TOKENS, BLOCKS, BLOCK_BYTES = 100, 7, 896 << 10
EAGER = EngineSettings(enforce_eager=True, max_num_seqs=1, max_num_batched_tokens=128)


async def prefill(worker):
    """Returns the tiers' hits."""
    channels, fingerprint = Channels(FleetSettings()), fingerprint_digest(worker.engine.fingerprint)
    start = PrefillRequest(start={"plan": Plan(fingerprint=fingerprint, tokens=[5] * (TOKENS + 1))})
    method = PrefillServiceStub(channels.to(worker.address)).Prefill
    with closing(StreamCall(worker.address, method, channels, start)) as call:
        hits = (await call.receive()).reserved.tier_hits
        while (await call.receive()).finished_tokens < TOKENS:
            pass
    return [(hit.tier, hit.tokens) for hit in hits]


@pytest.mark.parametrize("tier", ["host", "folder"])
async def test_a_tier_is_written_and_read_beside_the_event_loop(tmp_path, tier):
    model = workers.write_checkpoint(published.QWEN2_5_VL, tmp_path)
    flags = {"host": {"kv_host_cache_bytes": 1 << 24}, "folder": {"kv_cache_dir": str(tmp_path)}}
    with simulated(H100) as card:
        compute = Compute(engine=replace(EAGER, **flags[tier]))
        async with workers.started(model, "p", 4096, compute) as worker:
            card.waits.clear()
            assert await prefill(worker) == []
            async with asyncio.timeout(120):
                while (
                    getattr(worker.engine.counters, f"{tier}_written_bytes") < BLOCKS * BLOCK_BYTES
                ):
                    await asyncio.sleep(0.01)
            await worker.engine.reset()
            assert await prefill(worker) == [(tier, TOKENS)]
            copies = [wait for wait in card.waits if wait.thread.startswith("asyncio")]
            assert copies and all(wait.asked_for for wait in copies)
            assert not [wait for wait in card.waits if wait.thread in ("MainThread", "disk")]
