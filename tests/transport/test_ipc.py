"""What only CUDA IPC can get wrong. The workers are real, and libcuda.c stands in for the card."""

import grpc
import pytest

from epd import host
from epd.transfer.servicer import TransferServicer
from epd.v1.decode_pb2 import DecodeRequest
from epd.v1.transfer_pb2 import LocateRequest
from epd.v1.transfer_pb2_grpc import TransferServiceStub
from tests.support import families, stubs
from tests.support.client import eventually
from tests.support.gemma4 import gemma4
from tests.support.requests import completion
from tests.transport.fake_driver import maps_pool_of
from tests.transport.rig import Rig, counters_of, needs_linux

pytestmark = needs_linux

TOKENS = list(range(30, 130))
BODY = completion(TOKENS)
BLOCK_BYTES = 8192


@pytest.fixture(scope="module")
def reference(cold):
    return cold(BODY).bits


@pytest.fixture(scope="module")
def _fleet(tiny_vlm):
    flags = {"max_model_len": 128, "kv_cache_memory_bytes": 8 * BLOCK_BYTES}
    with Rig(tiny_vlm, "ipc").with_workers("d", **flags) as fleet:
        yield fleet


@pytest.fixture
def fleet(_fleet):
    """It has a decode worker. Each test adds its own prefill."""
    yield _fleet
    for prefill in _fleet.all("p"):
        prefill.kill()
    eventually(lambda: len(_fleet.workers()) == 1)
    _fleet.reset()
    _fleet.assert_drains()


def prefill_and_release(fleet, tokens):
    (prefill,) = fleet.workers("prefill")
    with stubs.prefilling(prefill, stubs.plan_for(prefill, tokens)) as (progress, _):
        next(message for message in progress if message.finished_tokens == len(tokens) - 1)
    eventually(lambda: not fleet.load("pinned_blocks", "prefill"))


def test_a_holder_killed_during_a_copy_is_unmapped_and_its_successor_is_mapped(
    fleet, reference, background
):
    holder, puller = fleet.add("p"), fleet.one("d")
    puller.cues.before_copy.arm()
    reply = background(fleet.cold, BODY)
    puller.cues.before_copy.wait()
    before = counters_of(puller)
    holder.kill()
    eventually(lambda: len(fleet.workers()) == 1)
    assert maps_pool_of(puller, holder), "a copy still reads it"
    puller.cues.before_copy.release()
    eventually(lambda: f"Unmapped the KV pool of {holder.address}" in puller.log())
    assert not maps_pool_of(puller, holder)
    assert counters_of(puller)["ipc_bytes"] == before["ipc_bytes"]

    fleet.admit(holder.start())  # at the same address
    assert reply.result().bits == reference
    assert maps_pool_of(puller, holder)
    assert puller.log().count(f"Reading KV from {holder.address} by CUDA IPC") == 2
    assert (counters_of(puller) - before)["ipc_bytes"] == 7 * BLOCK_BYTES


def test_blocks_given_away_during_a_copy_are_a_miss_and_spoil_no_rows_here(fleet):
    holder, puller = fleet.add("p"), fleet.one("d")
    (decode,) = fleet.workers("decode")
    prefill_and_release(fleet, TOKENS[:21])
    prefill_and_release(fleet, TOKENS)
    with stubs.decoding(decode, stubs.plan_for(decode, TOKENS), 1) as (call, send):
        next(call)
        before = counters_of(puller)["pulled_blocks"]
        send(DecodeRequest(pull={"address": holder.address, "tokens": 20}))
        eventually(lambda: counters_of(puller)["pulled_blocks"] == before + 2)
        puller.cues.before_copy.arm()
        send(DecodeRequest(pull={"address": holder.address, "tokens": 99}))
        puller.cues.before_copy.wait()  # for the block that has four rows here, and two more
        prefill_and_release(fleet, [7] * 127)  # which takes the whole pool
        puller.cues.before_copy.release()
        with pytest.raises(grpc.RpcError) as error:
            next(call)
    assert error.value.code() == grpc.StatusCode.NOT_FOUND
    with stubs.decoding(decode, stubs.plan_for(decode, TOKENS), 1) as (call, _):
        assert next(call).reserved.cached_tokens == 20
    with fleet.counting("decode") as work:
        kept = fleet.ask(completion(TOKENS[:21]))
    assert (work["pulled_blocks"], kept.bits) == (0, fleet.cold(completion(TOKENS[:21])).bits)

    start = LocateRequest(start={"pull": {"keys": [b"key"]}, "signature": bytes(16)})
    with (
        stubs.conversation(holder.address, TransferServiceStub, "Locate", start) as (call, _),
        pytest.raises(grpc.RpcError, match="not this worker's"),
    ):
        next(call)


def move_to_another_machine():
    host.boot_id = lambda: "another"


def move_to_another_container():
    host.pid_namespace = lambda: "pid:[1]"


def be_the_last_release():
    async def unknown(servicer, request, context):
        context.set_code(grpc.StatusCode.UNIMPLEMENTED)

    TransferServicer.Share = unknown


UNREACHABLE = {"FAKE_CUDA_FAULT": "open", "FAKE_CUDA_CARD": "second"}
OBSTACLES = {
    "--no-cuda-ipc": {"cuda_ipc": False},
    "on another machine": {"prepare": move_to_another_machine},
    "an older release": {"prepare": be_the_last_release},
    "expandable_segments": {"environment": {"FAKE_CUDA_FAULT": "export"}},
    "gave wrong bytes": {"environment": {"FAKE_CUDA_FAULT": "garble"}},
    "CUDA_ERROR_INVALID_CONTEXT; it is in another PID namespace; its card is not visible": {
        "environment": UNREACHABLE,
        "prepare": move_to_another_container,
    },
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_where_ipc_is_not_possible_kv_comes_by_grpc_and_the_log_says_why_once(
    fleet, reference, reason
):
    holder, puller = fleet.add("p", **OBSTACLES[reason]), fleet.one("d")
    with fleet.counting("decode") as work:
        replies = [fleet.cold(BODY) for _ in range(2)]
    assert [(r.bits, r.stats["recoveries"]) for r in replies] == [(reference, 0)] * 2
    assert (work["ipc_bytes"], work["ipc_fallback_bytes"]) == (0, 14 * BLOCK_BYTES)
    [line] = [line for line in puller.log().splitlines() if f"with {holder.address} (" in line]
    assert reason in line
    assert not maps_pool_of(puller, holder)


@pytest.mark.parametrize("family", [families.qwen3_5_moe, gemma4], ids=["state", "window"])
def test_tails_move_by_ipc_and_keep_the_bits(tmp_path, family):
    with Rig(family(tmp_path), "ipc").with_workers("p/d") as fleet:
        with fleet.counting("decode") as work:
            reply = fleet.ask(BODY)
        assert work["pulled_tail_blocks"] > 0
        assert work["ipc_bytes"] == work["pulled_block_bytes"]

        fleet.one("d").kill()
        fleet.add("d", max_local_prefill_tokens=len(TOKENS))
        eventually(lambda: len(fleet.workers()) == 2)
        assert fleet.cold(BODY).bits == reply.bits
        assert fleet.counters("decode")["pulled_block_bytes"] == 0
