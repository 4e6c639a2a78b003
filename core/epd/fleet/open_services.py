"""Health checks and reflection. Anyone may call them, so a call may cost very little."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any

from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from epd.errors import InvalidRequest, Overloaded

HEALTH: Any = health_pb2.DESCRIPTOR.services_by_name["Health"]
REFLECTION: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]

_MAX_MESSAGE_BYTES = 4096
_MOST_STREAMS = 1024

_Read = Callable[[], Awaitable[bytes | None]]


class OpenServicer:
    """grpcio's own servicers, behind limits. `names` are the services beside these two."""

    def __init__(self, statuses: Any, names: Sequence[str]) -> None:
        self._statuses = statuses
        listed = [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._reflection: Any = reflection.aio.ReflectionServicer(listed)
        self._streams = 0

    async def Check(self, read: _Read, context: Any) -> Any:
        return await self._statuses.Check(await _health_request(read), context)

    async def Watch(self, read: _Read, context: Any) -> None:
        with self._counted():
            await self._statuses.Watch(await _health_request(read), context)

    async def ServerReflectionInfo(self, read: _Read, context: Any) -> None:
        requests = _messages(read, reflection_pb2.ServerReflectionRequest)
        with self._counted():
            async for response in self._reflection.ServerReflectionInfo(requests, context):
                await context.write(response)

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        if self._streams >= _MOST_STREAMS:
            raise Overloaded(f"{_MOST_STREAMS} calls watch this server's health or reflect on it")
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1


async def _messages(read: _Read, kind: Any) -> AsyncIterator[Any]:
    while (data := await read()) is not None:
        if len(data) > _MAX_MESSAGE_BYTES:
            raise InvalidRequest(f"the message is more than {_MAX_MESSAGE_BYTES} bytes")
        yield kind.FromString(data)


async def _health_request(read: _Read) -> Any:
    if (request := await anext(_messages(read, health_pb2.HealthCheckRequest), None)) is None:
        raise InvalidRequest("the call has no message")
    return request
