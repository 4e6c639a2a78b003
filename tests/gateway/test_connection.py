import asyncio
from types import SimpleNamespace

import uvicorn
from uvicorn.server import ServerState

from epd_gateway.api.connection import http_protocol


class Transport:
    def __init__(self):
        self.written, self.closed = [], False
        self.write = self.written.append

    def get_extra_info(self, name, default=None):
        return default

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = True


def connections(count):
    protocol, config = http_protocol(), uvicorn.Config(None, log_config=None)
    made = []
    for transport in (Transport() for _ in range(count)):
        connection = protocol(config, ServerState(), {})
        connection.connection_made(transport)
        made.append(SimpleNamespace(inner=transport, outer=connection.transport))
    return made


async def test_a_turns_writes_go_out_in_order_before_the_next_turn():
    first, second = connections(2)
    for turn in (1, 2):
        first.outer.write(b"a"), second.outer.write(b"x"), first.outer.write(b"b")
        await asyncio.sleep(0)
        assert (first.inner.written, second.inner.written) == ([b"ab"] * turn, [b"x"] * turn)


async def test_closing_sends_what_waits_and_a_client_that_has_left_harms_no_other():
    closed, left, other = connections(3)
    for connection in (closed, left, other):
        connection.outer.write(b"a")
    closed.outer.close()
    left.inner.closed = True
    await asyncio.sleep(0)
    assert [each.inner.written for each in (closed, left, other)] == [[b"a"], [], [b"a"]]
    assert (closed.inner.closed, other.inner.closed) == (True, False)
