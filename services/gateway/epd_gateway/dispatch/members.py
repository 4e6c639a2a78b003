"""One worker as the gateway knows it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

from epd import wire
from epd.keys import fingerprint_digest
from epd.roles import Roles
from epd.v1 import worker_pb2

_OWN_LLGUIDANCE = metadata.version("llguidance")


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

    @property
    def llguidance(self) -> str:
        return self.worker.llguidance or _OWN_LLGUIDANCE

    @cached_property
    def roles(self) -> Roles:
        return wire.roles_from_proto(self.worker.roles)

    @cached_property
    def accepting(self) -> Roles:
        if self.worker.state != worker_pb2.WORKER_STATE_READY:
            return Roles.NONE
        return wire.roles_from_proto(self.worker.accepting) or self.roles

    @property
    def abilities(self) -> Hashable:
        """All that says which requests it can serve. Most heartbeats change none of it."""
        worker = self.worker
        adapters = frozenset(worker.adapters.items())
        return worker.id, self.accepting, worker.max_model_len, self.language, self.vision, adapters


def accepting(members: Iterable[Member], roles: Roles) -> list[Member]:
    """Those that accept any of `roles`."""
    return [member for member in members if member.accepting & roles]
