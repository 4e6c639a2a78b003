import asyncio
from types import SimpleNamespace

from epd_gateway.api.transport import Turns, TurnTakingTransport


class Transport:
    def __init__(self):
        self.written, self.closed = [], False
        self.write = self.written.append
        self.reading = True

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = True


def connections(count):
    turns, transports = Turns(), [Transport() for _ in range(count)]
    return [SimpleNamespace(inner=t, outer=TurnTakingTransport(t, turns)) for t in transports]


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


async def test_paused_readers_resume_two_a_turn_in_order():
    made = connections(5)
    for connection in made:
        connection.outer.pause_reading(), connection.outer.resume_reading()
    made[1].outer.pause_reading()
    for expected in ([0, 2], [0, 2, 3, 4], [0, 2, 3, 4]):
        await asyncio.sleep(0)
        assert [n for n, each in enumerate(made) if each.inner.reading] == expected


async def test_a_burst_of_requests_begins_over_several_turns_in_order():
    turns, begun = Turns(), []

    async def begin(number):
        await turns.start()
        begun.append(number)

    burst = asyncio.gather(*map(begin, range(30)))
    await asyncio.sleep(0)
    assert begun == list(range(8))
    await burst
    assert begun == list(range(30))
