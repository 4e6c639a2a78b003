"""What every HTTP request passes through, whatever its route."""

import asyncio
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from epd.errors import Unauthenticated
from epd.fleet.credentials import is_bearer_of
from epd_gateway.api.errors import error_response
from epd_gateway.journal import Entry
from epd_gateway.metrics import Metrics

_OPEN_PATHS = re.compile(r"/health|/|/page/[^/]+")
"""The routes that need no API key. Any other does, whoever adds it."""


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope["epd.entry"]
    return entry


class Journal:
    """Gives a request its id, and logs how it ended."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        client_id = Headers(scope=scope).get("x-request-id")
        entry = scope["epd.entry"] = Entry(f"{scope['method']} {scope['path']}", client_id)
        status, whole = 0, False

        async def observe(message: Message) -> None:
            nonlocal status, whole
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = entry.client_id or entry.id
            await send(message)
            whole = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._app(scope, receive, observe)
        finally:
            outcome = str(status) if whole else "cancelled"
            if whole and status == 200 and entry.error:
                outcome = "failed in mid-stream"
            is_poll = scope["method"] != "POST" and (status == 200 or scope["path"] == "/health")
            entry.write(outcome, routine=is_poll)
            if scope["method"] == "POST" and (entry.error or not whole):
                self._metrics.failed(entry.error or asyncio.CancelledError())


class Guard:
    """Demands the API key, and reports every error in OpenAI's shape."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            authorization = Headers(scope=scope).get("authorization")
            needs_key = not _OPEN_PATHS.fullmatch(scope["path"])
            if self._api_key and needs_key and not is_bearer_of(self._api_key, authorization):
                raise Unauthenticated("the API key is missing or wrong")
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            entry_of(scope).error = error
            await error_response(error)(scope, receive, send)
