"""A worker's load and counters as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from epd import wire
from epd.roles import Roles
from epd.telemetry.counters import Counters
from epd.v1 import worker_pb2


def worker_metrics(worker: worker_pb2.Worker, counters: Counters) -> Iterator[Metric]:
    roles = wire.roles_from_proto(worker.roles)
    labels = {"model_name": worker.model, "role": roles.label}

    for name, meaning, value in _gauges(worker.load, roles):
        gauge = GaugeMetricFamily(f"epd:{name}", meaning, labels=list(labels))
        gauge.add_metric(list(labels.values()), value)
        yield gauge

    families: dict[str, CounterMetricFamily] = {}
    for key, declaration, total in counters.of(roles):
        if metric := declaration.metric:
            own = labels | ({metric.label: declaration.label_value} if metric.label else {})
            family = CounterMetricFamily(f"epd:{metric.name}", metric.meaning, labels=list(own))
            scale = 1e-6 if key.endswith("_us") else 1
            families.setdefault(metric.name, family).add_metric(list(own.values()), total * scale)
    yield from families.values()
    yield from _role_metrics(worker, labels)


def _role_metrics(worker: worker_pb2.Worker, labels: dict[str, str]) -> Iterator[Metric]:
    names, values = [*labels, "for_role"], list(labels.values())
    accepts = GaugeMetricFamily("epd:role_accepting", "1 if it takes new calls.", labels=names)
    demand = GaugeMetricFamily("epd:role_demand", "Its work, where 1 is its all.", labels=names)
    accepting = wire.roles_from_proto(worker.accepting)
    for role in wire.roles_from_proto(worker.roles):
        accepts.add_metric([*values, role.label], role in accepting)
        demand.add_metric([*values, role.label], worker.demand.get(role.label, 0.0))
    yield from (accepts, demand)
    if worker.HasField("switching"):
        moves = CounterMetricFamily("epd:role_moves", "Moves, by where they led.", labels=names)
        # A series that began with its first move would hide that move from `increase`.
        never = dict.fromkeys(wire.roles_from_proto(worker.roles).names, 0)
        for label, count in (never | dict(worker.switching.moves_to)).items():
            moves.add_metric([*values, label], count)
        yield moves


def _gauges(load: worker_pb2.Load, roles: Roles) -> Iterator[tuple[str, str, float]]:
    yield "pinned_embedding_bytes", "Embedding memory in use.", load.pinned_embedding_bytes
    if Roles.ENCODER in roles:
        yield "queued_units", "Units that requests wait for.", load.queued_units
    if roles & Roles.LANGUAGE:
        usage = load.pinned_blocks / load.total_blocks
        yield "num_requests_running", "Sequences with blocks, up to --max-num-seqs.", load.running
        yield "num_requests_waiting", "Sequences that wait for blocks or a place.", load.waiting
        yield "queued_tokens", "Tokens of those sequences that have no KV.", load.queued_tokens
        yield "pinned_blocks", "KV blocks in use.", load.pinned_blocks
        yield "kv_cache_usage_perc", "Share of the KV pool in use, from 0 to 1.", usage
