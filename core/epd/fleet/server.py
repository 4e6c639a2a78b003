"""A gRPC server with health checking, reflection, a bearer secret, error mapping and draining."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from epd.errors import InvalidRequest, Refused, RequestError, StartupError, Unavailable
from epd.fleet.channels import KEEPALIVE_OPTIONS, MAX_MESSAGE_BYTES, join_address
from epd.fleet.credentials import require_bearer
from epd.status import ANSWERED, reportable, status_of
from epd.telemetry import tracing

log = logging.getLogger(__name__)

Request = TypeVar("Request", bound=Message)
_Method = Callable[[Any, Any], Awaitable[Any]]
Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])

_HANDLERS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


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


class Server:
    """Servicers are plain objects with a coroutine per method, which writes to its context.

    They are not generators, so that a cancelled call unwinds at once and releases its pins.
    """

    def __init__(
        self,
        secret: str | None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        draining_error: type[RequestError] = Refused,
        shares_port: bool = False,
    ) -> None:
        self._server = grpc.aio.server(
            options=(
                *KEEPALIVE_OPTIONS,
                ("grpc.http2.max_ping_strikes", 0),
                ("grpc.max_receive_message_length", max_message_bytes),
                ("grpc.so_reuseport", int(shares_port)),
                # Calls that arrive in a burst wait for the event loop; past this, gRPC drops them.
                ("grpc.server.max_pending_requests", 1 << 16),
                ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
            )
        )
        self._secret = secret
        self._draining_error = draining_error
        self._names: list[str] = []
        self._health: Any = health.aio.HealthServicer()
        self._deadlines: set[asyncio.Timeout] = set()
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
        handlers = {
            method.name: _HANDLERS[method.client_streaming, method.server_streaming](
                self._guarded(
                    f"{service.full_name}/{method.name}", getattr(servicer, method.name), accepting
                ),
                request_deserializer=GetMessageClass(method.input_type).FromString,
                response_serializer=GetMessageClass(method.output_type).SerializeToString,
            )
            for method in service.methods
            if hasattr(servicer, method.name)
        }
        handler = grpc.method_handlers_generic_handler(service.full_name, handlers)
        self._server.add_generic_rpc_handlers([handler])
        self._names.append(service.full_name)

    async def start(self, *, serving: bool = True) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        await self.set_serving(serving)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def drain(self, timeout_s: float) -> None:
        """Let running calls go on for `timeout_s`, send the rest elsewhere, and stop."""
        self._draining = True
        await self._health.enter_graceful_shutdown()
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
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
        self._deadlines.add(deadline)
        try:
            async with deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise self._draining_error("the server has drained") from None
            raise
        finally:
            self._deadlines.discard(deadline)

    def _guarded(self, name: str, method: _Method, accepting: Callable[[], bool] | None) -> _Method:
        if hasattr(method, "serves_running_calls"):
            accepting = None

        async def serve(request: Any, context: Any) -> Any:
            metadata = dict(context.invocation_metadata())
            if self._secret is not None:
                require_bearer(self._secret, metadata.get("authorization"), "bearer token")
            # A call that is no part of a request, such as a probe, starts no trace.
            traced = accepting or "traceparent" in metadata
            drained = self._until_drained(accepting) if accepting else contextlib.nullcontext()
            with tracing.serving(name, metadata) if traced else contextlib.nullcontext():
                async with drained:
                    return await method(request, context)

        async def handle(request: Any, context: Any) -> Any:
            try:
                return await serve(request, context)
            except grpc.aio.BaseError:  # a write to a caller that has left
                _fail(context, Unavailable("the call is over"))
            except Exception as error:
                if not isinstance(error, RequestError):
                    log.exception("A call failed")
                _fail(context, reportable(error, "the call"))
            return None

        return handle


def _fail(context: Any, error: RequestError) -> None:
    context.set_trailing_metadata([ANSWERED])
    context.set_code(status_of(error).grpc)
    context.set_details(str(error)[:2000])
