"""A worker's ranks as a group of `torch.distributed`: Gloo on a CPU, and NCCL between cards."""

import json
import socket
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epd.device.base import Device
from epd.models.shards import Shard

LOOPBACK = "127.0.0.1"

PATIENCE = timedelta(days=1)
"""Ranks may load at very different speeds. A dead or frozen one is found by its heartbeats."""


def open_rendezvous() -> dist.TCPStore:
    """Rank 0's. Left to itself, the store would listen on every address."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_rendezvous(port: int) -> dist.TCPStore:
    return dist.TCPStore(LOOPBACK, port, timeout=PATIENCE)


class Collectives:
    """A `Group`. One thread uses it at a time, and all ranks make the same calls in one order."""

    def __init__(self, shard: Shard, device: Device, rendezvous: dist.Store) -> None:
        self.shard = shard
        self.gathers = 0
        self._device = device
        self._rendezvous = rendezvous
        self._backend = device.connect(rendezvous, shard, PATIENCE)
        self._options = dist.distributed_c10d.AllgatherOptions()
        self._options.asyncOp = False  # so that NCCL runs on the caller's stream
        self._nothing = torch.zeros(1, device=device.torch)
        self.barrier()  # NCCL connects, and takes its buffers, at the first call

    def all_gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty((self.shard.size, *x.shape))
        self._device.call_out(partial(self._gather, whole.view(-1), x.view(-1)))
        return whole

    def barrier(self) -> None:
        """What this rank launches next runs after all that every rank has launched so far."""
        self.all_gather(self._nothing)

    def exchange(self, subject: str, value: Any) -> list[Any]:
        """Every rank's JSON `value`. It is for start-up, and each subject comes up once."""
        self._rendezvous.set(f"{subject}/{self.shard.rank}", json.dumps(value))
        keys = (f"{subject}/{rank}" for rank in range(self.shard.size))
        return [json.loads(self._rendezvous.get(key)) for key in keys]

    def _gather(self, whole: Tensor, own: Tensor) -> None:
        self.gathers += 1
        if work := self._backend._allgather_base(whole, own, self._options):
            work.wait()
