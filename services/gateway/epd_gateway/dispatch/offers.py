"""Which `system_fingerprint`s the fleet offers, and which group gets a request."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from epd.errors import Unavailable
from epd.roles import Roles
from epd.status import NotOnOffer
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.members import Member
from epd_gateway.dispatch.roster import Team
from epd_gateway.planning.fingerprint import GatewayParts, shortened, system_fingerprint
from epd_gateway.planning.group import Group

log = logging.getLogger(__name__)


class GroupGone(Unavailable):
    """A request that has no token yet has lost its group, and can be planned for another."""


@dataclass(frozen=True)
class Need:
    """What a request asks of its group."""

    media: bool
    adapter: str = ""  # its name
    pin: str = ""  # a system_fingerprint


@dataclass(frozen=True)
class Offer:
    """A group, as an operator sees it."""

    system_fingerprint: str
    adapter: str | None
    state: str  # "preferred", "standby", or "gone" if it may only be restarting
    takes_media: bool
    workers: list[str]  # ids
    parts: Mapping[str, str]


class Offers:
    def __init__(self, cluster: Cluster, gateway: GatewayParts) -> None:
        self._cluster = cluster
        self._gateway = gateway
        self._last_preferred: dict[str, str] = {}  # by adapter

    def fingerprint(self, group: Group) -> str:
        return system_fingerprint((*self._gateway.now().items(), *group.parts))

    async def group(self, need: Need) -> Group:
        """Waits for workers, unless the request is pinned to a group that is gone for good."""
        try:
            return await self._cluster.wait_for(lambda: self._find(need))
        except Unavailable:
            self._refuse_pin(need)
            raise

    def leave_if_gone(self, need: Need, group: Group) -> None:
        """Raises `GroupGone` if the group lacks a role, and another has them all."""
        others = [(each.language, each.parts) for each in self._groups(need)]
        if others and (group.language, group.parts) not in others:
            raise GroupGone(f"the workers of {self.fingerprint(group)} are gone")

    def describe(self) -> list[Offer]:
        """For the model and then for each adapter, the preferred one first."""
        cluster = self._cluster
        return [offer for name in ("", *cluster.adapters()) for offer in self._offers(name)]

    def unused(self) -> dict[str, str]:
        """By id, why some ready workers get no request that is not pinned."""
        cluster = self._cluster
        ranked = [cluster.roster.teams(name) for name in ("", *cluster.roster.adapters)]
        used = {address for teams in ranked if teams for address in teams[0].addresses}
        idle = [m for m in cluster.members.values() if m.accepting and m.address not in used]
        if not (teams := ranked[0]):
            return dict.fromkeys((member.worker.id for member in idle), cluster.problem() or "")
        return {member.worker.id: self._why_unused(member, teams) for member in idle}

    def _why_unused(self, member: Member, teams: list[Team]) -> str:
        preferred = teams[0].group
        if team := next((team for team in teams if member.address in team.addresses), None):
            reason = f"it stands by, for requests pinned to {self.fingerprint(team.group)}"
            differing = _differing(*(_with_block_size(g) for g in (team.group, preferred)))
        else:
            reason = f"no {_lacking(member)} worker is like it"
            worker, theirs = member.worker, _with_block_size(preferred)
            own = worker.language if member.accepting & Roles.LANGUAGE else worker.vision
            differing = _differing(theirs | shortened(own.fields), theirs)
        if not differing:
            return reason
        return f"{reason}; it differs from the preferred workers in: {', '.join(differing)}"

    def _groups(self, need: Need) -> Iterator[Group]:
        return self._cluster.groups(media=need.media, adapter=need.adapter)

    def _find(self, need: Need) -> Group | None:
        for group in self._groups(need):
            if not need.pin:
                self._note_preferred(need.adapter, self.fingerprint(group))
            if need.pin in ("", self.fingerprint(group)):
                return group
        if need.pin and not self._may_return(need) and self._cluster.has_asked_all:
            self._refuse_pin(need)
        return None

    def _may_return(self, need: Need) -> bool:
        teams = self._cluster.lately.teams(need.adapter)
        return need.pin in (
            self.fingerprint(team.group) for team in teams if team.is_complete or not need.media
        )

    def _refuse_pin(self, need: Need) -> None:
        """With nothing on offer, the fleet is down and the pin may be a good one."""
        offered = list(dict.fromkeys(map(self.fingerprint, self._groups(need))))
        if need.pin and offered and need.pin not in offered:
            raise NotOnOffer.of(offered) from None

    def _note_preferred(self, adapter: str, fingerprint: str) -> None:
        if (last := self._last_preferred.get(adapter, fingerprint)) != fingerprint:
            log.info("Requests that are not pinned now go to %s, and not %s", fingerprint, last)
        self._last_preferred[adapter] = fingerprint

    def _offers(self, adapter: str) -> Iterator[Offer]:
        def offer(team: Team, state: str) -> Offer:
            members = (self._cluster.members.get(address) for address in team.addresses)
            return Offer(
                self.fingerprint(team.group),
                adapter or None,
                state,
                takes_media=team.is_complete and bool(team.group.vision) and state != "gone",
                workers=sorted(member.worker.id for member in members if member),
                parts=dict(sorted([*self._gateway.now().items(), *team.group.parts])),
            )

        teams = self._cluster.roster.teams(adapter)
        for place, team in enumerate(teams):
            yield offer(team, "standby" if place else "preferred")
        alive = {team.group.parts for team in teams}
        for team in self._cluster.lately.teams(adapter):
            if team.group.parts not in alive:
                yield offer(team, "gone")


def _lacking(member: Member) -> str:
    return (Roles.LANGUAGE & ~member.accepting).label


def _with_block_size(group: Group) -> dict[str, str]:
    return dict(group.parts) | {"block_size": str(group.block_size)}


def _differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))
