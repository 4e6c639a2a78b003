"""The one line that each request leaves in the log. It never holds a prompt or a reply."""

import json
import logging
import re
import secrets
import time

from epd.errors import InvalidRequest, RequestError
from epd_gateway.output import Summary
from epd_gateway.telemetry.timeline import Timeline

log = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\x20-\x7e]{1,256}")
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "units_encoded", "recoveries")
_WORKING_STAGES = ("encode", "prefill", "decode")


class RequestRecord:
    def __init__(self, route: str, client_id: str | None) -> None:
        self.id = secrets.token_hex(12)
        """Ours, and unique. Tickets are named after it."""
        self.client_id = client_id if _USABLE_ID.fullmatch(client_id or "") else None
        self.outcome: str | None = None
        """In the words of the API that carried it. None until the client has the whole answer."""
        self.summary: Summary | None = None
        self.timelines: list[Timeline] = []
        """One for each choice, as far as it has got."""
        self.error: Exception | None = None
        self._route = route[:200]
        self._started = time.monotonic()

    @property
    def public_id(self) -> str:
        """For the reply's X-Request-ID."""
        return self.client_id or self.id

    def log(self, level: int) -> None:
        """A failure that is the server's raises the level."""
        error, crash, outcome = self.error, None, self.outcome or "cancelled"
        fields: dict[str, object] = {"seconds": round(time.monotonic() - self._started, 3)}
        if self.client_id:
            fields["client_id"] = self.client_id
        if self.summary:
            fields |= {name: getattr(self.summary, name) for name in _COUNTS}
            fields |= self.summary.origin.fields()
        if self.timelines:
            stages = (self.summary or self.timelines[0]).stage_seconds
            fields["stage_seconds"] = {name: round(each, 3) for name, each in stages.items()}
            fields["workers"] = self._workers()
        if isinstance(error, InvalidRequest):  # whose message may quote the request
            fields["invalid"] = (error.param or "request")[:100]
        elif isinstance(error, RequestError):
            level, fields["error"] = logging.WARNING, str(error)
        elif error:
            level, fields["error"], crash = logging.ERROR, type(error).__name__, error
        # As JSON, so that what the client chose cannot pass for another field.
        details = " ".join(f"{name}={json.dumps(value)}" for name, value in fields.items())
        fields |= {"request_id": self.id, "route": self._route, "outcome": outcome}
        line = f"Request {self.id} {json.dumps(self._route)}: {outcome}, {details}"
        log.log(level, "%s", line, exc_info=crash, extra={"fields": fields})

    def _workers(self) -> dict[str, list[str]]:
        """Their ids by stage, each once. A choice that resumed has had several, in this order."""
        workers: dict[str, dict[str, None]] = {stage: {} for stage in _WORKING_STAGES}
        for timeline in self.timelines:
            for entry in timeline.entries:
                workers.get(entry.stage, {})[entry.worker] = None
        return {stage: list(ids) for stage, ids in workers.items() if ids}
