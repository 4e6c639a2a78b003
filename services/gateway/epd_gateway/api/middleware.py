"""What every HTTP request passes through, whatever its route."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from epd.errors import Unauthenticated
from epd.fleet.credentials import is_bearer_of
from epd_gateway.api.errors import error_response
from epd_gateway.journal import Entry

OPEN_PATHS = frozenset({"/health"})
"""The routes that need no API key."""


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope["epd.entry"]
    return entry


class Journal:
    """Gives a request its id, and logs how it ended."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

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


class Guard:
    """Demands the API key, and reports every error in OpenAI's shape."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            authorization = Headers(scope=scope).get("authorization")
            needs_key = scope["path"] not in OPEN_PATHS
            if self._api_key and needs_key and not is_bearer_of(self._api_key, authorization):
                raise Unauthenticated("the API key is missing or wrong")
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            entry_of(scope).error = error
            await error_response(error)(scope, receive, send)
