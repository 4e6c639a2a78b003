"""Starts real workers, in this process, for checkpoints that have headers and no values."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from unittest import mock

from epd import host
from epd.models.registry import open_model
from epd.roles import Roles
from epd.settings import Compute, FleetSettings, ModelSettings
from epd.tasks import task_group
from epd.telemetry.settings import TelemetrySettings
from epd_cli import machine, process, serve, worker
from epd_cli.settings import ListenSettings, ServeSettings
from tests.dry_run.card import CONTEXT_BYTES
from tests.support import hollow


def write_checkpoint(facts, folder):
    shapes = hollow.plain_shapes(facts, hollow.skeleton(facts))
    hollow.write_description(facts, folder)
    hollow.write_weights(hollow.stored_tensors(facts, shapes), folder / "model.safetensors")
    return open_model(str(folder))


def placed(model, kind, compute, **layout):
    """What `epd serve` decides on a machine with one such card."""
    memory = [(kind.total_memory - CONTEXT_BYTES, kind.total_memory)]
    with mock.patch.object(machine, "_gpu_memory", lambda: memory):
        return serve._place(model, None, ServeSettings(**layout), compute, gateways=1)


@dataclass
class Running:
    address: str = ""
    engine: object = None
    encoder: object = None
    stop: asyncio.Event = field(default_factory=asyncio.Event)


@contextlib.asynccontextmanager
async def started(model, initials, max_model_len=None, compute=None):
    """`epd worker --roles INITIALS`, once it listens."""
    running, listening = Running(), asyncio.Event()

    def keeping(part, build):
        def kept(*arguments, **options):
            setattr(running, part, build(*arguments, **options))
            return getattr(running, part)

        return kept

    def listen(address, watchdog_timeout_s):
        running.address = address
        listening.set()
        return running.stop

    serving = worker.serve_worker(
        Roles.from_initials(initials),
        str(model.checkpoint.folder),
        ModelSettings(max_model_len=max_model_len),
        ListenSettings(),
        compute or Compute(),
        FleetSettings(drain_timeout_s=0),
        TelemetrySettings(),
    )
    async with task_group() as tasks:
        with (
            mock.patch.object(worker, "build_engine", keeping("engine", worker.build_engine)),
            mock.patch.object(worker, "build_encoder", keeping("encoder", worker.build_encoder)),
            mock.patch.object(worker, "watch", lambda *_: asyncio.Event().wait()),  # it would exit
            mock.patch.object(process, "listening", listen),
            mock.patch.object(host, "return_large_buffers"),  # which would outlast the test
        ):
            tasks.create_task(serving)
            await listening.wait()
        yield running
        running.stop.set()
