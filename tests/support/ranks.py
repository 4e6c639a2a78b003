"""Finds a worker's ranks, or runs them as threads that Gloo and socket pairs join as usual."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
from torch.distributed import HashStore

from epd.device.collectives import Collectives
from epd.device.cpu import CpuDevice
from epd.engine.loading import load_runner
from epd.engine.ranks.links import Link, Ranks
from epd.engine.ranks.lockstep import Follower, Leader
from epd.engine.ranks.stores import BlockServer, spread
from epd.models.shards import Shard
from epd.roles import Roles
from epd.settings import Compute, DeviceSettings, EngineSettings

MAX_MODEL_LEN = 128


def ranks_of(pid):
    """The processes of the worker with this id, rank 0 first."""
    leader = psutil.Process(pid)
    followers = [child for child in leader.children() if "epd_cli.follower" in child.cmdline()]
    return [leader, *sorted(followers, key=lambda child: (child.create_time(), child.pid))]


class Ended(BaseException):
    """Where a rank's process would exit."""


class ThreadedRanks:
    """`start` and `stores` are what an engine gets. Its pools begin as zeros."""

    def __init__(self, model, size, roles=Roles.LANGUAGE, device=None, **engine):
        engine = {"kv_cache_memory_bytes": 24 << 20, "max_num_seqs": 2, **engine}
        settings = DeviceSettings(threads=1, **device or {})
        self._compute = Compute(settings, EngineSettings(**engine))
        self._model, self._roles, self._rendezvous = model, roles, HashStore()
        self._sockets, self._threads, self.endings = [], [], []
        with ThreadPoolExecutor(size) as threads:
            loaded = list(threads.map(self._load, (Shard(rank, size) for rank in range(size))))
        self.runners, self.groups, _ = zip(*loaded, strict=True)
        (runner, group, self.device), *others = loaded
        self.start, self.stores = runner.start, runner.stores
        if others:
            ranks = Ranks(group, *map(list, zip(*map(self._follow, others), strict=True)))
            self.stores = spread(runner.stores, model.language, ranks, self.device)
            leader = Leader(runner, ranks, self.device, self.stores, model.vision)
            self.start, self.probe = leader.start, leader.probe

    def _load(self, shard):
        device = CpuDevice(self._compute.device)
        group = Collectives(shard, device, self._rendezvous) if shard.size > 1 else None
        what = self._model, self._roles, MAX_MODEL_LEN, self._compute
        runner = load_runner(*what, device, group).runner
        for store in filter(None, (runner.stores.kv, runner.stores.tail)):
            store.memory.zero_()
        return runner, group, device

    def _follow(self, loaded):
        """Returns rank 0's two links to it."""
        runner, group, device = loaded
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        self._sockets += [*ours, *theirs]
        steps, blocks = (Link(end, 0, self._end) for end in theirs)
        follower = Follower(runner, Ranks(group, [steps], [blocks]), device)
        for run in (follower.run, BlockServer(runner.stores, blocks).run):
            self._threads.append(threading.Thread(target=_until_ended, args=(run,), daemon=True))
            self._threads[-1].start()
        return [Link(end, group.shard.rank, self._end) for end in ours]

    def _end(self, reason):
        self.endings.append(reason)
        raise Ended(reason)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for end in self._sockets:
            end.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(5)
        for end in self._sockets:
            end.close()


def _until_ended(run):
    with contextlib.suppress(Ended):
        run()
