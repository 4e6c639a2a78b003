"""A fleet that exists only in a test: the test answers each call that the gateway makes."""

import asyncio
import contextlib
import itertools
from types import SimpleNamespace

import numpy as np

from epd import wire
from epd.errors import Unavailable
from epd.plan import Plan, Sampling, Span, Ticket, Unit, text_positions
from epd.roles import Roles
from epd.v1 import worker_pb2
from epd.v1.decode_pb2 import DecodeResponse
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.recovery import Choice, Dispatcher
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.output import Token
from epd_gateway.planning.media import UnitSource
from epd_gateway.planning.planner import Planned

CONTEXT = 1000
PROMPT_LEN = 40


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


class Call:
    def __init__(self, role, address, start):
        self.role, self.address, self.start = role, address, start
        self.sent, self.closed = [], False
        self._inbox = asyncio.Queue()

    def send(self, request):
        self.sent.append(request)

    async def receive(self):
        if isinstance(response := await self._inbox.get(), Exception):
            response.worker = self.address
            raise response
        return response

    async def next_token(self):
        token = (await self.receive()).token
        return Token(token.index, token.token, token.finish_reason)

    def close(self):
        self.closed = True

    async def answer(self, *responses):
        for response in responses:
            self._inbox.put_nowait(response)
        await settle()

    async def run(self, *tokens, finish_reason=None):
        """Be a decode worker that holds the prompt, and give these tokens."""
        await self.answer(DecodeResponse(reserved={}), DecodeResponse(running={}))
        for number, token in enumerate(tokens, start=1):
            fields = {"index": self.start.generated_tokens + number - 1, "token": token}
            reason = finish_reason if number == len(tokens) else None
            await self.answer(DecodeResponse(token={**fields, "finish_reason": reason}))


class FakeFleet:
    """Stands in for the workers, for Redis's index and for `WorkerCalls`."""

    def __init__(self, wait_s=30, siblings=None):
        model = SimpleNamespace(vision=object(), checkpoint=SimpleNamespace(config_digest=None))
        self.cluster = Cluster(model, "", CONTEXT, (), self, SimpleNamespace(metadata=()), wait_s)
        self.cluster.stub = self._stub
        self.dispatcher = Dispatcher(self.cluster, self, siblings or Siblings())
        self.index, self.events, self.pixel_holders = {}, [], 0
        self.problem = None  # of Redis
        self.tracks = {}  # calls, by address and ticket id
        self._workers, self._opened = {}, asyncio.Queue()
        self._starts = itertools.count(1)
        self._ids = map(str, itertools.count())

    async def join(self, address, roles=None, max_len=CONTEXT, weights="w", accepting="", **load):
        """By default the address says the roles, as "pd1" does."""
        fields = {"fields": {"weights": weights, "block_size": "16"}}
        self._workers[address] = worker_pb2.Worker(
            id=address,
            address=address,
            roles=wire.roles_to_proto(Roles.from_initials(roles or address)),
            accepting=wire.roles_to_proto(Roles.from_initials(accepting)),
            state=worker_pb2.WORKER_STATE_READY,
            language=fields,
            vision={"fields": {"weights": weights}},
            started_ms=next(self._starts),
            max_model_len=max_len,
            load=load,
            tracks=True,
        )
        await self.cluster.check(address)

    async def report(self, address, **fields):
        """The worker describes itself otherwise from now on."""
        for name in fields:
            self._workers[address].ClearField(name)
        self._workers[address].MergeFrom(worker_pb2.Worker(**fields))
        await self.cluster.check(address)

    async def compute(self, call, at_work=True):
        """A step with that call's request begins, or ends."""
        if track := self.tracks.get((call.address, call.start.ticket.id)):
            await track.answer(worker_pb2.TrackResponse(at_work=at_work))

    async def kill(self, address, call=None):
        del self._workers[address]
        await (call.answer(Unavailable("gone")) if call else self.cluster.check(address))

    async def next_call(self):
        async with asyncio.timeout(10):
            return await self._opened.get()

    def has_new_call(self):
        return not self._opened.empty()

    def planned(self, units=0):
        keys = [b"unit%d" % number for number in range(units)]
        spans = tuple(Span(2 * n, 2, (Unit(key, 2),)) for n, key in enumerate(keys))
        group = self.cluster.group(media=bool(units))
        plan = Plan(group.language, "", (7,) * PROMPT_LEN, text_positions(PROMPT_LEN), spans)
        source = UnitSource((1, 1, 2, 3), self._pixels, self._keep_pixels)
        return Planned(plan, group, dict.fromkeys(keys, source), ())

    def ask(self, max_tokens=100, least_len=0, units=0):
        """Returns a task whose result is each token with its finish reason."""
        sampling, tokens = Sampling(max_tokens), []
        choice = Choice(self.planned(units), Ticket(next(self._ids)), sampling, least_len, {})

        async def on_token(token, member):
            tokens.append((token.token, token.finish_reason))
            return bool(token.finish_reason)

        async def run():
            await self.dispatcher.run(choice, on_token, self.events.append)
            return tokens

        return asyncio.create_task(run())

    async def holders(self, keys):
        return {key: self.index[key] for key in keys if key in self.index}

    def is_connected(self, address):
        return address in self._workers

    def decode(self, address, start):
        return self._open("decode", address, start)

    def prefill(self, address, start):
        return self._open("prefill", address, start)

    def encode(self, address, start):
        return self._open("encode", address, start)

    def track(self, address, ticket_id):
        call = self.tracks[address, ticket_id] = Call("track", address, None)
        alive = address in self._workers
        call._inbox.put_nowait(worker_pb2.TrackResponse() if alive else Unavailable("gone"))
        return call

    def _open(self, *arguments):
        self._opened.put_nowait(call := Call(*arguments))
        return call

    def _stub(self, address):
        async def describe(request, **options):
            if address not in self._workers:
                raise Unavailable("no answer")
            return worker_pb2.DescribeResponse(worker=self._workers[address])

        return SimpleNamespace(Describe=describe)

    async def _pixels(self):
        assert self.pixel_holders
        return np.arange(6, dtype=np.uint8)

    @contextlib.contextmanager
    def _keep_pixels(self):
        self.pixel_holders += 1
        try:
            yield
        finally:
            self.pixel_holders -= 1


async def fleet_of(*addresses, **options):
    fleet = FakeFleet(**options)
    for address in addresses:
        await fleet.join(address)
    return fleet
