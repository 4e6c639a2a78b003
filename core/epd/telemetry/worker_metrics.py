"""A worker's load and counters as Prometheus metrics, named as vLLM's where they mean the same."""

from collections.abc import Iterator, Mapping

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from epd.v1 import worker_pb2

# Metric name, meaning, and the worker's counter. Those of time count microseconds.
_ENGINE = (
    ("prefix_cache_queries", "Prompt tokens looked up in the KV pool.", "queried_tokens"),
    ("prefix_cache_hits", "Of those, the tokens found there.", "cached_tokens"),
    ("external_prefix_cache_hits", "Tokens pulled from a peer's cache.", "peer_cached_tokens"),
    ("computed_tokens", "Tokens run through the language model.", "computed_tokens"),
    ("num_preemptions", "Sequences that gave way in a full pool.", "preemptions"),
)
_BY_LABEL = {
    ("stage_admitted", "Sequences or units that left the queue.", "stage"): {
        "language": "admitted_sequences",
        "vision": "admitted_units",
    },
    ("stage_queue_seconds", "Their time in the queue.", "stage"): {
        "language": "sequence_queue_us",
        "vision": "unit_queue_us",
    },
    ("stage_steps", "Steps run on the device.", "stage"): {
        "language": "steps",
        "vision": "encoder_steps",
    },
    ("stage_compute_seconds", "Their time on the device.", "stage"): {
        "language": "step_us",
        "vision": "encoder_step_us",
    },
    ("transfer_bytes", "Bytes pulled from peers.", "kind"): {
        "kv": "pulled_block_bytes",
        "embedding": "pulled_unit_bytes",
    },
    ("transfer_seconds", "Time spent pulling them.", "kind"): {
        "kv": "block_pull_us",
        "embedding": "unit_pull_us",
    },
    ("encoder_units", "Units asked for, by where they came from.", "source"): {
        "computed": "encoded_units",
        "memory": "memory_units",
        "folder": "loaded_units",
    },
}
_VISION_LABELS = {"vision", "computed", "memory", "folder"}


def worker_metrics(worker: worker_pb2.Worker, counters: Mapping[str, int]) -> Iterator[Metric]:
    roles = (worker_pb2.Role.Name(role).removeprefix("ROLE_").lower() for role in worker.roles)
    labels = {"model_name": worker.model, "role": "+".join(roles)}
    encodes, speaks = worker.HasField("vision"), worker.HasField("language")

    for name, meaning, value in _gauges(worker.load, encodes, speaks):
        gauge = GaugeMetricFamily(f"epd:{name}", meaning, labels=list(labels))
        gauge.add_metric(list(labels.values()), value)
        yield gauge
    for name, meaning, key in _ENGINE if speaks else ():
        counter = CounterMetricFamily(f"epd:{name}", meaning, labels=list(labels))
        counter.add_metric(list(labels.values()), counters.get(key, 0))
        yield counter
    for (name, meaning, label), keys in _BY_LABEL.items():
        counter = CounterMetricFamily(f"epd:{name}", meaning, labels=[*labels, label])
        for kind, key in keys.items():
            if encodes if kind in _VISION_LABELS else speaks:
                scale = 1e-6 if key.endswith("_us") else 1
                counter.add_metric([*labels.values(), kind], counters.get(key, 0) * scale)
        yield counter


def _gauges(load: worker_pb2.Load, encodes: bool, speaks: bool) -> Iterator[tuple[str, str, float]]:
    yield "pinned_embedding_bytes", "Embedding memory in use.", load.pinned_embedding_bytes
    if encodes:
        yield "queued_units", "Units that requests wait for.", load.queued_units
    if speaks:
        usage = load.pinned_blocks / load.total_blocks
        yield "num_requests_running", "Sequences that hold blocks.", load.running
        yield "num_requests_waiting", "Sequences that wait for blocks.", load.waiting
        yield "queued_tokens", "Tokens of those sequences that have no KV.", load.queued_tokens
        yield "pinned_blocks", "KV blocks in use.", load.pinned_blocks
        yield "kv_cache_usage_perc", "Share of the KV pool in use, from 0 to 1.", usage
