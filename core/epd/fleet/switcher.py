"""Changes the roles that a worker accepts, when the policy names it. No worker is in charge.

Before a worker moves, it says that it is `deciding`, and then asks every peer. It moves only if
none is deciding too, and the policy still names it. Of two that would each leave a role to the
other, the later to ask therefore sees that the earlier is deciding, or has left. That takes no
Redis and no clock, and a peer that does not answer is not relied on.
"""

import asyncio
import logging
import random
import time
from collections.abc import Iterable

from epd import wire
from epd.fleet.peers import Peers
from epd.fleet.worker import Worker
from epd.role_policy import Move, Peer, next_move
from epd.roles import Roles
from epd.v1 import worker_pb2

log = logging.getLogger(__name__)

_LOOK_S = 0.75
_RECENT_MOVES = 4

REST_WINDOWS = 4
"""After a move for load a worker rests until the means have forgotten the time before it."""


class Switcher:
    def __init__(self, worker: Worker, peers: Peers, drain_timeout_s: float) -> None:
        self._worker = worker
        self._peers = peers
        self._drain_timeout_s = drain_timeout_s
        self._state = worker.switching = worker_pb2.Switching()

    async def run(self) -> None:
        while True:
            await self.look()
            # Two that have given way to each other do not meet again.
            await asyncio.sleep(_LOOK_S * random.uniform(0.5, 1.5))

    async def look(self) -> None:
        if not self._own_move(await self._others()):
            return
        self._state.deciding = True
        try:
            others = self._group(await self._peers.ask())
            if (move := self._own_move(others)) and not any(o.switching.deciding for o in others):
                self._make(move)
        finally:
            self._state.deciding = False

    async def _others(self) -> list[worker_pb2.Worker]:
        """Redis lists the dead for seconds, so one worker of each other role must answer too."""
        if (listed := await self._peers.listed()) is not None:
            others = self._group(listed)
            elsewhere = wire.roles_to_proto(self._worker.roles & ~self._worker.accepting)
            holders = [[other for other in others if role in other.accepting] for role in elsewhere]
            if all(holders) and await self._peers.are_alive(each[0] for each in holders):
                return others
        return self._group(await self._peers.ask())

    def _group(self, workers: Iterable[worker_pb2.Worker]) -> list[worker_pb2.Worker]:
        return [each for each in workers if _stands_in_for(each, self._worker.identity)]

    def _own_move(self, others: list[worker_pb2.Worker]) -> Move | None:
        own, roles = self._worker.describe(), self._worker.roles
        move = next_move([_peer(each) for each in (own, *others)], roles)
        return move if move and move.worker == own.id else None

    def _make(self, move: Move) -> None:
        worker, state = self._worker, self._state
        log.info("From %s to %s: %s", worker.accepting.label, move.accepting.label, move.reason)
        state.recent.add(
            before=wire.roles_to_proto(worker.accepting),
            after=wire.roles_to_proto(move.accepting),
            reason=move.reason,
            unix_s=time.time(),
        )
        del state.recent[:-_RECENT_MOVES]
        state.moves_to[move.accepting.label] += 1
        worker.accept(move.accepting, self._drain_timeout_s)
        if move.for_load:
            state.resting = True
            rest_s = REST_WINDOWS * worker.demand.window_s
            asyncio.get_running_loop().call_later(rest_s, state.ClearField, "resting")


def _stands_in_for(other: worker_pb2.Worker, own: worker_pb2.Worker) -> bool:
    """Whether `other` can serve, in the roles that it holds, every request that `own` can."""
    roles = wire.roles_from_proto(other.roles)
    # Those that switch must all count each other, or one would wait for another's move forever.
    spare_len = other.max_model_len - own.max_model_len
    return (
        other.id != own.id
        and other.model == own.model
        and other.tokenizer == own.tokenizer
        and bool(other.demand)  # which an older release does not report
        and (spare_len == 0 if other.HasField("switching") else spare_len >= 0)
        and (Roles.ENCODER not in roles or other.vision == own.vision)
        and (not roles & Roles.LANGUAGE or other.language == own.language)
        and (not roles & Roles.LANGUAGE or dict(other.adapters) == dict(own.adapters))
        and (Roles.DECODE not in roles or other.llguidance == own.llguidance)
    )


def _peer(worker: worker_pb2.Worker) -> Peer:
    return Peer(
        worker.id,
        wire.roles_from_proto(worker.accepting),
        {role: worker.demand.get(role.label, 0.0) for role in Roles},
        worker.HasField("switching"),
        worker.switching.resting,
    )
