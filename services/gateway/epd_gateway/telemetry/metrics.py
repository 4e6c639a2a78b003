"""The gateway's Prometheus metrics, named as vLLM's where they mean the same."""

import asyncio
from pathlib import Path

import prometheus_client as prometheus

from epd.errors import InvalidRequest
from epd.status import ContextExceeded
from epd_gateway.telemetry.exposition import Exposition, Use, labels_of
from epd_gateway.telemetry.timeline import STAGES, Timeline

_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 25, 60, 120, 300, 900),
)
_TOKENS = tuple(4**power for power in range(10))


class Metrics:
    def __init__(self, model: str, use: Use, folder: Path | None) -> None:
        """`folder` is where this process and its siblings keep their metrics, if it has any."""
        registry = prometheus.CollectorRegistry()
        self.whole = Exposition(model, use, folder or registry)
        self._labels = labels_of(model)
        names = list(self._labels)

        def counter(name: str, meaning: str, *more: str) -> prometheus.Counter:
            return prometheus.Counter(f"epd:{name}", meaning, [*names, *more], registry=registry)

        def histogram(name: str, meaning: str, *more: str) -> prometheus.Histogram:
            buckets = _TOKENS if name.endswith("tokens") else _SECONDS
            return prometheus.Histogram(
                f"epd:{name}", meaning, [*names, *more], registry=registry, buckets=buckets
            )

        def own(name: str, meaning: str) -> prometheus.Counter:
            return counter(name, meaning).labels(**self._labels)

        def own_histogram(name: str, meaning: str) -> prometheus.Histogram:
            return histogram(name, meaning).labels(**self._labels)

        self._finished = counter("request_success", "Finished choices.", "finished_reason")
        self._failed = counter("request_failure", "Requests that did not finish.", "error")
        self._stages = histogram("request_stage_seconds", "A request's time by stage.", "stage")
        self._prompt = own("prompt_tokens", "Prompt tokens.")
        self._cached = own("prompt_tokens_cached", "Prompt tokens that were not computed.")
        self._generated = own("generation_tokens", "Generated tokens.")
        self._recoveries = own("recoveries", "Times that a choice was resumed.")
        self._prompt_sizes = own_histogram("request_prompt_tokens", "Prompt tokens per request.")
        self._first = own_histogram("time_to_first_token_seconds", "Until a request's first token.")
        self._gap = own_histogram("inter_token_latency_seconds", "Between a choice's tokens.")
        self._latency = own_histogram("e2e_request_latency_seconds", "Until a request's end.")
        self._uncounted: list[float | None] = []  # the gap before each token
        for reason in ("stop", "length"):
            self._finished.labels(finished_reason=reason, **self._labels)
        self._failed.labels(error="Overloaded", **self._labels)

    def first_token(self, timeline: Timeline, prompt_tokens: int) -> None:
        self._first.observe(timeline.age_s)
        self.prompt(timeline, prompt_tokens)

    def prompt(self, timeline: Timeline, prompt_tokens: int) -> None:
        self._prompt.inc(prompt_tokens)
        self._prompt_sizes.observe(prompt_tokens)
        self._cached.inc(timeline.cached_tokens or 0)

    def token(self, gap_s: float | None, finish_reason: str | None) -> None:
        """`gap_s` is the time since the choice's last token, if it had one."""
        if not self._uncounted:
            asyncio.get_running_loop().call_soon(self._count_tokens)
        self._uncounted.append(gap_s)
        if finish_reason:
            self.choice_ended(finish_reason)

    def choice_ended(self, finish_reason: str) -> None:
        self._finished.labels(finished_reason=finish_reason, **self._labels).inc()

    def finished(self, timeline: Timeline, recoveries: int) -> None:
        self._latency.observe(timeline.age_s)
        self._recoveries.inc(recoveries)
        for stage in STAGES:
            seconds = timeline.stage_seconds[stage]
            self._stages.labels(stage=stage, **self._labels).observe(seconds)

    def failed(self, error: BaseException) -> None:
        # Released dashboards count a prompt that is too long among the invalid requests.
        kind = InvalidRequest if isinstance(error, ContextExceeded) else type(error)
        self._failed.labels(error=kind.__name__, **self._labels).inc()

    def _count_tokens(self) -> None:
        """Those of a whole step, once they are on their way."""
        gaps_s, self._uncounted = self._uncounted, []
        self._generated.inc(len(gaps_s))
        for gap_s in gaps_s:
            if gap_s is not None:
                self._gap.observe(gap_s)
