"""The one line that each request leaves in the log. It never holds a prompt or a reply."""

import json
import logging
import re
import secrets
import time

from epd.errors import InvalidRequest, RequestError
from epd_gateway.request import Summary

log = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\x20-\x7e]{1,256}")


class Entry:
    def __init__(self, route: str, client_id: str | None) -> None:
        self.id = secrets.token_hex(12)
        """Ours, and unique. Tickets are named after it."""
        self.client_id = client_id if _USABLE_ID.fullmatch(client_id or "") else None
        self.summary: Summary | None = None
        self.error: Exception | None = None
        self._route = route
        self._started = time.monotonic()

    def write(self, outcome: str, *, routine: bool = False) -> None:
        """A `routine` request, such as a health check, shows only at the debug level."""
        level, error = logging.DEBUG if routine else logging.INFO, self.error
        # Quoted, since the client chose them.
        line = f"Request {self.id} {json.dumps(self._route[:200])}"
        line += f" client_id={json.dumps(self.client_id)}" if self.client_id else ""
        line += f": {outcome} after {time.monotonic() - self._started:.2f} s"
        if summary := self.summary:
            line += (
                f", {summary.prompt_tokens} prompt tokens ({summary.cached_tokens} cached), "
                f"{summary.units_encoded} units encoded, {summary.completion_tokens} generated, "
                f"{summary.recoveries} recoveries"
            )
        if isinstance(error, InvalidRequest):  # whose message may quote the request
            line += f", invalid {json.dumps((error.param or 'request')[:100])}"
        elif isinstance(error, RequestError):
            level, line = logging.WARNING, f"{line}, {json.dumps(str(error))}"
        elif error:
            log.error("%s, %s", line, type(error).__name__, exc_info=error)
            return
        log.log(level, "%s", line)
