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
class Trace:
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    cached_tokens: int | None = None
    encoded_units: set[bytes] = field(default_factory=set)
    recoveries: int = 0

    def found_cached(self, tokens: int) -> None:
        """What a later attempt finds may be the request's own work, which is no hit."""
        if self.cached_tokens is None or tokens < self.cached_tokens:
            self.cached_tokens = tokens
