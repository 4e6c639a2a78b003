"""Connections to workers, and calls over them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, TypeVar, cast

import grpc

from epd.errors import RequestError, Unavailable
from epd.fleet.credentials import client_tls, cluster_token
from epd.settings import FleetSettings
from epd.status import error_from
from epd.telemetry import tracing

Request = TypeVar("Request")
Response = TypeVar("Response")

MAX_MESSAGE_BYTES = 64 << 20

# Both ends ping during a call, so a frozen or cut-off peer is noticed within 7 s. gRPC's own
# threads answer, so a worker that is only busy is left alone. gRPC ignores a misspelt option.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
)

_CLIENT_OPTIONS = (
    *KEEPALIVE_OPTIONS,
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Left to itself, gRPC reads tens of MB of a pull ahead, and frees them on the event loop.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time limit on connecting
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.client_idle_timeout_ms", 300_000),
)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextlib.contextmanager
def attributed_to(address: str) -> Iterator[None]:
    """Raise a failed call as the error that the worker meant, with the worker's address."""
    try:
        yield
    except grpc.aio.AioRpcError as rpc_error:
        error = error_from(rpc_error)
        error.worker = address
        raise error from None
    except RequestError as error:
        error.worker = error.worker or address
        raise


class Channels:
    def __init__(self, settings: FleetSettings) -> None:
        self._authorization = ("authorization", f"Bearer {cluster_token(settings)}")
        self._tls = client_tls(settings)
        self._options: list[tuple[str, Any]] = list(_CLIENT_OPTIONS)
        if settings.tls_server_name:
            self._options.append(("grpc.ssl_target_name_override", settings.tls_server_name))
        self.to = functools.lru_cache(4096)(self._open)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For a call that is made now."""
        return self._authorization, *tracing.headers()

    def _open(self, address: str) -> grpc.aio.Channel:
        if self._tls is None:
            return grpc.aio.insecure_channel(address, self._options)
        return grpc.aio.secure_channel(address, self._tls, self._options)


class StreamCall(Generic[Request, Response]):
    """A two-way call, which `close` cancels. That is how its pins are released.

    `send` never waits, because gRPC cancels the whole call if a waiting writer is cancelled.
    """

    def __init__(
        self,
        address: str,
        method: "grpc.aio.StreamStreamMultiCallable[Request, Response]",
        channels: Channels,
        start: Request,
    ) -> None:
        self.address = address
        self._outbox: asyncio.Queue[Request | None] = asyncio.Queue()
        self._call = method(self._requests(), metadata=channels.metadata)
        self.send(start)

    def send(self, request: Request) -> None:
        self._outbox.put_nowait(request)

    async def receive(self) -> Response:
        with attributed_to(self.address):
            response: Any = await self._call.read()
            if response is grpc.aio.EOF:
                raise Unavailable("the worker ended the call early")
        return cast(Response, response)

    def close(self) -> None:
        self._call.cancel()
        self._outbox.put_nowait(None)

    async def _requests(self) -> AsyncIterator[Request]:
        while (request := await self._outbox.get()) is not None:
            yield request
