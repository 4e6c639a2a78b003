"""Who may serve together, with Redis and without."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support import checkpoints, stubs
from tests.support.client import eventually
from tests.support.requests import chat, letters, picture


def test_each_role_is_a_process_with_health_checks_and_reflection(fleet):
    cluster = fleet.http.get("/cluster").json()
    addresses = {"Gateway": cluster["grpc_address"]}
    for worker in cluster["workers"]:
        (role,) = worker["roles"]
        service = fleet.one(role[0])
        assert (worker["pid"], worker["address"]) == (service.pid, service.address)
        assert (worker["state"], worker["kernels"], worker["load"]["running"]) == (
            "ready",
            "cpu",
            0,
        )
        addresses[role.title()] = worker["address"]
    assert fleet.redis.client.hlen("epd:1:members:tiny") == 3

    assert len(addresses) == 4
    for name, address in addresses.items():
        with grpc.insecure_channel(address) as channel:
            assert (
                f"epd.v1.{name}Service" in ProtoReflectionDescriptorDatabase(channel).get_services()
            )
            check = health_pb2_grpc.HealthStub(channel).Check
            serving = health_pb2.HealthCheckResponse.SERVING
            eventually(lambda c=check, s=serving: c(health_pb2.HealthCheckRequest()).status == s)


@pytest.mark.parametrize(
    ("kind", "field", "flags"),
    [
        ("d", "weights", {}),
        ("e", "weights", {}),
        ("d", "block_size", {"block_size": 32}),
        ("d", "kernels", {"kernels": "reference"}),
        ("d", "dtype", {"kernels": "triton", "dtype": "float16"}),
    ],
)
def test_workers_that_differ_are_never_paired(new_fleet, cold, tmp_path, kind, field, flags):
    if field == "dtype":
        pytest.importorskip("triton")
        flags = {**flags, "env": {"TRITON_INTERPRET": "1"}}
    fleet = new_fleet("/".join(set("epd") - {kind}), worker_wait_s=0.2)
    model = checkpoints.idefics3(tmp_path, seed=1) if field == "weights" else None
    odd = fleet.add(kind, model=model, **flags)
    body = chat(picture(1), letters(0, 100))
    assert field in fleet.refusal(body, 503)["message"]
    assert field in fleet.http.get("/health").json()["reason"]

    fleet.add(kind)
    for reply in fleet.ask_together([{**body, "cache_salt": str(n)} for n in range(6)]):
        assert reply.bits == cold(body).bits
    assert not any(w["counters"].get("steps") for w in fleet.workers() if w["pid"] == odd.pid)


def test_a_worker_refuses_a_plan_that_is_not_for_it_or_makes_no_sense(fleet):
    (worker,) = fleet.workers("decode")
    span = {"start": 0, "length": 2, "units": [{"key": b"k", "rows": 2}]}
    for code, tokens, fields in (
        ("FAILED_PRECONDITION", [1, 2], {"fingerprint": b"another"}),
        ("INVALID_ARGUMENT", [], {}),
        ("INVALID_ARGUMENT", [1, 10**6], {}),
        ("INVALID_ARGUMENT", [1] * 2048, {}),
        ("INVALID_ARGUMENT", [1, 2], {"positions": [0]}),
        ("INVALID_ARGUMENT", [1, 2], {"positions": [0, 10**6]}),
        ("INVALID_ARGUMENT", [1, 2], {"spans": [span]}),
    ):
        plan = stubs.plan_for(worker, tokens, **fields)
        with stubs.decoding(worker, plan, 1) as (call, _), pytest.raises(grpc.RpcError) as error:
            next(call)
        assert error.value.code().name == code
    fleet.assert_drains()


def test_requests_succeed_whatever_redis_does_and_hits_resume(new_fleet, cold):
    fleet = new_fleet(redis=False)
    redis, seeds = fleet.redis, iter(range(100))

    def serves():
        body = chat(picture(next(seeds)), "What is this?")
        assert fleet.ask(body).bits == cold(body).bits

    def state_is(state):
        eventually(lambda: fleet.http.get("/cluster").json()["redis"] == state)

    serves()
    redis.start()
    state_is("up")
    by_redis = fleet.add_gateway()  # which has no fixed list to fall back on
    fleet, operator = by_redis, fleet
    serves()

    redis.pause()
    serves()
    state_is("down")
    serves()
    redis.kill()
    serves()

    redis.start("--maxmemory", "1", "--maxmemory-policy", "allkeys-lru")
    state_is("up")
    serves()
    assert len(fleet.workers()) == 3

    redis.client.config_set("maxmemory", 0)
    eventually(lambda: redis.client.hlen("epd:1:members:tiny") == 3)
    operator.await_index()
    operator.one("d").kill()
    operator.add("d")
    eventually(fleet.is_healthy)
    with fleet.counting("decode") as work:  # the first picture was seen before Redis existed
        fleet.ask(chat(picture(0), "And now?"))
    assert work["peer_cached_tokens"] > 100
