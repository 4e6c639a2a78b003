"""Both ends of a feed over real gRPC. The test is the engine: it gives the sequences samples."""

import asyncio
import contextlib

import pytest

from epd import wire
from epd.engine.reservation import Reservation
from epd.engine.sequence import Sequence, Verdict
from epd.engine.step import Sample
from epd.errors import InvalidRequest, Preempted, Refused, Unavailable
from epd.fleet.channels import Channels, StreamCall
from epd.fleet.server import Server, expect, serves_running_calls
from epd.plan import Plan, Sampling, Ticket, text_positions
from epd.settings import FleetSettings
from epd.v1.decode_pb2 import FINISH_REASON_LENGTH as LENGTH
from epd.v1.decode_pb2 import FINISH_REASON_STOP as STOP
from epd.v1.decode_pb2 import DecodeRequest, DecodeResponse
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd_decode.feed import Feeds
from epd_decode.servicer import SERVICE, send_tokens
from epd_gateway.dispatch.calls import WorkerCalls
from epd_gateway.output import Token

END = 99


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


class OlderWorker:
    """Knows neither `start.feed` nor `Feed`."""

    def __init__(self):
        self.sequences, self.messages, self.readers = {}, [], []
        self.feeds = Feeds()
        self.may_run = asyncio.Event()
        self.may_run.set()

    def understand(self, start):
        start.ClearField("feed")

    async def Decode(self, requests, context):
        start = (await expect(requests, "start")).start
        self.understand(start)
        plan = Plan(b"", "", (1,) * 8, text_positions(8))
        sampling = wire.sampling_from_proto(start.sampling)
        sequence = Sequence(Ticket(), plan, 16, sampling, start.generated_tokens)
        reservation = Reservation(sequence)
        self.sequences[start.ticket.id] = sequence
        try:
            await context.write(DecodeResponse(reserved={}))
            await self.may_run.wait()
            await send_tokens(start, reservation, self.feeds, context)
        finally:
            del self.sequences[start.ticket.id]
            sequence.ended = True  # as the engine does when a reservation is given up
            sequence.on_change()

    def step(self, ends="", **samples):
        for name, sample in samples.items():
            sequence = self.sequences[name]
            if isinstance(sample, Exception):
                sequence.ended, sequence.error = True, sample
            else:
                sequence.samples.append(sample if isinstance(sample, Sample) else Sample(sample))
                sequence.ended = name in ends
            sequence.on_change()


class Worker(OlderWorker):
    def understand(self, start):
        pass

    @serves_running_calls
    async def Feed(self, request, context):
        async def write(message):
            self.messages.append(message)
            await context.write(message)

        self.readers.append(context)
        try:
            await self.feeds.serve(request.id, write)
        finally:
            self.readers.remove(context)


@contextlib.asynccontextmanager
async def serving(worker):
    worker.server = Server(None)
    worker.address = f"127.0.0.1:{worker.server.bind('127.0.0.1', 0)}"
    worker.server.add(SERVICE, worker, accepting=lambda: True)
    await worker.server.start()
    try:
        async with asyncio.timeout(60):
            yield worker
    finally:
        await worker.server.drain(0)


@pytest.fixture
async def worker():
    async with serving(Worker()) as worker:
        yield worker


def gateway():
    return WorkerCalls(Channels(FleetSettings()))


def start_of(name, **fields):
    sampling = wire.sampling_to_proto(Sampling(1000, stop_token_ids=(END,)))
    return DecodeRequest.Start(ticket={"id": name}, sampling=sampling, **fields)


async def running(calls, worker, name, **fields):
    call = calls.decode(worker.address, start_of(name, **fields))
    assert (await call.receive()).HasField("reserved")
    assert (await call.receive()).HasField("running")
    return call


async def test_a_step_is_one_message_for_each_gateway(worker):
    first, second = gateway(), gateway()
    a, b = [await running(first, worker, name) for name in "ab"]
    c = await running(second, worker, "c", generated_tokens=3)
    worker.step(a=10, b=20, c=30)
    assert [await call.next_token() for call in (a, b, c)] == [
        Token(0, 10),
        Token(0, 20),
        Token(3, 30),
    ]
    assert sorted(list(message.tokens) for message in worker.messages) == [[10, 20], [30]]


@pytest.mark.parametrize("kind", [Worker, OlderWorker])
async def test_the_tokens_that_a_step_accepted_come_together_and_are_marked(kind):
    async with serving(kind()) as worker:
        call = await running(gateway(), worker, "a")
        sequence = worker.sequences["a"]
        sequence.samples += [Sample(1), Sample(2, -1.0)]
        sequence.verdicts |= {1: Verdict("any"), 2: Verdict("any", rejected=3)}
        worker.step(a=END, ends="a")
        expected = [Token(0, 1), Token(1, 2, logprob=-1.0, speculated=True), Token(2, END, STOP)]
        assert [await call.next_token() for _ in expected] == expected
        assert len(worker.messages) == (kind is Worker)


