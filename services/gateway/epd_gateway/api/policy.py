"""What is done for every request, over REST and gRPC alike: the key, the error and the record."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from epd.errors import RequestError, Unauthenticated
from epd.fleet.credentials import require_bearer
from epd.status import reportable
from epd_gateway.api.origins import Origins
from epd_gateway.telemetry.metrics import Metrics
from epd_gateway.telemetry.request_log import RequestRecord

_SUCCESSES = ("200", "OK")


class RequestPolicy:
    def __init__(self, api_keys: Sequence[str], origins: Origins, metrics: Metrics) -> None:
        self.origins = origins
        self._api_keys = api_keys
        self._metrics = metrics

    @contextlib.contextmanager
    def recording(
        self, route: str, headers: Mapping[str, Any], *, is_poll: bool, is_probe: bool = False
    ) -> Iterator[RequestRecord]:
        """Logs and counts the request when it ends, however it ends.

        A poll only reads the gateway's state, and is no news if it succeeds. A probe never is.
        """
        record = RequestRecord(route, headers.get("x-request-id"))
        try:
            yield record
        finally:
            routine = is_poll and (is_probe or record.outcome in _SUCCESSES)
            record.log(logging.DEBUG if routine else logging.INFO)
            if not is_poll and (record.error or record.outcome is None):
                self._metrics.failed(record.error or asyncio.CancelledError())

    def authenticate(self, headers: Mapping[str, Any]) -> None:
        """Anthropic's clients send `x-api-key`, or both headers. One right key is enough."""
        if not self._api_keys:
            return
        if key := headers.get("x-api-key"):
            with contextlib.suppress(Unauthenticated):
                require_bearer(self._api_keys, f"Bearer {key}", "API key")
                return
        require_bearer(self._api_keys, headers.get("authorization"), "API key")


def fail(record: RequestRecord, error: Exception) -> RequestError:
    """Keep `error` for the log, and return what the client may be told."""
    record.error = error
    return reportable(error, "the gateway")
