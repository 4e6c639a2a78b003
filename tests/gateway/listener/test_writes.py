import asyncio
from types import SimpleNamespace

from epd_gateway.api.writes import BatchingTransport, Writes


class Transport:
    def __init__(self):
        self.written, self.closed = [], False
        self.write = self.written.append

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = True


def connections(count):
    writes, transports = Writes(), [Transport() for _ in range(count)]
    return [SimpleNamespace(inner=t, outer=BatchingTransport(t, writes)) for t in transports]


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


async def test_a_large_write_goes_out_at_once_behind_what_waits():
    (connection,) = connections(1)
    connection.outer.write(b"head")
    connection.outer.write(bytes(100_000))
    assert connection.inner.written == [b"head" + bytes(100_000)]
