"""Decides, before anything is loaded, which workers there are and where each one runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from epd.engine.memory import gibibytes
from epd.errors import StartupError
from epd_cli.settings import ServeSettings, Topology

_FALLBACKS: tuple[Topology, ...] = ("e/p/d", "e/pd", "epd")
_SHORTEST_FALLBACK_LEN = 4096

_SPARE_WEIGHTS = {"p": 1, "d": 3}
"""How spare memory is divided. Decode holds a sequence for far longer than prefill does."""


@dataclass(frozen=True)
class Card:
    """A GPU, or the host."""

    device: str
    total_bytes: int
    usable_bytes: int


@dataclass(frozen=True)
class Footprint:
    vision_bytes: int  # 0 for a model that reads text only
    language_bytes: int
    kv_bytes_per_token: int
    process_bytes: int  # the runtime and a step's activations
    pool_bytes: int | None = None  # if the user fixed it

    def of(self, roles: str, max_len: int) -> int:
        pool = self.pool_bytes or max_len * self.kv_bytes_per_token
        vision = self.vision_bytes if "e" in roles else 0
        language = self.language_bytes + pool if roles != "e" else 0
        return self.process_bytes + vision + language


@dataclass(frozen=True)
class Seat:
    roles: str
    device: str
    memory_share: float


@dataclass(frozen=True)
class Placement:
    seats: list[Seat]
    max_len: int
    note: str | None  # why this is not what the user might expect


def place(
    layout: ServeSettings,
    footprint: Footprint,
    cards: Sequence[Card],
    max_len: int,
    *,
    may_shorten: bool,
) -> Placement:
    topologies = (layout.topology,) if layout.topology else _FALLBACKS

    def arrange(topology: Topology, length: int) -> tuple[list[Seat], bool]:
        workers = _workers(topology, layout, has_vision=footprint.vision_bytes > 0)
        return _seat([(roles, footprint.of(roles, length)) for roles in workers], cards)

    wanted = _workers(topologies[0], layout, has_vision=footprint.vision_bytes > 0)
    shortage = (
        f"{topologies[0]} needs about {gibibytes(sum(footprint.of(r, max_len) for r in wanted))} "
        f"and does not fit in {' + '.join(gibibytes(card.usable_bytes) for card in cards)}"
    )
    for length in _lengths(max_len, may_shorten):
        for topology in topologies:
            seats, fits = arrange(topology, length)
            if fits:
                flags = [f"--topology {topology}"] * (topology != topologies[0])
                flags += [f"--max-model-len {length}"] * (length != max_len)
                note = f"{shortage}: using {' '.join(flags)}" if flags else None
                return Placement(seats, length, note)
    if layout.topology:  # the figures are estimates, and the user has chosen
        return Placement(
            arrange(layout.topology, max_len)[0], max_len, f"{shortage}: trying anyway"
        )
    raise StartupError(
        f"{shortage}, nor does any other topology. Free memory, lower --max-model-len, or name a "
        "--topology to try it anyway"
    )


def _lengths(longest: int, may_shorten: bool) -> Iterator[int]:
    yield longest
    length = 1 << (longest - 1).bit_length() - 1
    while may_shorten and length >= _SHORTEST_FALLBACK_LEN:
        yield length
        length //= 2


def _workers(topology: Topology, layout: ServeSettings, *, has_vision: bool) -> list[str]:
    """Where roles share a process, there are as many as the most numerous role asks for."""
    counts = {"e": layout.encoders, "p": layout.prefills, "d": layout.decodes}
    kinds = (topology if has_vision else topology.replace("e", "")).split("/")
    return [roles for roles in kinds if roles for _ in range(max(counts[role] for role in roles))]


def _seat(needs: list[tuple[str, int]], cards: Sequence[Card]) -> tuple[list[Seat], bool]:
    """The largest worker first, each on the card with the most room. Says whether all fit."""
    room = {card: card.usable_bytes for card in cards}
    seated: list[tuple[str, int, Card]] = []
    for roles, need in sorted(needs, key=lambda worker: -worker[1]):
        card = max(cards, key=room.__getitem__)
        room[card] -= need
        seated.append((roles, need, card))

    def weight(roles: str) -> int:
        return sum(_SPARE_WEIGHTS.get(role, 0) for role in roles)

    seats = []
    for roles, need, card in seated:
        weights = sum(weight(other) for other, _, its_card in seated if its_card is card)
        spare = max(room[card], 0) * weight(roles) / max(weights, 1)
        seats.append(Seat(roles, card.device, min((need + spare) / card.total_bytes, 1.0)))
    return seats, min(room.values()) >= 0
