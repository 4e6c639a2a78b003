"""Says which worker should change its role next. It has no clock, no state and no network.

Every worker asks the same question of what it knows, and acts only if the answer names it. Among
equals the answer goes by id, so that workers whose figures differ a little name the same one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from epd.roles import Roles

BUSY = 0.5
"""From this load on, most of a role's requests find it at work, and it asks for another worker."""

SPARING = 0.9
"""A role gives up a worker only if that leaves its load below this."""

MARGIN = 0.25
"""And this much below the load of the role that asks. A move back takes twice this swing."""

_IDLE_DEMAND = 0.01
"""Added to every role's, so that an idle fleet is divided evenly."""

_PREFERENCE = (Roles.DECODE, Roles.PREFILL, Roles.ENCODER)
"""Decode is the first to get a worker to itself, since whatever shares one pauses its streams."""


@dataclass(frozen=True)
class Peer:
    id: str
    accepting: Roles
    demand: Mapping[Roles, float]
    """In workers' worth. It includes the work that is left of a role that it no longer accepts."""
    switches: bool = True
    resting: bool = False
    """It has lately moved for load, and moves again only to give a role a worker of its own."""


@dataclass(frozen=True)
class Move:
    worker: str
    accepting: Roles
    reason: str
    for_load: bool = False


def next_move(peers: Sequence[Peer], roles: Roles) -> Move | None:
    """For workers that hold `roles`. A move gives up only roles that another peer accepts."""
    fleet = _Fleet(peers, roles)
    return _fill(fleet) or _specialise(fleet) or _balance(fleet)


class _Fleet:
    def __init__(self, peers: Sequence[Peer], roles: Roles) -> None:
        self.roles = [role for role in _PREFERENCE if role in roles]
        self.movable = sorted((p for p in peers if p.switches and p.accepting), key=lambda p: p.id)
        self.accepting = {r: sum(r in p.accepting for p in peers) for r in self.roles}
        self.dedicated = {r: sum(r == p.accepting for p in peers) for r in self.roles}
        self._demand = {r: sum(p.demand.get(r, 0.0) for p in peers) for r in self.roles}

    def load(self, role: Roles, change: int = 0) -> float:
        """Of each of its workers, if it had `change` more of them."""
        return (self._demand[role] + _IDLE_DEMAND) / (self.accepting[role] + change)

    def needed_for(self, peer: Peer) -> Roles:
        """The roles that nobody else accepts."""
        return Roles(sum(role.value for role in peer.accepting if self.accepting[role] == 1))

    def is_spare(self, peer: Peer) -> bool:
        return not self.needed_for(peer) and self.dedicated.get(peer.accepting) != 1

    def cost_of_leaving(self, peer: Peer) -> float:
        """For a spare worker. One that has several roles has yet to choose, and is free."""
        return self.load(peer.accepting, -1) if len(peer.accepting) == 1 else 0.0


def _fill(fleet: _Fleet) -> Move | None:
    """Every role gets a worker of its own, or where there are too few, a share of one."""
    lacking = [role for role in fleet.roles if not fleet.dedicated[role]]
    if not lacking or not fleet.movable:
        return None
    role = min(lacking, key=lambda role: fleet.accepting[role] > 0)
    if spare := [peer for peer in fleet.movable if fleet.is_spare(peer)]:
        peer = min(spare, key=fleet.cost_of_leaving)
        return Move(peer.id, role, f"{role.label} had no worker of its own")
    if fleet.accepting[role]:
        return None
    peer = min(fleet.movable, key=lambda peer: Roles.DECODE in peer.accepting)
    return Move(peer.id, peer.accepting | role, f"{role.label} had no worker")


def _specialise(fleet: _Fleet) -> Move | None:
    """A worker with several roles, as a new one has, keeps only those that depend on it."""
    for peer in fleet.movable:
        if len(peer.accepting) > 1 and (needed := fleet.needed_for(peer)) != peer.accepting:
            if needed:
                return Move(peer.id, needed, f"others accept {(peer.accepting ^ needed).label}")
            role = max(fleet.roles, key=lambda role: fleet.load(role, -(role in peer.accepting)))
            return Move(peer.id, role, f"{role.label} had the most work for each worker")
    return None


def _balance(fleet: _Fleet) -> Move | None:
    """The busiest role takes a worker from the one that misses it least."""
    if not all(fleet.accepting.values()):
        return None
    role = max(fleet.roles, key=fleet.load)
    spare = [p for p in fleet.movable if p.accepting != role and fleet.is_spare(p)]
    peer = min((p for p in spare if not p.resting), key=fleet.cost_of_leaving, default=None)
    load = fleet.load(role)
    if peer is None or load < BUSY or fleet.cost_of_leaving(peer) > min(SPARING, load - MARGIN):
        return None
    left = peer.accepting
    reason = (
        f"{role.label} was at {load:.0%} of its capacity, {left.label} at {fleet.load(left):.0%}"
    )
    return Move(peer.id, role, reason, for_load=True)
