"""The whole gateway's metrics, however many processes it has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""If this is set when prometheus_client loads, a process keeps its metrics in that folder."""


def labels_of(model: str) -> dict[str, str]:
    return {"model_name": model, "role": "gateway"}


@dataclass(frozen=True, eq=False)
class Exposition(Collector):
    model: str
    requests_in_progress: Callable[[], int]
    source: CollectorRegistry | Path
    """One process's metrics, or the folder with those of several, the dead ones' included."""

    def collect(self) -> Iterable[Metric]:
        labels = labels_of(self.model)
        running = GaugeMetricFamily(
            "epd:num_requests_running", "Requests in progress.", labels=list(labels)
        )
        running.add_metric(list(labels.values()), self.requests_in_progress())
        yield running
        if isinstance(self.source, Path):
            yield from MultiProcessCollector(None, str(self.source)).collect()  # type: ignore[no-untyped-call]
        else:
            yield from self.source.collect()
