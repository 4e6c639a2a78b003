"""The members, sorted by what they can do. It is made anew only when that changes."""

import bisect
import enum
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from epd.keys import fingerprint_digest
from epd.roles import Roles
from epd_gateway.dispatch.members import Member, accepting
from epd_gateway.dispatch.pool import Pool
from epd_gateway.planning.fingerprint import like_encoders, worker_parts
from epd_gateway.planning.group import Group

Fields = Mapping[str, str]

Pairings = dict[bytes, dict[bytes, Fields]]
"""By language fingerprint, the encoders' that it has served with. The latest comes first."""


class Job(enum.Enum):
    DECODE = enum.auto()
    PREFILL_FOR_OTHERS = enum.auto()
    PREFILL_AND_DECODE = enum.auto()

    def is_done_by(self, member: Member) -> bool:
        """One that decodes prefills only for itself: two full pools could wait for each other."""
        decodes = Roles.DECODE in member.accepting
        if self is Job.DECODE:
            return decodes
        return Roles.PREFILL in member.accepting and decodes == (self is Job.PREFILL_AND_DECODE)


@dataclass(frozen=True)
class Team:
    """The workers that serve one group now."""

    group: Group
    addresses: frozenset[str]
    is_complete: bool  # if not, it lacks encoders and serves only text
    started_ms: int  # of its oldest worker


class _Language:
    """The prefill and decode workers that one request may pass between."""

    def __init__(self, members: Collection[Member]) -> None:
        self._by_job = {job: [m for m in members if job.is_done_by(m)] for job in Job}
        self._lengths = sorted({member.worker.max_model_len for member in members})
        self._pools: dict[tuple[Job, int], Pool] = {}
        most = {
            job: max((member.worker.max_model_len for member in able), default=0)
            for job, able in self._by_job.items()
        }
        apart = min(most[Job.PREFILL_FOR_OTHERS], most[Job.DECODE])
        self.longest = max(most[Job.PREFILL_AND_DECODE], apart)
        """What they can both prefill and decode. 0 if they lack a role."""
        self.used = list(members) if apart else self._by_job[Job.PREFILL_AND_DECODE]

    def pool(self, job: Job, least_len: int) -> Pool:
        key = (job, bisect.bisect_left(self._lengths, least_len))
        if key not in self._pools:
            fitting = (m for m in self._by_job[job] if m.worker.max_model_len >= least_len)
            self._pools[key] = Pool(member.address for member in fitting)
        return self._pools[key]


class Roster:
    """Each answer costs one pass over the members, and none when it is asked for again."""

    def __init__(self, members: Iterable[Member], pairings: Pairings, has_vision: bool) -> None:
        members = list(members)
        self.addresses = {member.worker.id: member.address for member in members}
        self._languages = accepting(members, Roles.LANGUAGE)
        self.adapters = sorted({name for m in self._languages for name in m.worker.adapters})
        self._encoders: dict[bytes, list[Member]] = defaultdict(list)
        for member in accepting(members, Roles.ENCODER):
            self._encoders[member.vision].append(member)
        self._encoder_pools = {
            vision: Pool(member.address for member in encoders)
            for vision, encoders in self._encoders.items()
        }
        self._pairings = pairings
        self._has_vision = has_vision
        self._language = cache(self._find_language)
        self._teams = cache(self._find_teams)

    def encoders(self, group: Group) -> Pool:
        return self._encoder_pools.get(group.vision) or Pool(())

    def pool(self, group: Group, job: Job, least_len: int) -> Pool:
        return self._language(group.language, group.llguidance, group.adapter).pool(job, least_len)

    def longest(self, group: Group) -> int:
        return self._language(group.language, group.llguidance, group.adapter).longest

    def teams(self, adapter: str) -> list[Team]:
        """Those that serve the adapter of this name, or with "" the model. The preferred is first.

        That is the largest complete one, since it has the most capacity, and then the oldest.
        Every gateway ranks them alike.
        """
        return self._teams(adapter) if not adapter or adapter in self.adapters else []

    def _find_language(self, language: bytes, llguidance: str, adapter: str) -> _Language:
        return _Language(
            [
                member
                for member in self._languages
                if member.language == language
                and (member.llguidance == llguidance or Roles.DECODE not in member.accepting)
                and (not adapter or adapter in member.worker.adapters.values())
            ]
        )

    def _find_teams(self, adapter: str) -> list[Team]:
        kinds = {
            (member.language, member.llguidance, member.worker.adapters.get(adapter, "")): member
            for member in accepting(self._languages, Roles.DECODE)
            if not adapter or adapter in member.worker.adapters
        }
        teams = []
        for (language, llguidance, digest), decoder in sorted(kinds.items()):
            if not (workers := self._language(language, llguidance, digest)).longest:
                continue
            fields = decoder.worker.language.fields
            for vision, vision_fields in self._visions(language, fields):
                group = Group(
                    language,
                    vision,
                    int(fields["block_size"]),
                    workers.longest,
                    llguidance=llguidance,
                    adapter=digest,
                    parts=worker_parts(fields, vision_fields, llguidance, digest),
                )
                encoders = self._encoders.get(vision, [])
                everyone = [*workers.used, *encoders]
                addresses = frozenset(member.address for member in everyone)
                started_ms = min(member.worker.started_ms for member in everyone)
                teams.append(Team(group, addresses, bool(encoders or not vision), started_ms))
        return sorted(teams, key=lambda t: (not t.is_complete, -len(t.addresses), t.started_ms))

    def _visions(self, language: bytes, fields: Fields) -> Iterator[tuple[bytes, Fields]]:
        """The encoders' fingerprints that go with a language's, whether or not they are alive.

        So a reply without media has the same `system_fingerprint` while the encoders are down.
        """
        if not self._has_vision:
            yield b"", {}
            return
        like = like_encoders(fields)
        own = fingerprint_digest(like)
        # Encoders with other kernels serve too, unless both sides have their like.
        taken = self._likes - {own} if own in self._encoders else set()
        ranked = sorted(self._encoders.items(), key=lambda e: (-len(e[1]), e[0] != own, e[0]))
        alive = {
            vision: dict(first.worker.vision.fields)
            for vision, (first, *_) in ranked
            if first.worker.vision.fields["weights"] == fields["weights"] and vision not in taken
        }
        known = self._pairings[language] = alive | self._pairings.get(language, {})
        yield from (pair for pair in (known or {own: like}).items() if pair[0] not in taken)

    @cached_property
    def _likes(self) -> set[bytes]:
        kinds = {member.language: member.worker.language.fields for member in self._languages}
        return {fingerprint_digest(like_encoders(fields)) for fields in kinds.values()}
