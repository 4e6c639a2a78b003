"""The gateway's view of the workers. Redis and --workers suggest them; an answer admits one."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from epd.errors import InvalidRequest, RequestError, Unavailable
from epd.fleet.channels import Channels, blaming
from epd.fleet.directory import Directory, DirectoryDown
from epd.keys import fingerprint_digest
from epd.models.family import Model
from epd.v1 import worker_pb2, worker_pb2_grpc
from epd.v1.worker_pb2 import ROLE_DECODE, ROLE_ENCODER, ROLE_PREFILL

log = logging.getLogger(__name__)

T = TypeVar("T")

_REFRESH_S = 1.0
_EAGER_REFRESH_S = 0.1
_PROBE_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class Member:
    worker: worker_pb2.Worker
    address: str

    @cached_property
    def language(self) -> bytes:
        return fingerprint_digest(self.worker.language.fields)

    @cached_property
    def vision(self) -> bytes:
        return fingerprint_digest(self.worker.vision.fields)

    def serves(self, role: int) -> bool:
        return role in self.worker.roles and self.worker.state == worker_pb2.WORKER_STATE_READY


@dataclass(frozen=True)
class Group:
    """The fingerprints that a request keeps from its plan to its last token."""

    language: bytes
    vision: bytes  # empty if the request has no media
    block_size: int
    max_model_len: int

    def check_length(self, tokens: int, param: str, qualifier: str = "") -> None:
        if tokens >= self.max_model_len:
            raise InvalidRequest(
                f"the prompt has {qualifier}{tokens} tokens, and the maximum context length is "
                f"{self.max_model_len} tokens with the output (--max-model-len)",
                param,
            )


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
        self._model = model
        self._name = name
        self._fixed = set(fixed)
        self._listed: dict[str, worker_pb2.Worker] = {}
        self._problems: dict[str, str] = {}  # why a suggested address is no member
        self._probes: dict[str, asyncio.Task[worker_pb2.DescribeResponse | None]] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        while True:
            fresh = await self._read_directory()
            for address in self._fixed | self._listed.keys() | self.members.keys():
                member, listed = self.members.get(address), self._listed.get(address)
                if fresh and member and listed and listed.id == member.worker.id:
                    self.members[address] = Member(listed, address)
                else:
                    self._probe(address)
            for address in self._problems.keys() - self._fixed - self._listed.keys():
                del self._problems[address]
            self._changed.set()
            await asyncio.sleep(_EAGER_REFRESH_S if self.problem() else _REFRESH_S)

    async def check(self, address: str) -> worker_pb2.DescribeResponse | None:
        """Ask the worker itself. If it does not answer, it gets no more requests until it does."""
        return await asyncio.shield(self._probe(address))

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
            reason = self.problem() or "no worker has the request's fingerprint any more"
            raise Unavailable(f"{reason}; waited {self.wait_s:g} s (--worker-wait-s)") from None

    def group(self, *, media: bool) -> Group | None:
        """The fingerprints with the most workers, among those that have every role needed."""
        for members in _largest_first(self._speakers(), lambda member: member.language):
            if not _can_generate(members):
                continue
            fields = members[0].worker.language.fields
            encoders = [
                member
                for member in self._serving(ROLE_ENCODER)
                if member.worker.vision.fields["weights"] == fields["weights"]
            ]
            if media and not encoders:
                continue
            vision = _largest_first(encoders, lambda m: m.vision)[0][0].vision if media else b""
            longest = min(self.max_model_len, *(m.worker.max_model_len for m in members))
            return Group(members[0].language, vision, int(fields["block_size"]), longest)
        return None

    def problem(self) -> str | None:
        """Why some request could not be served now, if that is so."""
        media = self._model.vision is not None
        if self.group(media=media):
            return None
        roles = {"prefill": ROLE_PREFILL, "decode": ROLE_DECODE}
        roles |= {"encoder": ROLE_ENCODER} if media else {}
        if missing := [name for name, role in roles.items() if not self._serving(role)]:
            details = [f"{address}: {why}" for address, why in sorted(self._problems.items())[:3]]
            return "; ".join([f"no {' or '.join(missing)} worker is ready", *details])
        if self.group(media=False):
            return "the encoders differ from the other workers in: weights"
        prints = [member.worker.language.fields for member in self._speakers()]
        names = {name for fields in prints for name in fields}
        differing = sorted(n for n in names if len({fields.get(n) for fields in prints}) > 1)
        return f"the prefill and decode workers differ in: {', '.join(differing)}"

    def _serving(self, role: int) -> list[Member]:
        return [member for member in self.members.values() if member.serves(role)]

    def _speakers(self) -> list[Member]:
        return [m for m in self.members.values() if m.serves(ROLE_PREFILL) or m.serves(ROLE_DECODE)]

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

    def _probe(self, address: str) -> asyncio.Task[worker_pb2.DescribeResponse | None]:
        if address not in self._probes:
            self._probes[address] = asyncio.create_task(self._describe(address))
        return self._probes[address]

    async def _describe(self, address: str) -> worker_pb2.DescribeResponse | None:
        try:
            with blaming(address):
                response = await self.stub(address).Describe(
                    worker_pb2.DescribeRequest(),
                    metadata=self.channels.metadata,
                    timeout=_PROBE_TIMEOUT_S,
                )
                self._check_model(response.worker)
        except RequestError as error:
            self._problems[address] = str(error)
            if member := self.members.pop(address, None):
                log.info("Worker %s at %s is gone", member.worker.id, address)
            return None
        finally:
            del self._probes[address]
        self._problems.pop(address, None)
        self.members[address] = Member(response.worker, address)
        self._changed.set()
        return response

    def _check_model(self, worker: worker_pb2.Worker) -> None:
        if worker.model != self._name:
            raise Unavailable(f"it serves {worker.model!r} (--served-model-name)")
        configs = {print_.fields.get("config") for print_ in (worker.language, worker.vision)}
        if configs - {None, self._model.checkpoint.config_digest}:
            raise Unavailable("it differs from the gateway in: config")


def _can_generate(members: Sequence[Member]) -> bool:
    return all(any(m.serves(role) for m in members) for role in (ROLE_PREFILL, ROLE_DECODE))


def _largest_first(members: Iterable[Member], key: Callable[[Member], bytes]) -> list[list[Member]]:
    groups: dict[bytes, list[Member]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return [groups[k] for k in sorted(groups, key=lambda k: (-len(groups[k]), k))]
