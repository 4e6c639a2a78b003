"""Chooses a request's workers by what they hold, how busy they are and how slow.

A choice looks at the holders of the request's keys and at a few more, so its cost does not grow
with the fleet.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from weakref import WeakKeyDictionary

from epd import keys
from epd.plan import Plan
from epd.roles import Roles
from epd.v1 import plan_pb2
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.members import Member
from epd_gateway.dispatch.pool import Pool
from epd_gateway.dispatch.roster import Job
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.dispatch.slowness import slowness
from epd_gateway.planning.group import Group

PREFIX_WORTH_SEQUENCES = 4
"""A decode worker that holds the whole prompt is chosen until it has this many sequences more
than another. That one then pulls the prefix, which is how a popular one spreads."""

_PULL_COST = 0.1
"""Of pulling a token's KV, where computing it costs 1."""

_INLINE_TOKENS = 2048
_HOLDERS = 8
"""Of the workers that hold a prefix, this many with the longest are looked at."""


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
        on_missing: Callable[[], None] = lambda: None,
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
        tokens = len(plan.tokens) - 1
        return Route(self, group, tokens, least_len, held, holders, first_key, avoid, on_missing)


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
    on_missing: Callable[[], None]  # is called while a role has no worker, and may end the wait

    async def decode(self) -> Member:
        def cost(member: Member, slow: float) -> float:
            load = member.worker.load
            sequences = max(load.running + load.waiting, self.router.sequences[member.worker.id])
            saved = PREFIX_WORTH_SEQUENCES * self._held(member) / max(self.tokens, 1)
            return (sequences + 1) * slow - saved

        def decoders() -> Pool:
            alone = not self._pool(Job.PREFILL_FOR_OTHERS) and self._pool(Job.PREFILL_AND_DECODE)
            return alone or self._pool(Job.DECODE)

        return self._cheapest(await self._staffed(decoders), cost)

    async def prefill(self, decode: Member, decode_holds: int) -> Member:
        if Roles.PREFILL in decode.accepting:
            return decode
        pool = await self._staffed(lambda: self._pool(Job.PREFILL_FOR_OTHERS))
        return self._cheapest(pool, partial(self._prefill_cost, decode_holds))

    async def scorer(self) -> Member:
        """For a prompt that is only prefilled."""
        pool = await self._staffed(
            lambda: self._pool(Job.PREFILL_FOR_OTHERS) or self._pool(Job.PREFILL_AND_DECODE)
        )
        return self._cheapest(pool, partial(self._prefill_cost, 0))

    async def encoder(self, key: bytes) -> Member:
        pool = await self._staffed(lambda: self.router.cluster.roster.encoders(self.group))
        holders = self.holders.get(key, ())
        members = self._members([*pool.near(key), *self._among(pool, holders)])
        slow = slowness(members, "vision")
        return min(
            members,
            key=lambda m: (m.worker.id not in holders, rendezvous(key, m) * slow[m.address]),
        )

    def source_for(self, decode: Member) -> plan_pb2.PrefixSource | None:
        """The worker that holds the longest prefix, if that is longer than `decode`'s."""
        addresses = self.router.cluster.roster.addresses
        for worker in self._longest_first():
            if self.held[worker] <= self._held(decode):
                break
            if (address := addresses.get(worker)) and address not in self.avoid:
                return plan_pb2.PrefixSource(address=address, tokens=self.held[worker])
        return None

    def decoding(self, member: Member) -> contextlib.AbstractContextManager[None]:
        """Counts the request in that worker's load meanwhile."""
        return self.router.sequences.counting(member.worker.id)

    def prefilling(self, member: Member, held: int) -> contextlib.AbstractContextManager[None]:
        return self.router.prefill_tokens.counting(member.worker.id, self.tokens - held)

    def _held(self, member: Member) -> int:
        return self.held.get(member.worker.id, 0)

    def _longest_first(self) -> list[str]:
        return sorted(self.held, key=self.held.__getitem__, reverse=True)

    def _prefill_cost(self, decode_holds: int, member: Member, slow: float) -> float:
        sent = self.router.prefill_tokens[member.worker.id]
        pulled = max(decode_holds - self._held(member), 0)
        computed = self.tokens - self._held(member) - pulled
        queued = max(member.worker.load.queued_tokens, sent)
        return (queued + computed) * slow + _PULL_COST * pulled

    def _pool(self, job: Job) -> Pool:
        return self.router.cluster.roster.pool(self.group, job, self.least_len)

    async def _staffed(self, find: Callable[[], Pool]) -> Pool:
        def staffed() -> Pool:
            if not (pool := find()):
                self.on_missing()
            return pool

        return await self.router.cluster.wait_for(staffed)

    def _among(self, pool: Pool, workers: Iterable[str]) -> list[str]:
        """The addresses of the first few of these ids that are in the pool."""
        addresses = self.router.cluster.roster.addresses
        found = (addresses[worker] for worker in workers if addresses.get(worker) in pool)
        return list(islice(found, _HOLDERS))

    def _members(self, addresses: Sequence[str]) -> list[Member]:
        wanted = [address for address in addresses if address not in self.avoid] or addresses
        return [self.router.cluster.members[address] for address in dict.fromkeys(wanted)]

    def _cheapest(self, pool: Pool, cost: Callable[[Member, float], float]) -> Member:
        """Equal costs go to one worker for each prefix, which keeps it cached without the index."""
        near, others = pool.sample(self.tie_key)
        members = self._members([*near, *others, *self._among(pool, self._longest_first())])
        slow = slowness(members, "language")
        costs = [cost(member, slow[member.address]) for member in members]
        least = min(costs)
        cheapest = (member for member, each in zip(members, costs, strict=True) if each == least)
        return min(cheapest, key=lambda m: (m.address not in near, rendezvous(self.tie_key, m)))
