"""What happened to one request on its way through the workers."""

import time
from dataclasses import dataclass, field

STAGES = ("plan", "queue", "encode", "prefill", "transfer", "decode")


class Stopwatch:
    """Stages overlap, so each is charged the time for which the request waited on it last."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._last = time.monotonic()

    def lap(self, stage: str) -> None:
        now = time.monotonic()
        self.seconds[stage] += now - self._last
        self._last = now


@dataclass
class Event:
    """A worker's part in a request. Times count from the request's arrival."""

    stage: str
    worker: str
    start_s: float
    end_s: float
    note: str = ""


@dataclass
class Trace:
    arrived_at: float = field(default_factory=time.monotonic)
    timeline: list[Event] = field(default_factory=list)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    cached_tokens: int | None = None
    encoded_units: set[bytes] = field(default_factory=set)
    recoveries: int = 0

    def found_cached(self, tokens: int) -> None:
        """What a later attempt finds may be the request's own work, which is no hit."""
        if self.cached_tokens is None or tokens < self.cached_tokens:
            self.cached_tokens = tokens

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.arrived_at

    def begin(self, stage: str, worker: str, note: str = "") -> Event:
        now = round(self.age_s, 6)
        self.timeline.append(event := Event(stage, worker, now, now, note))
        return event

    def extend(self, event: Event) -> None:
        event.end_s = round(self.age_s, 6)
