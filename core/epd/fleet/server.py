"""A gRPC server with health checking, reflection, a bearer secret, error mapping and draining."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2

from epd.errors import InvalidRequest, Refused, RequestError, StartupError, Unavailable
from epd.fleet.arrivals import Arrivals
from epd.fleet.channels import KEEPALIVE_OPTIONS, MAX_MESSAGE_BYTES, join_address
from epd.fleet.credentials import require_bearer
from epd.fleet.open_services import HEALTH, REFLECTION, OpenServicer
from epd.host import open_files_limit
from epd.status import TooSlow, reportable, status_of, trailers_of
from epd.telemetry import tracing

log = logging.getLogger(__name__)

T = TypeVar("T")
Request = TypeVar("Request", bound=Message)
_Method = Callable[[Any, Any], Awaitable[Any]]
Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])

_WINDOW_BYTES = 64 << 10
_OPEN_ROOM_BYTES = 32 << 20
_TIMEOUTS_PER_MESSAGE = 10
"""gRPC does not show how much of a message has come, so a slow one cannot earn more time."""


@dataclass(frozen=True)
class CallerLimits:
    """The defaults are a worker's."""

    max_message_bytes: int = MAX_MESSAGE_BYTES
    room: Callable[[], int] = lambda: MAX_MESSAGE_BYTES
    """The bytes that messages on their way to a method that `reads_its_request` may take now."""
    max_connections: int | None = None
    """Default: half of the files that the process may open."""
    timeout_s: float = 60.0
    idle_s: float = 620.0

    def options(self) -> list[tuple[str, int]]:
        connections = self.max_connections or open_files_limit() // 2
        return [
            ("grpc.max_receive_message_length", self.max_message_bytes),
            ("grpc.max_allowed_incoming_connections", connections),
            ("grpc.server_handshake_timeout_ms", round(self.timeout_s * 1000)),
            ("grpc.max_connection_idle_ms", round(self.idle_s * 1000)),
            # What a call may send before it is read. Probing would raise that to megabytes.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
        ]


async def expect(requests: AsyncIterator[Request], step: str) -> Request:
    """The caller's next message, which must set the field `step`."""
    request = await anext(requests, None)
    if request is None or not request.HasField(step):
        raise InvalidRequest(f"the next message must set `{step}`")
    return request


def serves_running_calls(method: Method) -> Method:
    """Marks a method that takes no new work: a drain neither refuses it nor waits for it."""
    vars(method)["serves_running_calls"] = True
    return method


def reads_its_request(method: Method) -> Method:
    """Marks a method that gets, for its message, a coroutine function that gives the bytes.

    It can refuse a caller before they are read. Its callers are not trusted, so it may wait for
    one only within the `CallerLimits`.
    """
    vars(method)["reads_its_request"] = True
    return method


