"""Chooses a request's workers by what they hold, how busy they are and how slow."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from epd import keys
from epd.plan import Plan
from epd.roles import Roles
from epd.v1 import plan_pb2
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.members import Member, accepting, prefill_for_others
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.dispatch.slowness import slowness
from epd_gateway.planning.group import Group

PREFIX_WORTH_SEQUENCES = 4
"""A decode worker that holds the whole prompt is chosen until it has this many sequences more
than another. That one then pulls the prefix, which is how a popular one spreads."""

_PULL_COST = 0.1
"""Of pulling a token's KV, where computing it costs 1."""

_INLINE_TOKENS = 2048


class Router:
    def __init__(self, cluster: Cluster, siblings: Siblings) -> None:
        self.cluster = cluster
        # What this gateway has sent since is not in a worker's last heartbeat yet.
        self.sequences = siblings.sequences
        self.prefill_tokens = siblings.prefill_tokens
        self._prefix_keys = WeakKeyDictionary[Plan, dict[int, bytes]]()  # for a plan's next choice

    async def route(
        self,
        plan: Plan,
        group: Group,
        least_len: int,
        avoid: Collection[str],
        known: Mapping[str, int],
    ) -> "Route":
        """Costs one round trip to Redis. `known` adds prefix lengths by worker id."""

        def prefix_keys() -> dict[int, bytes]:
            prefixes = keys.PrefixKeys(plan, plan.tokens, group.block_size)
            return {n: prefixes.at(n) for n in keys.lookup_lengths(plan, group.block_size)}

        if (by_length := self._prefix_keys.get(plan)) is None:
            small = len(plan.tokens) <= _INLINE_TOKENS
            by_length = prefix_keys() if small else await asyncio.to_thread(prefix_keys)
            self._prefix_keys[plan] = by_length
        wanted = [*by_length.values(), *(unit.key for unit in plan.units_from(0))]
        directory = self.cluster.directory
        holders = await directory.holders(wanted) if directory else {}
        held = {worker: n for n, key in by_length.items() for worker in holders.get(key, ())}
        for worker, length in known.items():
            held[worker] = max(held.get(worker, 0), length)
        first_key = next(iter(by_length.values()), b"")
        least_len = max(least_len, len(plan.tokens) + 1)
        return Route(self, group, len(plan.tokens) - 1, least_len, held, holders, first_key, avoid)


def rendezvous(key: bytes, member: Member) -> float:
    """Every gateway ranks the workers for a key alike, and a restart changes nothing.

    The scores are exponential: one that is multiplied by n is the lowest an nth as often as each
    of the others, and no key moves between those.
    """
    digest = keys.digest("rendezvous", key, member.worker.address)
    return -math.log1p(-int.from_bytes(digest[:6]) / 2**48)


@dataclass(frozen=True)
class Route:
    """Each role is chosen when it is needed, and waited for if it has no worker."""

    router: Router
    group: Group
    tokens: int  # that need KV before decode can start
    least_len: int  # the --max-model-len that prefill and decode must have
    held: Mapping[str, int]  # prefix length by worker id
    holders: Mapping[bytes, Sequence[str]]
    tie_key: bytes
    avoid: Collection[str]  # addresses that failed this request, used only for lack of others

    async def decode(self) -> Member:
        def cost(member: Member, slow: float) -> float:
            load = member.worker.load
            sequences = max(load.running + load.waiting, self.router.sequences[member.worker.id])
            saved = PREFIX_WORTH_SEQUENCES * self._held(member) / max(self.tokens, 1)
            return (sequences + 1) * slow - saved

        def candidates() -> list[Member]:
            members = accepting(self._fitting(), Roles.DECODE)
            return members if self._prefills() else accepting(members, Roles.PREFILL) or members

        return self._cheapest(await self._available(candidates), cost)

    async def prefill(self, decode: Member, decode_holds: int) -> Member:
        def cost(member: Member, slow: float) -> float:
            sent = self.router.prefill_tokens[member.worker.id]
            pulled = max(decode_holds - self._held(member), 0)
            computed = self.tokens - self._held(member) - pulled
            queued = max(member.worker.load.queued_tokens, sent)
            return (queued + computed) * slow + _PULL_COST * pulled

        if Roles.PREFILL in decode.accepting:
            return decode
        return self._cheapest(await self._available(self._prefills), cost)

    async def encoder(self, key: bytes) -> Member:
        def candidates() -> list[Member]:
            members = accepting(self.router.cluster.members.values(), Roles.ENCODER)
            return [member for member in members if member.vision == self.group.vision]

        holders = self.holders.get(key, ())
        members = await self._available(candidates)
        slow = slowness(members, "vision")
        return min(
            members,
            key=lambda m: (m.worker.id not in holders, rendezvous(key, m) * slow[m.address]),
        )

    def source_for(self, decode: Member) -> plan_pb2.PrefixSource | None:
        """The worker that holds the longest prefix, if that is longer than `decode`'s."""
        members = self.router.cluster.members.values()
        best = max(
            (m for m in members if m.address not in self.avoid), key=self._held, default=None
        )
        if best is None or self._held(best) <= self._held(decode):
            return None
        return plan_pb2.PrefixSource(address=best.address, tokens=self._held(best))

    def decoding(self, member: Member) -> contextlib.AbstractContextManager[None]:
        """Counts the request in that worker's load meanwhile."""
        return self.router.sequences.counting(member.worker.id)

    def prefilling(self, member: Member, held: int) -> contextlib.AbstractContextManager[None]:
        return self.router.prefill_tokens.counting(member.worker.id, self.tokens - held)

    def _held(self, member: Member) -> int:
        return self.held.get(member.worker.id, 0)

    def _fitting(self) -> list[Member]:
        return [
            member
            for member in self.router.cluster.members.values()
            if member.language == self.group.language
            and member.worker.max_model_len >= self.least_len
        ]

    def _prefills(self) -> list[Member]:
        return prefill_for_others(self._fitting())

    async def _available(self, candidates: Callable[[], list[Member]]) -> list[Member]:
        members = await self.router.cluster.wait_for(candidates)
        return [member for member in members if member.address not in self.avoid] or members

    def _cheapest(self, members: list[Member], cost: Callable[[Member, float], float]) -> Member:
        slow = slowness(members, "language")
        costs = [cost(member, slow[member.address]) for member in members]
        least = min(costs)
        cheapest = (member for member, each in zip(members, costs, strict=True) if each == least)
        return min(cheapest, key=lambda member: rendezvous(self.tie_key, member))
