"""Decides, before anything is loaded, which workers there are and where each one runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from epd.errors import StartupError
from epd.memory import Footprint, gibibytes
from epd.models.shards import Shard
from epd.roles import Roles
from epd_cli.settings import ServeSettings, Topology

_FALLBACKS: tuple[Topology, ...] = ("e/p/d", "e/pd", "epd")
_SHORTEST_FALLBACK_LEN = 4096

_ONE_CARD = (
    "One GPU: using --topology epd, in which all roles share a process and run side by side. "
    "Separate processes would take turns on the card, and hold the language model twice"
)

_SHARED_CARDS = (
    "{cards} GPUs and --tensor-parallel-size {ranks}: using --topology {topology}. Separate "
    "prefill and decode workers would take turns on a card, and hold the language model twice"
)

_SPARE_WEIGHTS = {Roles.PREFILL: 1, Roles.DECODE: 3}
"""How spare memory is divided. Decode holds a sequence for far longer than prefill does."""


@dataclass(frozen=True)
class DeviceMemory:
    """A GPU, or the host."""

    device: str
    total_bytes: int
    usable_bytes: int


@dataclass(frozen=True)
class Assignment:
    roles: Roles
    device: str  # as --device spells it, with a card for each rank
    memory_share: float
    switches: bool = False
    ranks: int = 1


class _Need(NamedTuple):
    roles: Roles
    ranks: int
    device_bytes: int  # on each of its cards, or in all on the host

    @staticmethod
    def of(footprint: Footprint, roles: Roles, ranks: int, max_len: int) -> "_Need":
        return _Need(roles, ranks, footprint.device_bytes(roles, max_len, ranks))

    def devices(self, among: Sequence[DeviceMemory]) -> int:
        return 1 if among[0].device == "cpu" else self.ranks

    def total_bytes(self, among: Sequence[DeviceMemory]) -> int:
        return self.device_bytes * self.devices(among)


@dataclass(frozen=True)
class Placement:
    workers: list[Assignment]
    max_len: int  # of the workers
    notes: tuple[str, ...]  # why this is not what the user might expect


def place(
    layout: ServeSettings,
    footprint: Footprint,
    devices: Sequence[DeviceMemory],
    max_len: int,
    *,
    may_shorten: bool,
    ranks: int = 1,
) -> Placement:
    """`ranks` is --tensor-parallel-size."""
    most_ranks = max(layout.ranks(role, ranks) for role in Roles.LANGUAGE)
    if devices[0].device != "cpu" and most_ranks > len(devices):
        raise StartupError(
            f"a tensor-parallel size of {most_ranks} needs a GPU for each rank, and there are "
            f"{len(devices)}. Use a size from 1 to {len(devices)}"
        )
    if count := layout.workers_auto:
        return _place_switching(count, ranks, footprint, devices, max_len, may_shorten)
    topologies, reason = _candidates(layout, devices, ranks)
    has_vision = footprint.vision_bytes > 0

    def needs(topology: Topology, length: int) -> list[_Need]:
        workers = _workers(topology, layout, has_vision=has_vision)
        return [_Need.of(footprint, each, layout.ranks(each, ranks), length) for each in workers]

    needed_bytes = sum(need.total_bytes(devices) for need in needs(topologies[0], max_len))
    shortage = (
        f"{topologies[0]} needs about {gibibytes(needed_bytes)} "
        f"and does not fit in {' + '.join(gibibytes(each.usable_bytes) for each in devices)}"
    )
    for length in _lengths(max_len, may_shorten):
        for topology in topologies:
            workers, fits = _assign(needs(topology, length), devices)
            if fits:
                flags = [f"--topology {topology}"] * (topology != topologies[0])
                flags += [f"--max-model-len {length}"] * (length != max_len)
                change = [f"{shortage}: using {' '.join(flags)}"] if flags else []
                return Placement(workers, length, (*reason, *change))
    if layout.topology:  # the figures are estimates, and the user has chosen
        workers, _ = _assign(needs(layout.topology, max_len), devices)
        return Placement(workers, max_len, (f"{shortage}: trying anyway",))
    raise StartupError(shortage + _advice(footprint, devices, most_ranks))


def _advice(footprint: Footprint, devices: Sequence[DeviceMemory], ranks: int) -> str:
    ranks = min(ranks, len(devices))  # those on a host share its memory
    weight_bytes = footprint.of_rank(Shard(ranks - 1, ranks)).language_bytes
    if weight_bytes <= max(device.usable_bytes for device in devices):
        return (
            ", nor does any other topology. Free memory, lower --max-model-len, or name a "
            "--topology to try it anyway"
        )
    more = f"--tensor-parallel-size {len(devices)}, " if ranks < len(devices) else ""
    return (
        f". The language model's weights alone take {gibibytes(weight_bytes)} of one device: use "
        f"{more}a quantised checkpoint, --quantization, or a device with more memory"
    )


def _place_switching(
    count: int,
    ranks: int,
    footprint: Footprint,
    devices: Sequence[DeviceMemory],
    max_len: int,
    may_shorten: bool,
) -> Placement:
    """Each holds every role, whichever it accepts."""
    roles = Roles.ALL if footprint.vision_bytes else Roles.LANGUAGE
    need = _Need.of(footprint, roles, ranks, max_len)
    shortage = (
        f"--workers-auto {count} needs about {gibibytes(need.total_bytes(devices))} "
        "for each worker, since each holds the whole model, and does not fit in "
        f"{' + '.join(gibibytes(each.usable_bytes) for each in devices)}"
    )
    for length in _lengths(max_len, may_shorten):
        workers, fits = _assign([_Need.of(footprint, roles, ranks, length)] * count, devices)
        if fits:
            notes = [f"{shortage}: using --max-model-len {length}"] * (length != max_len)
            return Placement([replace(w, switches=True) for w in workers], length, tuple(notes))
    raise StartupError(f"{shortage}. Start fewer workers, lower --max-model-len, or free memory")


def fitting_length(
    footprint: Footprint, roles: Roles, usable_bytes: int, max_len: int, ranks: int = 1
) -> int:
    """The longest context with which one worker fits, or else the shortest that is worth trying."""
    lengths = list(_lengths(max_len, may_shorten=True))
    fitting = (n for n in lengths if footprint.device_bytes(roles, n, ranks) <= usable_bytes)
    return next(fitting, lengths[-1])


def _candidates(
    layout: ServeSettings, devices: Sequence[DeviceMemory], default_ranks: int
) -> tuple[tuple[Topology, ...], tuple[str, ...]]:
    """The topologies to try, in order, and what the user is told about the first."""
    prefill_ranks, ranks = (layout.ranks(role, default_ranks) for role in Roles.LANGUAGE)
    if prefill_ranks != ranks and "pd" in (layout.topology or ""):
        raise StartupError(
            f"in --topology {layout.topology} one worker prefills and decodes, so it cannot have "
            f"the tensor-parallel sizes {prefill_ranks} and {ranks}. Use e/p/d or ep/d"
        )
    if layout.topology:
        return (layout.topology,), ()
    if prefill_ranks != ranks:
        return ("e/p/d", "ep/d"), ()
    few_cards = len(devices) < 2 * ranks and devices[0].device != "cpu"
    if few_cards and layout.encoders == layout.prefills == layout.decodes == 1:
        left: tuple[Topology, ...] = ("epd",) if len(devices) == ranks else ("e/pd", "epd")
        why = _SHARED_CARDS.format(cards=len(devices), ranks=ranks, topology=left[0])
        return left, (why if ranks > 1 else _ONE_CARD,)
    return _FALLBACKS, ()


def _lengths(longest: int, may_shorten: bool) -> Iterator[int]:
    yield longest
    length = 1 << (longest - 1).bit_length() - 1
    while may_shorten and length >= _SHORTEST_FALLBACK_LEN:
        yield length
        length //= 2


def _workers(topology: Topology, layout: ServeSettings, *, has_vision: bool) -> list[Roles]:
    """Where roles share a process, there are as many as the most numerous role asks for."""
    counts = {
        Roles.ENCODER: layout.encoders,
        Roles.PREFILL: layout.prefills,
        Roles.DECODE: layout.decodes,
    }
    kinds = (topology if has_vision else topology.replace("e", "")).split("/")
    workers = [Roles.from_initials(initials) for initials in kinds if initials]
    return [roles for roles in workers for _ in range(max(counts[role] for role in roles))]


def _assign(needs: list[_Need], devices: Sequence[DeviceMemory]) -> tuple[list[Assignment], bool]:
    """The largest worker first, each on the devices with the most room. Says whether all fit."""
    room = {device: device.usable_bytes for device in devices}
    weights = dict.fromkeys(devices, 0)
    chosen: list[tuple[_Need, int, list[DeviceMemory]]] = []
    for need in sorted(needs, key=lambda need: -need.total_bytes(devices)):
        taken = sorted(devices, key=lambda device: -room[device])[: need.devices(devices)]
        weight = sum(_SPARE_WEIGHTS.get(role, 0) for role in need.roles)
        for device in taken:
            room[device] -= need.device_bytes
            weights[device] += weight
        chosen.append((need, weight, taken))

    def share(need: _Need, weight: int, device: DeviceMemory) -> float:
        spare = max(room[device], 0) * weight / max(weights[device], 1)
        return min((need.device_bytes + spare) / device.total_bytes, 1.0)

    workers = []
    for need, weight, taken in chosen:
        first, *others = (device.device for device in taken)
        name = ",".join([first, *(other.removeprefix("cuda:") for other in others)])
        least = min(share(need, weight, device) for device in taken)
        workers.append(Assignment(need.roles, name, least, ranks=need.ranks))
    return workers, min(room.values()) >= 0