class _TimedContext:
    """For a caller that may never read its replies."""

    def __init__(self, context: Any, timeout_s: float) -> None:
        self._context = context
        self._timeout_s = timeout_s

    async def write(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._context.write(message)
        except TimeoutError:
            reason = f"the caller read nothing for {self._timeout_s:g} s (--client-timeout-s)"
            raise TooSlow(reason) from None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class Server:
    """Servicers are plain objects with a coroutine per method, which writes to its context.

    They are not generators, so that a cancelled call unwinds at once and releases its pins.
    """

    def __init__(
        self,
        secret: str | None,
        limits: CallerLimits = CallerLimits(),
        draining_error: type[RequestError] = Refused,
        shares_port: bool = False,
    ) -> None:
        self._server = grpc.aio.server(
            options=(
                *KEEPALIVE_OPTIONS,
                *limits.options(),
                ("grpc.http2.max_ping_strikes", 0),
                ("grpc.so_reuseport", int(shares_port)),
                # Calls that arrive in a burst wait for the event loop; past this, gRPC drops them.
                ("grpc.server.max_pending_requests", 1 << 16),
                ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
            )
        )
        self._secret = secret
        self._timeout_s = limits.timeout_s
        self._arrivals = Arrivals(
            limits.timeout_s * _TIMEOUTS_PER_MESSAGE, limits.room, limits.max_message_bytes
        )
        self._open_arrivals = Arrivals(limits.timeout_s, lambda: _OPEN_ROOM_BYTES)
        self._draining_error = draining_error
        self._names: list[str] = []
        self._health: Any = health.aio.HealthServicer()
        self._deadlines: dict[asyncio.Timeout, Callable[[], bool]] = {}  # with its `accepting`
        self._draining = False

    def bind(self, host: str, port: int, tls: grpc.ServerCredentials | None = None) -> int:
        address = join_address(host, port)
        try:
            if tls is None:
                return self._server.add_insecure_port(address)
            return self._server.add_secure_port(address, tls)
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {address}: is the port in use?") from error

    def add(
        self,
        service: ServiceDescriptor,
        servicer: object,
        *,
        accepting: Callable[[], bool] | None = None,
    ) -> None:
        """A service that serves requests says when it is `accepting` new ones, and is drained.

        A method that the servicer lacks is UNIMPLEMENTED.
        """
        self._register(service, servicer, partial(self._guarded, accepting))
        self._names.append(service.full_name)

    async def start(self, *, serving: bool = True) -> None:
        servicer = OpenServicer(self._health, self._names)
        for service in (HEALTH, REFLECTION):
            self._register(service, servicer, self._open, unparsed=True)
        await self.set_serving(serving)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    def dismiss(self, timeout_s: float) -> None:
        """Give the calls that would not be accepted now `timeout_s` to end, and others no limit."""
        limit = asyncio.get_running_loop().time() + timeout_s
        for deadline, accepting in self._deadlines.items():
            if deadline.expired():
                continue
            if accepting() and not self._draining:
                deadline.reschedule(None)
            elif deadline.when() is None:
                deadline.reschedule(limit)

    async def drain(self, timeout_s: float) -> None:
        """Let running calls go on for `timeout_s`, send the rest elsewhere, and stop."""
        self._draining = True
        await self._health.enter_graceful_shutdown()
        self.dismiss(timeout_s)
        while self._deadlines:
            await asyncio.sleep(0.05)
        await self._server.stop(grace=1)

    @contextlib.asynccontextmanager
    async def _until_drained(self, accepting: Callable[[], bool]) -> AsyncIterator[None]:
        if self._draining:
            raise self._draining_error("the server is draining")
        if not accepting():
            raise Refused("the server does not accept this role now")
        deadline = asyncio.timeout(None)
        self._deadlines[deadline] = accepting
        try:
            async with deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                reason = "has drained" if self._draining else "has left this role"
                raise self._draining_error(f"the server {reason}") from None
            raise
        finally:
            del self._deadlines[deadline]

    def _register(
        self,
        service: ServiceDescriptor,
        servicer: object,
        wrap: Callable[[MethodDescriptor, _Method], _Method],
        *,
        unparsed: bool = False,
    ) -> None:
        """Every method is declared to take a stream, or gRPC would read before we could refuse."""
        handlers = {}
        for declared in service.methods:
            if method := getattr(servicer, declared.name, None):
                handler: Callable[..., Any] = grpc.stream_unary_rpc_method_handler
                if declared.server_streaming:
                    handler = grpc.stream_stream_rpc_method_handler
                as_bytes = unparsed or hasattr(method, "reads_its_request")
                parse = None if as_bytes else GetMessageClass(declared.input_type).FromString
                handlers[declared.name] = handler(
                    _reporting_errors(wrap(declared, method)),
                    request_deserializer=parse,
                    response_serializer=GetMessageClass(declared.output_type).SerializeToString,
                )
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        self._server.add_generic_rpc_handlers([generic])

    def _open(self, declared: MethodDescriptor, method: _Method) -> _Method:
        async def serve(_: Any, context: Any) -> Any:
            read = partial(self._open_arrivals.read, context)
            return await method(read, _TimedContext(context, self._timeout_s))

        return serve

    def _guarded(
        self, accepting: Callable[[], bool] | None, declared: MethodDescriptor, method: _Method
    ) -> _Method:
        name = f"{declared.containing_service.full_name}/{declared.name}"
        if hasattr(method, "serves_running_calls"):
            accepting = None

        async def read(context: Any) -> bytes:
            return _required(await self._arrivals.read(context))

        async def call(stream: AsyncIterator[Any], context: Any) -> Any:
            if hasattr(method, "reads_its_request"):
                return await method(partial(read, context), _TimedContext(context, self._timeout_s))
            if declared.client_streaming:
                return await method(stream, context)
            return await method(_required(await context.read()), context)

        async def serve(stream: AsyncIterator[Any], context: Any) -> Any:
            metadata = dict(context.invocation_metadata())
            if self._secret is not None:
                require_bearer([self._secret], metadata.get("authorization"), "bearer token")
            # A call that is no part of a request, such as a probe, starts no trace.
            traced = accepting or "traceparent" in metadata
            drained = self._until_drained(accepting) if accepting else contextlib.nullcontext()
            with tracing.serving(name, metadata) if traced else contextlib.nullcontext():
                async with drained:
                    return await call(stream, context)

        return serve


def _required(message: T | None) -> T:
    if message is None or message is grpc.aio.EOF:
        raise InvalidRequest("the call has no message")
    return message


def _reporting_errors(serve: _Method) -> _Method:
    async def handle(stream: Any, context: Any) -> Any:
        try:
            return await serve(stream, context)
        except grpc.aio.AbortError:  # which has sent its own status
            raise
        except grpc.aio.BaseError:  # a write to a caller that has left
            _fail(context, Unavailable("the call is over"))
        except DecodeError:
            _fail(context, InvalidRequest("the message is not valid protobuf"))
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("A call failed")
            _fail(context, reportable(error, "the call"))
        return None

    return handle


def _fail(context: Any, error: RequestError) -> None:
    context.set_trailing_metadata(trailers_of(error))
    context.set_code(status_of(error).grpc)
    context.set_details(str(error)[:2000])
