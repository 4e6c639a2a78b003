"""The whole gateway's metrics, however many processes it has."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from prometheus_client import CollectorRegistry
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""If this is set when prometheus_client loads, a process keeps its metrics in that folder."""


def labels_of(model: str) -> dict[str, str]:
    return {"model_name": model, "role": "gateway"}


class Use(Protocol):
    """Of all the gateway's processes, at this moment."""

    @property
    def requests(self) -> int: ...
    @property
    def memory_used(self) -> int: ...
    @property
    def memory_capacity(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Exposition(Collector):
    model: str
    use: Use
    source: CollectorRegistry | Path
    """One process's metrics, or the folder with those of several, the dead ones' included."""

    def collect(self) -> Iterable[Metric]:
        labels = labels_of(self.model)
        for name, meaning, value in (
            ("num_requests_running", "Requests in progress.", self.use.requests),
            ("request_memory_bytes", "Memory that is charged to requests.", self.use.memory_used),
            ("request_memory_limit_bytes", "--request-memory-bytes.", self.use.memory_capacity),
        ):
            gauge = GaugeMetricFamily(f"epd:{name}", meaning, labels=list(labels))
            gauge.add_metric(list(labels.values()), value)
            yield gauge
        if isinstance(self.source, Path):
            yield from MultiProcessCollector(None, str(self.source)).collect()  # type: ignore[no-untyped-call]
        else:
            yield from self.source.collect()