@pytest.mark.parametrize("kind", [Worker, OlderWorker])
async def test_logprobs_and_finish_reasons_reach_their_own_choices(kind):
    async with serving(kind()) as worker:
        calls = gateway()
        choices = [await running(calls, worker, name) for name in "abcd"]
        worker.step(
            a=Sample(1, -0.5, ((1, -0.5), (7, -2.0))),
            b=END,
            c=Sample(3, 0.0),
            d=Sample(4, -1.0, ((8, float("-inf")),)),
            ends="bd",
        )
        assert [await call.next_token() for call in choices] == [
            Token(0, 1, 0, -0.5, ((1, -0.5), (7, -2.0))),
            Token(0, END, STOP),
            Token(0, 3, 0, 0.0),
            Token(0, 4, LENGTH, -1.0, ((8, float("-inf")),)),
        ]
        assert len(worker.messages) == (1 if kind is Worker else 0)


async def test_a_choice_that_nobody_reads_holds_up_no_other_and_loses_nothing(worker):
    calls = gateway()
    stalled, quick = [await running(calls, worker, name) for name in "ab"]
    for number in range(300):
        worker.step(a=number + 100, b=number, ends="a" * (number == 299))
        assert await quick.next_token() == Token(number, number)
    await until(lambda: "a" not in worker.sequences)
    turn = asyncio.create_task(asyncio.sleep(0))
    tokens = [await stalled.next_token() for _ in range(200)]
    assert turn.done()
    tokens += [await stalled.next_token() for _ in range(100)]
    assert tokens == [Token(n, n + 100, LENGTH * (n == 299)) for n in range(300)]


async def test_an_error_follows_every_token_before_it_and_ends_no_other_choice(worker):
    calls = gateway()
    failing, other = [await running(calls, worker, name) for name in "ab"]
    for token in range(50):
        worker.step(a=token)
    worker.step(a=Preempted("the KV pool is full"), b=5)
    assert [await failing.next_token() for _ in range(50)] == [Token(n, n) for n in range(50)]
    with pytest.raises(Preempted, match="pool is full") as raised:
        await failing.next_token()
    assert (raised.value.worker, await other.next_token()) == (worker.address, Token(0, 5))


async def test_closing_frees_a_choice_and_the_idle_feed_ends_and_another_begins(worker):
    calls = gateway()
    for token in (1, 2):
        call = await running(calls, worker, "a")
        worker.step(a=token)
        assert await call.next_token() == Token(0, token)
        call.close()
        await until(lambda: not worker.sequences and not worker.readers)


async def test_a_broken_feed_fails_its_choices_alone_and_they_can_come_again(worker):
    calls = gateway()
    choices = [await running(calls, worker, name) for name in "ab"]
    other = await running(gateway(), worker, "c")
    await until(lambda: len(worker.readers) == 2)
    with pytest.raises(Unavailable, match="only once"):
        await worker.feeds.serve(choices[0]._inbox.feed_id, None)
    for call in choices:
        with pytest.raises(Unavailable) as raised:
            await call.next_token()
        assert raised.value.worker == worker.address
    again = await running(calls, worker, "d")
    worker.step(c=3, d=4)
    assert [await call.next_token() for call in (other, again)] == [Token(0, 3), Token(0, 4)]


async def test_a_draining_worker_opens_a_feed_for_a_choice_that_it_had_admitted(worker):
    worker.may_run.clear()
    call = gateway().decode(worker.address, start_of("a"))
    await call.receive()
    drain = asyncio.create_task(worker.server.drain(600))
    await asyncio.sleep(0)
    worker.may_run.set()
    await call.receive()
    worker.step(a=END, ends="a")
    assert await call.next_token() == Token(0, END, STOP)
    await drain


async def test_a_choice_that_a_drain_cuts_off_is_refused_and_not_finished(worker):
    call = await running(gateway(), worker, "a")
    await until(lambda: worker.readers)
    for token in range(500):
        worker.step(a=token)
    drain, tokens = asyncio.create_task(worker.server.drain(0)), []
    with pytest.raises(Refused, match="drained"):
        while True:
            tokens.append(await call.next_token())
    assert tokens == [Token(n, n) for n in range(len(tokens))]
    await drain


async def test_a_number_that_is_in_use_is_refused_and_its_choice_goes_on(worker):
    call = await running(gateway(), worker, "a")
    channels = Channels(FleetSettings())
    request = DecodeRequest(start=start_of("b", feed=call._inbox.wish))
    method = DecodeServiceStub(channels.to(worker.address)).Decode
    twin = StreamCall(worker.address, method, channels, request)
    await twin.receive()
    with pytest.raises(InvalidRequest, match="already has a choice"):
        await twin.receive()
    worker.step(a=1)
    assert await call.next_token() == Token(0, 1)
