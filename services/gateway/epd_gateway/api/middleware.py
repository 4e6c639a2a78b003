"""Applies the request policy to HTTP. CORS lies between the two halves: it needs no key."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from epd_gateway.api.errors import error_response, is_anthropic
from epd_gateway.api.policy import RequestPolicy, fail
from epd_gateway.telemetry.request_log import RequestRecord

_OPEN_PATHS = re.compile(r"/health|/|/page/[^/]+")
"""The routes that anyone may call. Any other is guarded, whoever adds it."""


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope["epd.record"]
    return record


def direct_send_of(scope: Scope) -> Send:
    """The server's own, for the middle of a body: middleware only looks at a reply's ends."""
    send: Send = scope["epd.direct_send"]
    return send


class RecordingMiddleware:
    """Gives a request its id, and notes how it ended."""

    def __init__(self, app: ASGIApp, policy: RequestPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        method, path, status = scope["method"], scope["path"], 0

        async def observe(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = record.public_id
                if is_anthropic(path):
                    headers["request-id"] = record.public_id
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                broke_off = status == 200 and record.error
                record.outcome = "failed in mid-stream" if broke_off else str(status)

        kind = {"is_poll": method != "POST", "is_probe": path == "/health"}
        with self._policy.recording(f"{method} {path}", Headers(scope=scope), **kind) as record:
            scope["epd.record"], scope["epd.direct_send"] = record, send
            await self._app(scope, receive, observe)


class AccessMiddleware:
    """Refuses other sites' pages, demands the API key, and gives errors their API's shape."""

    def __init__(self, app: ASGIApp, policy: RequestPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not _OPEN_PATHS.fullmatch(scope["path"]):
                headers = Headers(scope=scope)
                self._policy.origins.check(headers)
                self._policy.authenticate(headers)
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = error_response(fail(record_of(scope), error), scope["path"])
            await response(scope, receive, send)
