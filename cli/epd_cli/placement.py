"""Decides, before anything is loaded, which workers there are and where each one runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from epd.errors import StartupError
from epd.memory import Footprint, gibibytes
from epd.roles import Roles
from epd_cli.settings import ServeSettings, Topology

_FALLBACKS: tuple[Topology, ...] = ("e/p/d", "e/pd", "epd")
_SHORTEST_FALLBACK_LEN = 4096

_ONE_CARD = (
    "One GPU: using --topology epd, in which all roles share a process and run side by side. "
    "Separate processes would take turns on the card, and hold the language model twice"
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
    device: str
    memory_share: float
    switches: bool = False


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
) -> Placement:
    if layout.workers_auto:
        return _place_switching(layout.workers_auto, footprint, devices, max_len, may_shorten)
    topologies, reason = _candidates(layout, devices)
    has_vision = footprint.vision_bytes > 0

    def arrange(topology: Topology, length: int) -> tuple[list[Assignment], bool]:
        workers = _workers(topology, layout, has_vision=has_vision)
        return _assign(
            [(roles, footprint.total_bytes(roles, length)) for roles in workers], devices
        )

    wanted = _workers(topologies[0], layout, has_vision=has_vision)
    needed_bytes = sum(footprint.total_bytes(roles, max_len) for roles in wanted)
    shortage = (
        f"{topologies[0]} needs about {gibibytes(needed_bytes)} "
        f"and does not fit in {' + '.join(gibibytes(each.usable_bytes) for each in devices)}"
    )
    for length in _lengths(max_len, may_shorten):
        for topology in topologies:
            workers, fits = arrange(topology, length)
            if fits:
                flags = [f"--topology {topology}"] * (topology != topologies[0])
                flags += [f"--max-model-len {length}"] * (length != max_len)
                change = [f"{shortage}: using {' '.join(flags)}"] if flags else []
                return Placement(workers, length, (*reason, *change))
    if layout.topology:  # the figures are estimates, and the user has chosen
        return Placement(
            arrange(layout.topology, max_len)[0], max_len, (f"{shortage}: trying anyway",)
        )
    if footprint.language_bytes > max(device.usable_bytes for device in devices):
        raise StartupError(
            f"{shortage}. The language model's weights alone take "
            f"{gibibytes(footprint.language_bytes)} of one device: use a quantised checkpoint, "
            "--quantization, or a device with more memory"
        )
    raise StartupError(
        f"{shortage}, nor does any other topology. Free memory, lower --max-model-len, or name a "
        "--topology to try it anyway"
    )


def _place_switching(
    count: int,
    footprint: Footprint,
    devices: Sequence[DeviceMemory],
    max_len: int,
    may_shorten: bool,
) -> Placement:
    """Each holds every role, whichever it accepts."""
    roles = Roles.ALL if footprint.vision_bytes else Roles.LANGUAGE
    shortage = (
        f"--workers-auto {count} needs about {gibibytes(footprint.total_bytes(roles, max_len))} "
        "for each worker, since each holds the whole model, and does not fit in "
        f"{' + '.join(gibibytes(each.usable_bytes) for each in devices)}"
    )
    for length in _lengths(max_len, may_shorten):
        workers, fits = _assign([(roles, footprint.total_bytes(roles, length))] * count, devices)
        if fits:
            notes = [f"{shortage}: using --max-model-len {length}"] * (length != max_len)
            return Placement([replace(w, switches=True) for w in workers], length, tuple(notes))
    raise StartupError(f"{shortage}. Start fewer workers, lower --max-model-len, or free memory")


def fitting_length(footprint: Footprint, roles: Roles, usable_bytes: int, max_len: int) -> int:
    """The longest context with which one worker fits, or else the shortest that is worth trying."""
    lengths = list(_lengths(max_len, may_shorten=True))
    fitting = (each for each in lengths if footprint.total_bytes(roles, each) <= usable_bytes)
    return next(fitting, lengths[-1])


def _candidates(
    layout: ServeSettings, devices: Sequence[DeviceMemory]
) -> tuple[tuple[Topology, ...], tuple[str, ...]]:
    """The topologies to try, in order, and what the user is told about the first."""
    if layout.topology:
        return (layout.topology,), ()
    one_card = len(devices) == 1 and devices[0].device != "cpu"
    if one_card and layout.encoders == layout.prefills == layout.decodes == 1:
        return ("epd",), (_ONE_CARD,)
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


def _assign(
    needs: list[tuple[Roles, int]], devices: Sequence[DeviceMemory]
) -> tuple[list[Assignment], bool]:
    """The largest worker first, each on the device with the most room. Says whether all fit."""
    room = {device: device.usable_bytes for device in devices}
    chosen: list[tuple[Roles, int, DeviceMemory]] = []
    for roles, need in sorted(needs, key=lambda worker: -worker[1]):
        device = max(devices, key=room.__getitem__)
        room[device] -= need
        chosen.append((roles, need, device))

    def weight(roles: Roles) -> int:
        return sum(_SPARE_WEIGHTS.get(role, 0) for role in roles)

    workers = []
    for roles, need, device in chosen:
        weights = sum(weight(other) for other, _, its_device in chosen if its_device is device)
        spare = max(room[device], 0) * weight(roles) / max(weights, 1)
        share = min((need + spare) / device.total_bytes, 1.0)
        workers.append(Assignment(roles, device.device, share))
    return workers, min(room.values()) >= 0
