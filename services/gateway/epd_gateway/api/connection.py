"""One HTTP/1.1 connection: uvicorn's, with limits on the size of a head and on waiting."""

import asyncio
import time
from typing import cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from epd.errors import InvalidRequest, RequestError
from epd.status import HeadersTooLarge, TooSlow
from epd_gateway.api.errors import error_response
from epd_gateway.api.transport import Turns, TurnTakingTransport
from epd_gateway.settings import LimitSettings

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 128
LEAST_BYTES_PER_S = 1024
_MOST_PIPELINED = 16
_BULK_BYTES = 16 << 10

_HEAD_TOO_LARGE = f"a request may have {MAX_HEADERS} headers, of {MAX_HEAD_BYTES} bytes in all"


class Connection(HttpToolsProtocol):
    """A request starts with --client-timeout-s to arrive, and its bytes earn that time back."""

    def __init__(
        self, config: uvicorn.Config, state: ServerState, limits: LimitSettings, turns: Turns
    ) -> None:
        super().__init__(config, state, {})
        self._limits = limits
        self._turns = turns
        self.url = b""  # a client may be refused before it has sent one
        self._is_arriving = False  # between a request's first byte and its last
        self._has_head = False
        self._closes_at_end = False  # of this request
        self._head_bytes = 0
        self._unparsed_bytes = 0  # which the parser may be gathering, as for one endless header
        self.heard_s = time.monotonic()
        """When the client last sent something, or we stopped keeping it waiting."""
        self._due_s = self.heard_s + limits.keep_alive_timeout_s

    @property
    def _is_answered(self) -> bool:
        """The rest of the body is still read, or a client that is sending would lose the reply."""
        return self._has_head and self.cycle.response_complete

    @property
    def waits_for_client(self) -> bool:
        """False while the next move is the gateway's."""
        if self.cycle is None or self.cycle.response_complete:
            return True
        held_back = self.flow.read_paused or self.cycle.waiting_for_100_continue
        return self.cycle.more_body and not held_back and not self.pipeline

    def check_deadline(self, now: float) -> None:
        if not self.waits_for_client:
            self._due_s = now + self._limits.client_timeout_s
        elif now > self._due_s and self._is_arriving:
            pace = f"{self._limits.client_timeout_s:g} s behind {LEAST_BYTES_PER_S} bytes a second"
            self._refuse(TooSlow(f"the request fell {pace} (--client-timeout-s)"))
        elif now > self._due_s:
            self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        taking_turns = TurnTakingTransport(transport, self._turns)
        self._close = taking_turns.close
        taking_turns.close = self._close_after_body  # type: ignore[method-assign]
        super().connection_made(cast(asyncio.Transport, taking_turns))

    def _close_after_body(self) -> None:
        """To close on bytes that are unread resets the connection, and the reply may be lost."""
        if not (self._is_arriving and self._is_answered) or self.transport.is_closing():
            self._close()
        elif not self._closes_at_end:
            self._closes_at_end = True
            if self.transport.can_write_eof():
                self.transport.write_eof()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self.heard_s = now = time.monotonic()
        if self._is_arriving and not self._is_answered:
            earned_s = len(data) / LEAST_BYTES_PER_S
            self._due_s = min(self._due_s + earned_s, now + self._limits.client_timeout_s)
        self._unparsed_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__ or error  # which a callback raised
            if not isinstance(cause, RequestError):
                cause = InvalidRequest(f"the request is not valid HTTP/1.1: {cause}"[:200])
            self._refuse(cause)
        else:
            if self._unparsed_bytes > MAX_HEAD_BYTES:
                self._refuse(HeadersTooLarge(_HEAD_TOO_LARGE))
            elif len(data) >= _BULK_BYTES and not self.flow.read_paused:
                self.flow.pause_reading()  # and so go to the back of the queue
                self.flow.resume_reading()

    def _parse(self, data: bytes) -> None:
        """An offer to upgrade is declined by reading the request again without it.

        The parser takes every such offer as accepted, and would skip the body.
        """
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                version = self.parser.get_http_version().encode()
                lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn

    def on_message_begin(self) -> None:
        if self._closes_at_end:
            raise InvalidRequest("the connection is closed")
        super().on_message_begin()
        self._is_arriving, self._has_head, self._head_bytes = True, False, 0
        self._due_s = self.heard_s + self._limits.client_timeout_s

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value))
        super().on_header(name, value)

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD_BYTES or len(self.headers) >= MAX_HEADERS:
            raise HeadersTooLarge(_HEAD_TOO_LARGE)

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT":
            raise InvalidRequest("the gateway is not a proxy")
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise InvalidRequest(f"{_MOST_PIPELINED} requests wait on this connection")
        self._unparsed_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._has_head = True

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._has_head:
            super().on_message_complete()
        self._is_arriving, self._unparsed_bytes = False, 0
        self._due_s = self.heard_s + self._limits.keep_alive_timeout_s
        if self._closes_at_end:
            self._close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.heard_s, limits = time.monotonic(), self._limits
        wait_s = limits.client_timeout_s if self._is_arriving else limits.keep_alive_timeout_s
        self._due_s = self.heard_s + wait_s

    def _refuse(self, error: RequestError) -> None:
        """Says why, unless that would pass for another reply or break into one."""
        cycle = self.cycle
        if self._has_head and self._is_arriving:
            may_answer = not cycle.response_started and not self.pipeline
        else:
            may_answer = cycle is None or cycle.response_complete
        if may_answer:
            response = error_response(error, self.url.decode("latin-1"))
            headers = [*response.raw_headers, (b"connection", b"close")]
            head = STATUS_LINE[response.status_code] + b"".join(b"%b: %b\r\n" % h for h in headers)
            self.transport.write(head + b"\r\n" + response.body)
        self._close()
