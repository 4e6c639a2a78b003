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

from epd.errors import InvalidRequest, Refused, RequestError, StartupError, Unauthenticated
from epd.fleet.channels import KEEPALIVE_OPTIONS, MAX_MESSAGE_BYTES, join_address
from epd.fleet.credentials import is_bearer_of
from epd.fleet.status import ANSWERED, status_code
from epd.telemetry import tracing

log = logging.getLogger(__name__)

Request = TypeVar("Request", bound=Message)
_Method = Callable[[Any, Any], Awaitable[Any]]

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


class Server:
    """Servicers are plain objects with a coroutine per method, which writes to its context.

    They are not generators, so that a cancelled call unwinds at once and releases its pins.
    """

    def __init__(
        self,
        secret: str | None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        draining_error: type[RequestError] = Refused,
    ) -> None:
        self._server = grpc.aio.server(
            options=(
                *KEEPALIVE_OPTIONS,
                ("grpc.http2.max_ping_strikes", 0),
                ("grpc.max_receive_message_length", max_message_bytes),
                ("grpc.so_reuseport", 0),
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
        self.draining = False

    def bind(self, host: str, port: int, tls: grpc.ServerCredentials | None = None) -> int:
        address = join_address(host, port)
        try:
            if tls is None:
                return self._server.add_insecure_port(address)
            return self._server.add_secure_port(address, tls)
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {address}: is the port in use?") from error

    def add(self, service: ServiceDescriptor, servicer: object, *, drains: bool = False) -> None:
        """A service that `drains` takes no new call once draining starts."""
        handlers = {
            method.name: _HANDLERS[method.client_streaming, method.server_streaming](
                self._guarded(
                    f"{service.full_name}/{method.name}", getattr(servicer, method.name), drains
                ),
                request_deserializer=GetMessageClass(method.input_type).FromString,
                response_serializer=GetMessageClass(method.output_type).SerializeToString,
            )
            for method in service.methods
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
        self.draining = True
        await self._health.enter_graceful_shutdown()
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
        while self._deadlines:
            await asyncio.sleep(0.05)
        await self._server.stop(grace=1)

    @contextlib.asynccontextmanager
    async def _until_drained(self) -> AsyncIterator[None]:
        if self.draining:
            raise self._draining_error("the server is draining")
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

    def _guarded(self, name: str, method: _Method, drains: bool) -> _Method:
        async def handle(request: Any, context: Any) -> Any:
            try:
                metadata = dict(context.invocation_metadata())
                authorization = metadata.get("authorization")
                if self._secret is not None and not is_bearer_of(self._secret, authorization):
                    raise Unauthenticated("the bearer token is missing or wrong")
                # A call that is no part of a request, such as a probe, starts no trace.
                traced = drains or "traceparent" in metadata
                with tracing.serving(name, metadata) if traced else contextlib.nullcontext():
                    async with self._until_drained() if drains else contextlib.nullcontext():
                        return await method(request, context)
            except RequestError as error:
                code, details = status_code(error), str(error)
            except grpc.aio.BaseError:  # a write to a caller that has left
                code, details = grpc.StatusCode.UNAVAILABLE, "the call is over"
            except Exception as error:
                log.exception("A call failed")
                code, details = grpc.StatusCode.INTERNAL, f"failed with {type(error).__name__}"
            context.set_trailing_metadata([ANSWERED])
            context.set_code(code)
            context.set_details(details[:2000])
            return None

        return handle
