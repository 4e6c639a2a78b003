"""What only NIXL can get wrong: reads that outlive their pull, and links that do not work."""

import asyncio
import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from epd.telemetry.counters import Counters
from epd.transfer.nixl_agent import Agent, Declined, ReadFailed
from epd.v1.transfer_pb2 import BorrowResponse
from tests.support import launch, stubs
from tests.support.client import eventually
from tests.support.requests import chat, picture
from tests.support.stack import Fleet
from tests.transport.rig import TCP, Rig, counters_of, needs_nixl

BODY = chat(picture(1), "Describe the image.")


@pytest.fixture(scope="module")
def reference(cold):
    return cold(BODY).bits


@pytest.fixture
def new_rig(tiny_vlm):
    rigs = []

    def make(topology, **constants):
        rigs.append(Rig(tiny_vlm, "nixl", **constants))
        return rigs[-1].with_workers(topology)

    threads = ThreadPoolExecutor()
    make.background = threads.submit
    yield make
    for rig in rigs:
        rig.close()
    threads.shutdown()


def pull_from_frozen(fleet, prefill, decode, tokens):
    """Has decode start a read that prefill cannot answer, and then cancels the request."""
    plan = stubs.plan_for(decode, tokens)
    holder, puller = fleet.service_of(prefill), fleet.service_of(decode)
    with stubs.prefilling(prefill, plan) as (progress, _):
        next(message for message in progress if message.finished_tokens == len(tokens) - 1)
    puller.cues.before_read.arm()
    with stubs.decoding(decode, plan, 1) as (call, send):
        next(call)
        send(stubs.DecodeRequest(pull={"address": holder.address, "tokens": len(tokens) - 1}))
        puller.cues.before_read.wait()
        holder.pause()
        eventually(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
        puller.cues.before_read.release()
        eventually(lambda: counters_of(puller)["buffers_taken"] == 1)
    return holder, puller


@needs_nixl
@pytest.mark.parametrize("fate", ["resume", "kill"])
def test_a_cancelled_read_keeps_its_buffer_until_it_ends(new_rig, reference, fate):
    fleet = new_rig("ep/d")
    (prefill,), (decode,) = fleet.workers("prefill"), fleet.workers("decode")
    spare = fleet.add("ep")
    holder, puller = pull_from_frozen(fleet, prefill, decode, list(range(50, 130)))

    eventually(lambda: len(fleet.workers()) == 2, "the frozen worker is left out")
    assert fleet.cold(BODY).bits == reference
    assert counters_of(spare)["served_blocks"] > 0
    assert counters_of(puller)["buffers_taken"] == 1

    getattr(holder, fate)()
    eventually(lambda: counters_of(puller)["buffers_taken"] == 0)
    if fate == "resume":
        eventually(lambda: counters_of(holder)["nixl_retired_buffers"] == 1)
        spare.kill()
        fleet.admit(holder)
    else:
        assert counters_of(puller)["nixl_retired_buffers"] == 1
    assert fleet.cold(BODY).bits == reference
    fleet.assert_drains()


@needs_nixl
@pytest.mark.parametrize(("holder", "puller"), ["ep", "pd"], ids=["embedding", "kv"])
def test_what_is_read_after_its_offer_has_ended_is_thrown_away(new_rig, reference, holder, puller):
    fleet = new_rig("e/p/d", BUFFERS=1)
    holder, puller = fleet.one(holder), fleet.one(puller)
    holder.cues.break_offer.arm()
    puller.cues.before_read.arm()
    reply = new_rig.background(fleet.cold, BODY)
    puller.cues.before_read.wait()
    holder.cues.break_offer.wait()
    holder.cues.break_offer.release()
    eventually(lambda: counters_of(holder)["nixl_retired_buffers"] == 1)
    puller.cues.before_read.release()
    assert (reply.result().bits, reply.result().stats["recoveries"]) == (reference, 1)

    # The only buffer was retired, and another has taken its place.
    before = counters_of(puller)["nixl_bytes"]
    assert fleet.cold(BODY).bits == reference
    assert counters_of(puller)["nixl_bytes"] > before


@needs_nixl
def test_a_read_that_hangs_falls_back_to_grpc_and_nixl_is_tried_again(new_rig, reference):
    fleet = new_rig("ep/d", READ_TIMEOUT_S=0.5, RETRY_AFTER_S=0.5)
    holder, puller = fleet.one("ep"), fleet.one("d")
    puller.cues.before_read.arm()
    reply = new_rig.background(fleet.cold, BODY)
    puller.cues.before_read.wait()
    holder.pause()
    eventually(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
    puller.cues.before_read.release()
    eventually(lambda: "(no answer in 0.5 s). Using gRPC" in puller.log())
    holder.resume()
    assert reply.result().bits == reference
    assert counters_of(puller)["nixl_fallback_bytes"] > 0

    def nixl_is_back():
        before = counters_of(puller)["nixl_bytes"]
        assert fleet.cold(BODY).bits == reference
        return counters_of(puller)["nixl_bytes"] > before

    eventually(nixl_is_back)


@needs_nixl
def test_workers_with_different_transports_pull_from_each_other(new_rig, reference):
    fleet = new_rig("p")
    fleet.admit(fleet.start("e", transport="grpc"), fleet.start("d", transport="grpc"))
    reply = fleet.cold(BODY)
    assert (reply.bits, reply.stats["recoveries"]) == (reference, 0)
    prefill = fleet.counters("prefill")
    assert prefill["nixl_fallback_bytes"] == prefill["pulled_unit_bytes"] > 0
    assert fleet.counters()["nixl_bytes"] == 0


@needs_nixl
def test_a_worker_with_several_roles_reads_from_itself(new_rig, reference):
    fleet = new_rig("epd")
    assert fleet.cold(BODY).bits == reference
    assert fleet.counters()["nixl_bytes"] == fleet.counters()["pulled_unit_bytes"] > 0


def retire_buffers_under_own_reads():
    async def race():
        agent = Agent("own", Counters(), loopback_only=True)
        for turns in [*range(12)] * 20:
            buffer = agent.outbound.take()
            loan = BorrowResponse.Loan(agent="own", address=buffer.address, size=4096)
            read = asyncio.create_task(agent.read(loan))
            for _ in range(turns):
                await asyncio.sleep(0)
            agent.outbound.retire(buffer)
            with contextlib.suppress(Declined, ReadFailed):
                await read
            agent._peers.clear()  # or one failed read would end the trying

    os.environ.update(TCP)
    asyncio.run(race())
    os._exit(0)


@needs_nixl
def test_a_worker_survives_giving_up_a_pull_from_itself_at_any_moment():
    process = launch.CONTEXT.Process(target=retire_buffers_under_own_reads, daemon=True)
    process.start()
    process.join(200)
    assert process.exitcode == 0


@needs_nixl
def test_a_worker_on_loopback_keeps_ucx_there_and_says_why_it_cannot_start(new_rig):
    # Shared memory alone cannot detect a dead peer, so NIXL refuses it.
    worker = new_rig("").start("e", environment={"UCX_TLS": "sm"})
    eventually(lambda: worker.exit_code == 1)
    assert "UCX did not start" in worker.log()
    assert "UCX_TLS=sm, UCX_NET_DEVICES=lo" in worker.log()


def uninstall_nixl():
    sys.modules["nixl"] = None


def test_without_the_extra_a_worker_says_what_to_install(tiny_vlm):
    with Fleet(tiny_vlm) as fleet:
        worker = fleet.start("e", prepare=uninstall_nixl, transport="nixl")
        eventually(lambda: worker.exit_code == 1)
        assert "needs epd's `nixl` extra" in worker.log()
        assert "Traceback" not in worker.log()
