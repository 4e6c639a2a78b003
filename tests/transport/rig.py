"""Fleets of real workers on each transport, whose pulls a test can hold, break and inspect."""

import asyncio
import importlib.util
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import pytest

from epd.v1 import worker_pb2, worker_pb2_grpc
from tests.support.client import eventually
from tests.support.stack import Fleet
from tests.support.stubs import authorization
from tests.transport import fake_driver

needs_nixl = pytest.mark.skipif(
    importlib.util.find_spec("nixl") is None, reason="the `nixl` extra is not installed"
)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="libcuda.c needs Linux")

# Over TCP a read needs its holder to be running. Over shared memory it does not.
TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
SHARED_MEMORY = {"UCX_TLS": "sm,tcp", "UCX_NET_DEVICES": "lo"}


@dataclass
class Cue:
    """Once armed, it catches the next task that comes by, and holds it until released."""

    path: Path

    def arm(self):
        self.path.with_suffix(".armed").touch()

    def wait(self):
        eventually(self.path.exists, f"{self.path.name} is reached")

    def release(self):
        self.path.unlink(missing_ok=True)

    async def catch(self):
        caught = self._spring()
        while caught and self.path.exists():
            await asyncio.sleep(0.005)
        return caught

    def catch_thread(self):
        caught = self._spring()
        while caught and self.path.exists():
            time.sleep(0.005)

    def _spring(self):
        try:
            self.path.with_suffix(".armed").rename(self.path)
        except FileNotFoundError:
            return False
        return True


@dataclass
class Hooks:
    """Runs in a worker before it starts."""

    folder: Path
    environment: dict
    constants: dict = field(default_factory=dict)
    driver: str | None = None  # with it, the worker has CUDA IPC
    then: object = None

    def __post_init__(self):
        self.before_pull = Cue(self.folder / "pull")
        self.before_read = Cue(self.folder / "read")
        self.break_offer = Cue(self.folder / "offer")
        self.before_copy = Cue(self.folder / "copy")

    def __call__(self):
        from epd.errors import Refused
        from epd.telemetry.counters import Counters
        from epd.transfer import nixl_agent, nixl_transport, peer

        for name in [name for name in os.environ if name.startswith("UCX_")]:
            del os.environ[name]
        os.environ.update(self.environment)
        vars(nixl_agent).update(self.constants)
        nixl_transport.BUFFER_BYTES = nixl_agent.BUFFER_BYTES
        precede(peer._Pull, "wait", self.before_pull)
        precede(nixl_agent.Agent, "read", self.before_read)
        precede(nixl_transport, "expect", self.break_offer, Refused("the call broke"))
        if self.driver:
            self._add_ipc()
        if self.then:
            self.then()

        # One more counter: the buffers that are in use, in both directions.
        init, of, all_buffers = nixl_agent.Buffers.__init__, Counters.of, []

        def noting(buffers, *arguments):
            init(buffers, *arguments)
            all_buffers.append(buffers)

        def with_taken(counters, roles):
            yield from of(counters, roles)
            yield "buffers_taken", None, sum(buffers.taken for buffers in all_buffers)

        nixl_agent.Buffers.__init__, Counters.of = noting, with_taken

    def _add_ipc(self):
        from epd.device.cuda_ipc import CudaIpc
        from epd.transfer import ipc_mapper, ipc_source

        fake_driver.install(self.driver)
        ipc_source._MOST_BLOCKS = 3  # so that a tiny prompt takes several runs
        precede(ipc_mapper.Mapper, "mapping", self.before_pull)
        copy = CudaIpc.copy

        def held_up(ipc, moves, size):
            if size > ipc_mapper.SIGNATURE_BYTES:
                self.before_copy.catch_thread()
            copy(ipc, moves, size)

        CudaIpc.copy = held_up


def precede(owner, name, cue, error=None):
    original = getattr(owner, name)

    async def hooked(*arguments):
        if await cue.catch() and error:
            raise error
        return await original(*arguments)

    setattr(owner, name, hooked)


class Rig(Fleet):
    """Decode computes no prompt of its own, so every request pulls."""

    def __init__(self, model, transport, environment=TCP, **constants):
        super().__init__(model)
        self.transport = transport
        self._driver = fake_driver.library() if transport == "ipc" else None
        self.flags |= {"transport": transport.replace("ipc", "grpc"), "max_local_prefill_tokens": 0}
        self._environment = environment
        self._constants = constants

    def start(self, kind, environment=None, prepare=None, **options):
        folder = self.folder / f"cues-{len(self.services)}"
        folder.mkdir()
        hooks = Hooks(
            folder, environment or self._environment, self._constants, self._driver, prepare
        )
        service = super().start(kind, prepare=hooks, **options)
        service.cues = hooks
        return service


def counters_of(service):
    with grpc.insecure_channel(service.address) as channel:
        describe = worker_pb2_grpc.WorkerServiceStub(channel).Describe
        answer = describe(worker_pb2.DescribeRequest(), metadata=authorization())
    return Counter(dict(answer.counters))
