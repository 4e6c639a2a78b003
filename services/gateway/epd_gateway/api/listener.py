"""Accepts HTTP connections, and keeps their number within --max-connections.

uvicorn's own listener learns of a connection only after its TLS handshake, and can only turn the
newest away. Idle ones could then keep everyone else out.
"""

import asyncio
import contextlib
import heapq
import logging
import math
import socket
import ssl
import time
from collections.abc import Iterator
from dataclasses import replace

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from epd.errors import StartupError
from epd.fleet.channels import join_address
from epd.tasks import race
from epd_gateway.api.connection import Connection
from epd_gateway.api.transport import Turns
from epd_gateway.settings import LimitSettings

log = logging.getLogger(__name__)

_LEAST_CONNECTIONS = 2048
_ACCEPTS_PER_TURN = 128
_NOTICE_PAUSE_S = 60.0


def fit_connections(limits: LimitSettings, open_files: int) -> LimitSettings:
    """Each port gets a third of the files. The rest are for media URLs, workers and Redis."""
    wanted = limits.max_connections or max(_LEAST_CONNECTIONS, 2 * limits.max_concurrent_requests)
    if wanted <= (connections := open_files // 3):
        return replace(limits, max_connections=wanted)
    # Some connections must be left for /health, and for those who are told to come back later.
    requests = min(limits.max_concurrent_requests, connections * 3 // 4)
    log.warning(
        "This process may open only %d files, so --max-connections is %d and "
        "--max-concurrent-requests %d. Raise the hard limit (ulimit -Hn) to %d",
        *(open_files, connections, requests, 3 * wanted),
    )
    return replace(limits, max_connections=connections, max_concurrent_requests=requests)


def listen(host: str, port: int, *, shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048, reuse_port=shared)
    except OSError as error:
        raise StartupError(f"cannot listen on {join_address(host, port)}: {error}") from error


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's, who stops both servers."""
        yield


class Listener:
    def __init__(
        self, app: ASGIApp, limits: LimitSettings, tls: ssl.SSLContext | None, drain_s: float
    ) -> None:
        async def in_turn(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["method"] == "POST":
                await self._turns.start()
            await app(scope, receive, send)

        config = uvicorn.Config(
            in_turn,
            interface="asgi3",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=math.ceil(limits.keep_alive_timeout_s),
            timeout_graceful_shutdown=math.ceil(drain_s),
        )
        self._server = _Server(config)
        self._limits = limits
        self._most = limits.max_connections or _LEAST_CONNECTIONS
        self._tls = tls
        self._turns = Turns()
        self._open: dict[Connection, socket.socket] = {}
        self._handshakes: set[asyncio.Task[None]] = set()
        self._noticed_s = -math.inf

    async def serve(self, port: socket.socket, stop: asyncio.Event) -> None:
        """Returns once drained after `stop`."""
        loop = asyncio.get_running_loop()
        port.setblocking(False)

        async def accept_until_stopped() -> None:
            loop.add_reader(port, self._accept, port)
            try:
                await stop.wait()
            finally:
                loop.remove_reader(port)
                port.close()
            self._server.should_exit = True
            await asyncio.Event().wait()

        await race(self._server.serve([]), accept_until_stopped(), self._keep_deadlines())

    def _accept(self, port: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                client, _ = port.accept()
            except BlockingIOError:
                break
            except OSError as error:
                self._notice(f"A connection could not be accepted: {error}")
                break
            connection = Connection(
                self._server.config, self._server.server_state, self._limits, self._turns
            )
            self._open[connection] = client
            self._handshakes.add(task := asyncio.create_task(self._begin(connection, client)))
            task.add_done_callback(self._handshakes.discard)
        if len(self._open) > self._most:
            self._make_room()

    async def _begin(self, connection: Connection, client: socket.socket) -> None:
        timeout_s = self._limits.client_timeout_s
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Only the kernel sees whether a reply is read, through all the buffers on its way.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout_s * 1000))
        with contextlib.suppress(OSError):  # as when the client has left, or speaks no TLS
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                client,
                ssl=self._tls,
                ssl_handshake_timeout=timeout_s if self._tls else None,
            )

    def _make_room(self) -> None:
        """Ends those that have been silent for longest, and never one that is being answered."""
        self._forget_closed()
        waiting = (connection for connection in self._open if connection.waits_for_client)
        for connection in heapq.nsmallest(
            len(self._open) - self._most, waiting, key=lambda each: each.heard_s
        ):
            self._notice(f"{self._most} connections are open: ending idle ones (--max-connections)")
            with contextlib.suppress(OSError):  # its transport then sees the end, in any state
                self._open.pop(connection).shutdown(socket.SHUT_RDWR)

    def _forget_closed(self) -> None:
        self._open = {each: client for each, client in self._open.items() if client.fileno() >= 0}

    async def _keep_deadlines(self) -> None:
        limits = self._limits
        while True:
            await asyncio.sleep(min(limits.client_timeout_s, limits.keep_alive_timeout_s, 4) / 4)
            self._forget_closed()
            now = time.monotonic()
            for connection, client in self._open.items():
                if (transport := connection.transport) is None:  # in its handshake
                    continue
                if not transport.is_closing():
                    connection.check_deadline(now)
                elif not transport.get_write_buffer_size():
                    # TLS would wait for the client's goodbye, which one in a pool never says.
                    with contextlib.suppress(OSError):
                        client.shutdown(socket.SHUT_RD)

    def _notice(self, text: str) -> None:
        if time.monotonic() > self._noticed_s + _NOTICE_PAUSE_S:
            self._noticed_s = time.monotonic()
            log.warning("%s", text)
