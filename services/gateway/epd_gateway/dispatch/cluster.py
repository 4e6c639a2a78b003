"""The gateway's view of the workers. Redis and --workers suggest them; an answer admits one."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from epd.errors import RequestError, Unavailable
from epd.fleet.channels import Channels, attributed_to
from epd.fleet.directory import Directory, DirectoryDown
from epd.models.family import Model
from epd.roles import Roles
from epd.single_flight import SingleFlight
from epd.tasks import task_group
from epd.v1 import worker_pb2, worker_pb2_grpc
from epd_gateway.dispatch.members import Member, accepting
from epd_gateway.dispatch.roster import Pairings, Roster
from epd_gateway.planning.group import Group

log = logging.getLogger(__name__)

T = TypeVar("T")

_REFRESH_S = 1.0
_EAGER_REFRESH_S = 0.1
_PROBE_TIMEOUT_S = 3.0
_NO_FIT = "no worker has the request's fingerprint and a long enough --max-model-len any more"
_OWN_GATEWAY = ", and needs a gateway of its own"


class Cluster:
    def __init__(
        self,
        model: Model,
        name: str,
        max_model_len: int,
        fixed: Sequence[str],
        directory: Directory | None,
        channels: Channels,
        wait_s: float,
    ) -> None:
        self.directory = directory
        self.channels = channels
        self.wait_s = wait_s
        self.members: dict[str, Member] = {}  # by address
        self.max_model_len = max_model_len
        self.problems: dict[str, str] = {}  # why a suggested address is no member
        self._model = model
        self._name = name
        self._fixed = set(fixed)
        self._listed: dict[str, worker_pb2.Worker] = {}
        self._has_listed = False
        self._probes = SingleFlight[str, worker_pb2.DescribeResponse | None]()
        # Workers that served until a moment ago may be restarting, and are worth waiting for.
        self._left: dict[str, tuple[Member, float]] = {}  # with the time until which, soonest first
        self._pairings: Pairings = {}
        self._roster: Roster | None = None
        self._lately: Roster | None = None
        self._changed = asyncio.Event()

    @property
    def roster(self) -> Roster:
        if self._roster is None:
            has_vision = self._model.vision is not None
            self._roster = Roster(self.members.values(), self._pairings, has_vision)
        return self._roster

    @property
    def lately(self) -> Roster:
        """With the workers that have just left."""
        while self._left and next(iter(self._left.values()))[1] <= time.monotonic():
            del self._left[next(iter(self._left))]
            self._lately = None
        if not self._left:
            return self.roster
        if self._lately is None:
            everyone = [*self.members.values(), *(member for member, _ in self._left.values())]
            self._lately = Roster(everyone, dict(self._pairings), self._model.vision is not None)
        return self._lately

    @property
    def has_asked_all(self) -> bool:
        """Whether every suggested worker has answered or failed to."""
        asked = self.members.keys() | self.problems.keys()
        return self._has_listed and self._fixed | self._listed.keys() <= asked

    async def run(self) -> None:
        async with task_group() as probes:
            while True:
                for address in await self._refresh():
                    probes.create_task(self.check(address))
                self._changed.set()
                await asyncio.sleep(_EAGER_REFRESH_S if self.problem() else _REFRESH_S)

    async def check(self, address: str) -> worker_pb2.DescribeResponse | None:
        """Ask the worker itself. If it does not answer, it gets no more requests until it does."""
        return await asyncio.shield(self._probes.run(address, partial(self._describe, address)))

    def stub(self, address: str) -> "worker_pb2_grpc.WorkerServiceAsyncStub":
        return worker_pb2_grpc.WorkerServiceStub(self.channels.to(address))

    async def wait_for(self, find: Callable[[], T | None]) -> T:
        """The first truthy result of `find`, which is tried whenever the members change."""
        try:
            async with asyncio.timeout(self.wait_s):
                while not (found := find()):
                    self._changed.clear()
                    await self._changed.wait()
                return found
        except TimeoutError:
            reason = self.problem() or _NO_FIT
            raise Unavailable(f"{reason}; waited {self.wait_s:g} s (--worker-wait-s)") from None

    async def will_hold(self, group: Group, length: int) -> bool:
        """Whether the group has workers for this length, once any that just left are back."""

        def holds() -> bool:
            return self.roster.longest(group) >= length

        with contextlib.suppress(Unavailable):
            await self.wait_for(lambda: holds() or self.longest_lately(group) < length)
        return holds()

    def longest_lately(self, group: Group) -> int:
        """The longest sequence that is served, counting workers that have just left."""
        return self.lately.longest(group)

    def adapters(self) -> list[str]:
        """The names that members hold, or did a moment ago."""
        return self.lately.adapters

    def groups(self, *, media: bool, adapter: str = "") -> Iterator[Group]:
        """Those that have every role needed, the preferred one first. `adapter` is a name."""
        for team in self.roster.teams(adapter):
            if team.is_complete or not media:
                limit = min(self.longest_lately(team.group), self.max_model_len)
                is_limited = limit < self.max_model_len
                yield replace(team.group, max_model_len=limit, is_limited_by_workers=is_limited)

    def group(self, *, media: bool, adapter: str = "") -> Group | None:
        return next(self.groups(media=media, adapter=adapter), None)

    def problem(self) -> str | None:
        """Why some request could not be served now, if that is so."""
        media = self._model.vision is not None
        if self.group(media=media):
            return None
        needed = (*Roles.LANGUAGE, *([Roles.ENCODER] if media else []))
        if missing := [role.label for role in needed if not self._accepting(role)]:
            details = [f"{address}: {why}" for address, why in sorted(self.problems.items())[:3]]
            if self.directory and self.directory.problem:
                details.append(self.directory.problem)
            return "; ".join([f"no {' or '.join(missing)} worker is ready", *details])
        if self.group(media=False):
            return "the encoders differ from the other workers in: weights"
        prints = [member.worker.language.fields for member in self._accepting(Roles.LANGUAGE)]
        names = {name for fields in prints for name in fields}
        differing = sorted(n for n in names if len({fields.get(n) for fields in prints}) > 1)
        return f"the prefill and decode workers differ in: {', '.join(differing)}"

    def _accepting(self, roles: Roles) -> list[Member]:
        return accepting(self.members.values(), roles)

    def _update(self, member: Member) -> None:
        before = self.members.get(member.address)
        self.members[member.address] = member
        if before is None or before.abilities != member.abilities:
            self._note_change(before, member)

    def _note_change(self, before: Member | None, now: Member | None) -> None:
        self._roster = self._lately = None
        if now and now.accepting:
            self._left.pop(now.address, None)
        elif before and before.accepting:
            self._left[before.address] = (before, time.monotonic() + self.wait_s)

    async def _refresh(self) -> list[str]:
        """Take what Redis says of the members. Returns the addresses that have to be asked."""
        fresh, unsure = await self._read_directory(), []
        self._has_listed = True
        for address in self._fixed | self._listed.keys() | self.members.keys():
            member, listed = self.members.get(address), self._listed.get(address)
            # One that drains is asked, since its listing may be from before the drain.
            if fresh and member and member.accepting and listed and listed.id == member.worker.id:
                self._update(Member(listed, address))
            elif address not in self._probes:
                unsure.append(address)
        for address in self.problems.keys() - self._fixed - self._listed.keys():
            del self.problems[address]
        return unsure

    async def _read_directory(self) -> bool:
        """False if the listing is an old one."""
        if self.directory:
            with contextlib.suppress(DirectoryDown):
                workers = await self.directory.members()
                # A restarted worker's old entry stays at its address for a few seconds.
                known = {member.worker.id for member in self.members.values()}
                workers.sort(key=lambda worker: worker.id in known)
                self._listed = {worker.address: worker for worker in workers}
                return True
        return False

    async def _describe(self, address: str) -> worker_pb2.DescribeResponse | None:
        try:
            with attributed_to(address):
                response = await self.stub(address).Describe(
                    worker_pb2.DescribeRequest(),
                    metadata=self.channels.metadata,
                    timeout=_PROBE_TIMEOUT_S,
                )
                self._check_model(response.worker)
        except RequestError as error:
            self.problems[address] = str(error)
            if member := self.members.pop(address, None):
                log.info("Worker %s at %s is gone", member.worker.id, address)
                self._note_change(member, None)
            return None
        self.problems.pop(address, None)
        self._update(Member(response.worker, address))
        self._changed.set()
        return response

    def _check_model(self, worker: worker_pb2.Worker) -> None:
        if worker.model != self._name:
            raise Unavailable(f"it serves {worker.model!r} (--served-model-name)")
        configs = {print_.fields.get("config") for print_ in (worker.language, worker.vision)}
        if configs - {None, self._model.checkpoint.config_digest}:
            raise Unavailable(f"it differs from the gateway in: config{_OWN_GATEWAY}")
        if worker.tokenizer and worker.tokenizer != self._model.checkpoint.tokenizer_digest:
            raise Unavailable(f"it differs from the gateway in: tokenizer{_OWN_GATEWAY}")
