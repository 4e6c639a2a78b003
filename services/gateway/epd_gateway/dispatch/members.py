"""One worker as the gateway knows it, and what a set of them can serve together."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from epd import wire
from epd.keys import fingerprint_digest
from epd.roles import Roles
from epd.v1 import worker_pb2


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

    @cached_property
    def roles(self) -> Roles:
        return wire.roles_from_proto(self.worker.roles)

    @cached_property
    def accepting(self) -> Roles:
        if self.worker.state != worker_pb2.WORKER_STATE_READY:
            return Roles.NONE
        return wire.roles_from_proto(self.worker.accepting) or self.roles


def accepting(members: Iterable[Member], roles: Roles) -> list[Member]:
    """Those that accept any of `roles`."""
    return [member for member in members if member.accepting & roles]


def prefill_for_others(members: Iterable[Member]) -> list[Member]:
    """One that decodes prefills only for itself: two full pools could wait for each other."""
    return [m for m in members if m.accepting & Roles.LANGUAGE == Roles.PREFILL]


def longest_sequence(members: Collection[Member]) -> int:
    """What these workers of one fingerprint can both prefill and decode. 0 if they lack a role."""

    def longest(workers: Iterable[Member]) -> int:
        return max((member.worker.max_model_len for member in workers), default=0)

    decoders = accepting(members, Roles.DECODE)
    in_one_worker = longest(accepting(decoders, Roles.PREFILL))
    return max(in_one_worker, min(longest(prefill_for_others(members)), longest(decoders)))


def largest_first(members: Iterable[Member], key: Callable[[Member], bytes]) -> list[list[Member]]:
    groups: dict[bytes, list[Member]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return [groups[k] for k in sorted(groups, key=lambda k: (-len(groups[k]), k))]
