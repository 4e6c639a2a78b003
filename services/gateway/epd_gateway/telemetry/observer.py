"""Hands one choice's events to its timeline, to the metrics and to the log."""

import logging
import time

from epd.errors import Preempted
from epd_gateway.telemetry import events
from epd_gateway.telemetry.metrics import Metrics
from epd_gateway.telemetry.timeline import Timeline

log = logging.getLogger(__name__)


class Observer:
    """A `Listener`."""

    def __init__(self, metrics: Metrics) -> None:
        self.timeline = Timeline()
        self._metrics = metrics
        self._prompt_tokens: int | None = None  # known to the choice that counts the prompt
        self._last_token_s: float | None = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.PlanBuilt(prompt_tokens):
                self._prompt_tokens = prompt_tokens
            case events.Resuming(ticket, cause):
                level = logging.DEBUG if isinstance(cause, Preempted) else logging.INFO
                log.log(level, "Request %s resumes after %s: %s", ticket, cause.worker, cause)
        self.timeline.record(event)

    def no_token(self) -> None:
        """The choice has ended, and was to generate nothing."""
        if self._prompt_tokens is not None:
            self._metrics.prompt(self.timeline, self._prompt_tokens)
        self._metrics.choice_ended("length")

    def token(self, finish_reason: str | None) -> None:
        """Tokens are too many to be events, and no timeline shows them."""
        last_s, self._last_token_s = self._last_token_s, time.monotonic()
        if last_s is None and self._prompt_tokens is not None:
            self._metrics.first_token(self.timeline, self._prompt_tokens)
        self._metrics.token(last_s and self._last_token_s - last_s, finish_reason)
