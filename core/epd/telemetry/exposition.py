"""Serves Prometheus metrics on a port of their own."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from epd.errors import StartupError

_SCRAPE_TIMEOUT_S = 10.0


@dataclass(frozen=True, eq=False)
class _OnLoop(Collector):
    """A scrape comes on a thread of its own, and only the event loop may read its state."""

    loop: asyncio.AbstractEventLoop
    read: Callable[[], Iterable[Metric]]

    def collect(self) -> Iterable[Metric]:
        async def read() -> list[Metric]:
            return list(self.read())

        return asyncio.run_coroutine_threadsafe(read(), self.loop).result(_SCRAPE_TIMEOUT_S)


def serve_metrics(
    host: str, port: int, read: Callable[[], Iterable[Metric]], *, of_process: bool = True
) -> None:
    """`of_process` adds this process's CPU time, memory and files."""
    registry = CollectorRegistry()
    registry.register(_OnLoop(asyncio.get_running_loop(), read))
    if of_process:
        ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise StartupError(f"cannot listen on --metrics-port {port}: {error}") from error
