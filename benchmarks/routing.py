"""Times a gateway's choice of workers, in simulated fleets of 8 to 4,096.

A request finds its group, a decode worker, a source, a prefill worker and one unit's encoder. Half
the workers decode, and a quarter each prefill and encode. The index's lookup, which `index.py`
times, is left out. The second figure is paid once whenever a worker joins, leaves or changes roles.
"""

import argparse
import asyncio
import random
import statistics
import time
from types import SimpleNamespace
from typing import Any

from epd import wire
from epd.plan import Plan, text_positions
from epd.roles import Roles
from epd.v1 import worker_pb2
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.routing import Router
from epd_gateway.dispatch.siblings import Siblings

CONTEXT = 4096
ROLES = (Roles.DECODE, Roles.PREFILL, Roles.DECODE, Roles.ENCODER)


class SimulatedCluster(Cluster):
    """A worker's address is its number, and it answers at once."""

    def __init__(self) -> None:
        model: Any = SimpleNamespace(vision=True, checkpoint=SimpleNamespace(config_digest=None))
        channels: Any = SimpleNamespace(metadata=())
        super().__init__(model, "", CONTEXT, (), None, channels, wait_s=1)

    def stub(self, address: str) -> Any:
        pace = worker_pb2.Pace(step_s=random.uniform(0.02, 0.03), step_work=8, sustained=True)
        worker = worker_pb2.Worker(
            id=address,
            address=address,
            roles=wire.roles_to_proto(ROLES[int(address) % len(ROLES)]),
            state=worker_pb2.WORKER_STATE_READY,
            language=worker_pb2.Fingerprint(fields={"weights": "w", "block_size": "16"}),
            vision=worker_pb2.Fingerprint(fields={"weights": "w"}),
            max_model_len=CONTEXT,
            load=worker_pb2.Load(running=random.randrange(8), queued_tokens=random.randrange(999)),
            paces={"language": pace, "vision": pace},
        )

        async def describe(*request: object, **options: object) -> worker_pb2.DescribeResponse:
            return worker_pb2.DescribeResponse(worker=worker)

        return SimpleNamespace(Describe=describe)


async def choice_s(router: Router, workers: int) -> float:
    plan = Plan(b"", "", (random.randrange(10**6),) * 40, text_positions(40), ())
    held = {str(random.randrange(workers)): 32}
    started = time.perf_counter()
    group = router.cluster.group(media=True)
    assert group
    route = await router.route(plan, group, 0, (), held)
    decoder = await route.decode()
    route.source_for(decoder)
    await route.prefill(decoder, 0)
    await route.encoder(random.randbytes(32))
    return time.perf_counter() - started


async def measure(workers: int, requests: int) -> None:
    cluster = SimulatedCluster()
    router = Router(cluster, Siblings())
    for number in range(workers):
        await cluster.check(str(number))
    usual_s = statistics.median([await choice_s(router, workers) for _ in range(requests)])
    first_s = []
    for number in range(workers, workers + 3):
        await cluster.check(str(number))
        first_s.append(await choice_s(router, workers))
    print(
        f"{workers:5} workers: {usual_s * 1e6:.0f} microseconds a request. "
        f"The first after a change takes {statistics.median(first_s) * 1e6:.0f} microseconds"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="Only check that it runs.")
    tiny = parser.parse_args().tiny
    for workers in (8, 40) if tiny else (8, 64, 256, 1024, 4096):
        asyncio.run(measure(workers, 20 if tiny else 2000))


if __name__ == "__main__":
    main()
