"""What the operator's routes show and do."""

import asyncio
from typing import Any

from epd.errors import Unavailable
from epd.fleet.channels import blaming
from epd.v1 import worker_pb2
from epd_gateway.cluster import Cluster
from epd_gateway.pipeline import Pipeline

_RESET_TIMEOUT_S = 60.0


async def describe_workers(cluster: Cluster) -> list[dict[str, Any]]:
    """Asks each worker, so that loads and counters are of this moment."""
    answers = await asyncio.gather(*map(cluster.check, list(cluster.members)))
    workers = [_describe(answer) for answer in answers if answer]
    return sorted(workers, key=lambda worker: worker["id"])


def _describe(answer: worker_pb2.DescribeResponse) -> dict[str, Any]:
    worker = answer.worker
    return {
        "id": worker.id,
        "roles": [
            worker_pb2.Role.Name(role).removeprefix("ROLE_").lower() for role in worker.roles
        ],
        "address": worker.address,
        "pid": worker.pid,
        "state": worker_pb2.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower(),
        "kernels": worker.kernels,
        "device": worker.device,
        "load": {f.name: getattr(worker.load, f.name) for f in worker.load.DESCRIPTOR.fields},
        "counters": dict(sorted(answer.counters.items())),
        "fingerprints": {
            name: dict(sorted(fingerprint.fields.items()))
            for name, fingerprint in (("vision", worker.vision), ("language", worker.language))
            if fingerprint.fields
        },
    }


async def reset_caches(pipeline: Pipeline) -> None:
    """The workers withdraw their entries from the index as they forget them."""
    cluster = pipeline.cluster

    async def reset(address: str) -> None:
        with blaming(address):
            await cluster.stub(address).ResetCaches(
                worker_pb2.ResetCachesRequest(),
                metadata=cluster.channels.metadata,
                timeout=_RESET_TIMEOUT_S,
            )

    pipeline.planner.media.reset()
    addresses = list(cluster.members)
    results = await asyncio.gather(*map(reset, addresses), return_exceptions=True)
    if failed := [address for address, error in zip(addresses, results, strict=True) if error]:
        raise Unavailable(f"these workers were not reset: {', '.join(failed)}")
