"""What the operator's routes show and do."""

import asyncio
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

from epd import wire
from epd.errors import Unavailable
from epd.fleet.channels import attributed_to
from epd.v1 import worker_pb2
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.members import Member
from epd_gateway.pipeline import Pipeline

_RESET_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Identity:
    """What a gateway says about itself."""

    name: str
    root: str
    grpc_address: str
    started: int
    version: str = field(default_factory=lambda: metadata.version("epd-serve"))


async def ask_workers(cluster: Cluster) -> list[worker_pb2.DescribeResponse]:
    """Asks each worker, so that loads and counters are of this moment."""
    answers = await asyncio.gather(*map(cluster.check, list(cluster.members)))
    return sorted((answer for answer in answers if answer), key=lambda answer: answer.worker.id)


async def describe_fleet(pipeline: Pipeline) -> dict[str, Any]:
    cluster, offers = pipeline.cluster, pipeline.offers
    answers = await ask_workers(cluster)
    unused = offers.unused()
    return {
        "workers": [as_json(each) | {"unused": unused.get(each.worker.id)} for each in answers],
        "refused": [{"address": a, "reason": why} for a, why in sorted(cluster.problems.items())],
        "offers": [asdict(offer) for offer in offers.describe()],
    }


def redis_state(cluster: Cluster) -> str:
    return "none" if cluster.directory is None else "up" if cluster.directory.up else "down"


def as_json(answer: worker_pb2.DescribeResponse) -> dict[str, Any]:
    worker = answer.worker
    member, switches = Member(worker, worker.address), worker.HasField("switching")
    return {
        "id": worker.id,
        "roles": member.roles.names,
        "accepting": member.accepting.names,
        "demand": dict(sorted(worker.demand.items())),
        "moves": list(map(_move, worker.switching.recent)) if switches else None,
        "address": worker.address,
        "pid": worker.pid,
        "state": worker_pb2.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower(),
        "max_model_len": worker.max_model_len,
        "kernels": worker.kernels,
        "device": worker.device,
        "load": _fields(worker.load),
        "paces": {stage: _fields(pace) for stage, pace in sorted(worker.paces.items())},
        "counters": dict(sorted(answer.counters.items())),
        "fingerprints": {
            name: dict(sorted(fingerprint.fields.items()))
            for name, fingerprint in (("vision", worker.vision), ("language", worker.language))
            if fingerprint.fields
        },
    }


def _move(move: worker_pb2.Move) -> dict[str, Any]:
    return {
        "from": wire.roles_from_proto(move.before).names,
        "to": wire.roles_from_proto(move.after).names,
        "reason": move.reason,
        "time": move.unix_s,
    }


def _fields(message: worker_pb2.Load | worker_pb2.Pace) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


async def reset_caches(pipeline: Pipeline) -> None:
    """The workers withdraw their entries from the index as they forget them."""
    cluster = pipeline.cluster

    async def reset(address: str) -> None:
        with attributed_to(address):
            await cluster.stub(address).ResetCaches(
                worker_pb2.ResetCachesRequest(),
                metadata=cluster.channels.metadata,
                timeout=_RESET_TIMEOUT_S,
            )

    pipeline.reset_caches()
    addresses = list(cluster.members)
    results = await asyncio.gather(*map(reset, addresses), return_exceptions=True)
    if failed := [address for address, error in zip(addresses, results, strict=True) if error]:
        raise Unavailable(f"these workers were not reset: {', '.join(failed)}")
