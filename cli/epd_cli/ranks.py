"""Starts a worker's other ranks, and ends the worker when one of them dies or freezes."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch.distributed import Store

from epd.device.base import Device
from epd.device.choose import devices_of_ranks
from epd.device.collectives import Collectives, open_rendezvous
from epd.engine.ranks.links import Link, Ranks, end_worker
from epd.errors import StartupError
from epd.models.family import Model
from epd.models.shards import Shard
from epd.roles import Roles
from epd.settings import Compute, DeviceSettings
from epd_cli.supervisor import exit_reason
from epd_cli.watchdog import BEAT_S

log = logging.getLogger(__name__)

_LEAST_LOADING_TIMEOUT_S = 60.0
"""A rank's heartbeats need the GIL, which imports and loading can hold for seconds."""


@dataclass(frozen=True)
class Brief:
    """What a rank needs to load its part of the model that rank 0 has opened."""

    folder: Path
    roles: Roles
    max_model_len: int
    compute: Compute
    log_level: str
    log_format: str


def rank_devices(model: Model, roles: Roles, compute: Compute) -> list[DeviceSettings]:
    """Refuses a size that cannot work."""
    size = compute.engine.tensor_parallel_size if roles & Roles.LANGUAGE else 1
    model.language.check_ranks(size)
    return devices_of_ranks(compute.device, size)


class _Follower:
    def __init__(self, rank: int) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self.rank = rank
        self.steps, self.blocks, self.heartbeats = Link(ours[0], rank), Link(ours[1], rank), ours[2]
        self.silent_s = 0.0
        descriptors = [end.fileno() for end in theirs]
        # -P: as for the supervisor's children.
        command = [sys.executable, "-P", "-m", "epd_cli.follower", *map(str, descriptors)]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        for end in theirs:
            end.close()


class Followers:
    """They start at once, and so load Python while rank 0 loads its encoder."""

    def __init__(self, brief: Brief, devices: list[DeviceSettings]) -> None:
        """`devices` has every rank's. The main thread must call this: see follower.py."""
        self._size = len(devices)
        self._rendezvous = open_rendezvous()
        self._followers = [_Follower(rank) for rank in range(1, self._size)]
        self._running_timeout_s = brief.compute.device.watchdog_timeout_s
        self._timeout_s = max(self._running_timeout_s, _LEAST_LOADING_TIMEOUT_S)
        for follower, device in zip(self._followers, devices[1:], strict=True):
            its_own = replace(brief, compute=replace(brief.compute, device=device))
            follower.steps.send((its_own, Shard(follower.rank, self._size), self._rendezvous.port))
            log.info("Rank %d is process %d", follower.rank, follower.process.pid)
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    @contextlib.contextmanager
    def loading(self, device: Device) -> Iterator[Ranks]:
        group = join(Shard(0, self._size), device, self._rendezvous)
        yield Ranks(group, [f.steps for f in self._followers], [f.blocks for f in self._followers])
        group.exchange("loaded", True)
        self._timeout_s = self._running_timeout_s

    def _watch(self) -> None:
        """A wait counts for BEAT_S however long it took, so time spent suspended does not."""
        while True:
            for follower in self._followers:
                if ending := self._ending(follower):
                    follower.process.kill()
                    end_worker(f"rank {follower.rank} {ending}")
            time.sleep(BEAT_S)

    def _ending(self, follower: _Follower) -> str | None:
        if (code := follower.process.poll()) is not None:
            return exit_reason(code)
        try:
            follower.heartbeats.recv(1 << 16, socket.MSG_DONTWAIT)
            follower.silent_s = 0.0
        except OSError:
            follower.silent_s += BEAT_S
        if follower.silent_s > self._timeout_s:
            return f"has stood still for {self._timeout_s:g} s (--watchdog-timeout-s)"
        return None


def join(shard: Shard, device: Device, rendezvous: Store) -> Collectives:
    group = Collectives(shard, device, rendezvous)
    classes = group.exchange("device", device.kernels.device_class)
    if len(set(classes)) > 1:
        raise StartupError(f"a worker's GPUs must give the same bits, and these are {classes}")
    return group
