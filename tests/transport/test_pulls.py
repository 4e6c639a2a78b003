"""Every transport keeps one contract: a key gives the right bytes or a miss."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from epd.v1.decode_pb2 import DecodeRequest
from epd.v1.plan_pb2 import PrefixSource
from tests.support import stubs
from tests.support.client import eventually
from tests.support.requests import chat, letters, picture
from tests.transport.rig import SHARED_MEMORY, TCP, Rig, needs_linux, needs_nixl

# A tiny block is 8192 bytes and an embedding 2592, so that both are cut into pieces of 2000.
TRANSPORTS = [
    pytest.param(("grpc", TCP, {}), id="grpc"),
    pytest.param(("ipc", TCP, {}), id="cuda ipc", marks=needs_linux),
    pytest.param(("nixl", SHARED_MEMORY, {}), id="nixl, shared memory", marks=needs_nixl),
    pytest.param(("nixl", TCP, {"BUFFER_BYTES": 2000}), id="nixl, tcp", marks=needs_nixl),
]
BODIES = [chat(letters(i, 40 * i), picture(i), "Describe the image.") for i in range(6)]


@pytest.fixture(scope="module")
def references(cold):
    return [cold(body).bits for body in BODIES]


@pytest.fixture(scope="module", params=TRANSPORTS)
def fleet(request, tiny_vlm):
    transport, environment, constants = request.param
    with Rig(tiny_vlm, transport, environment, **constants).with_workers("e/p/d") as fleet:
        yield fleet


def unseen(body):
    return {**body, "cache_salt": secrets.token_hex(8)}


def assert_idle(fleet):
    fleet.assert_drains()
    eventually(lambda: fleet.counters()["buffers_taken"] == 0, "every buffer comes back")


def test_the_chosen_transport_carries_every_byte_and_is_logged(fleet, references):
    before = fleet.counters()
    assert fleet.cold(BODIES[1]).bits == references[1]
    moved = fleet.counters() - before
    assert moved["pulled_units"] == 9 and moved["pulled_blocks"] > 1
    pulled = moved["pulled_unit_bytes"] + moved["pulled_block_bytes"]
    uses_nixl = fleet.flags["transport"] == "nixl"
    assert moved["nixl_bytes"] == (pulled if uses_nixl else 0)
    assert moved["ipc_bytes"] == (moved["pulled_block_bytes"] if fleet.transport == "ipc" else 0)
    assert moved["served_blocks"] == moved["pulled_blocks"]
    assert moved["nixl_retired_buffers"] == moved["ipc_fallback_bytes"] == 0
    for kind in "epd":
        assert f"embeddings and KV: {'NIXL' if uses_nixl else 'gRPC'}" in fleet.one(kind).log()


def test_many_pulls_at_once_give_the_reference(fleet, references):
    replies = fleet.ask_together([unseen(body) for body in BODIES])
    assert [reply.bits for reply in replies] == references
    assert [reply.stats["recoveries"] for reply in replies] == [0] * len(BODIES)
    assert_idle(fleet)


def test_a_pull_misses_at_the_first_block_that_is_lacking_and_keeps_those_before(fleet):
    (prefill,), (decode,) = fleet.workers("prefill"), fleet.workers("decode")
    tokens = list(range(50, 130))
    with stubs.prefilling(prefill, stubs.plan_for(prefill, tokens[:33])) as (progress, _):
        next(message for message in progress if message.finished_tokens == 32)

    plan = stubs.plan_for(decode, tokens)
    with stubs.decoding(decode, plan, 1) as (call, send):
        assert next(call).reserved.cached_tokens == 0
        send(DecodeRequest(pull=PrefixSource(address=prefill["address"], tokens=79)))
        with pytest.raises(grpc.RpcError) as error:
            next(call)
    assert error.value.code() == grpc.StatusCode.NOT_FOUND
    with stubs.decoding(decode, plan, 1) as (call, _):
        assert next(call).reserved.cached_tokens == 32
    assert_idle(fleet)


@pytest.mark.parametrize(("holder", "puller"), ["ep", "pd"], ids=["embedding", "kv"])
def test_a_holder_that_dies_is_a_miss(fleet, references, holder, puller):
    dying, cue = fleet.all(holder)[-1], fleet.all(puller)[-1].cues.before_pull
    cue.arm()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(fleet.cold, BODIES[0])
        cue.wait()
        dying.kill()
        cue.release()
        fleet.add(holder)
    assert reply.result().bits == references[0]
    assert reply.result().stats["recoveries"] > 0
    assert_idle(fleet)
