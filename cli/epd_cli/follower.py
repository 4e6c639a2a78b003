"""The process of a rank other than 0, which ranks.py starts. It never outlives rank 0."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
import threading
import time

from epd.roles import Roles
from epd_cli import process
from epd_cli.watchdog import BEAT_S

_PR_SET_PDEATHSIG = 1


def main() -> None:
    steps, blocks, heartbeats = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, they start a drain
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # which ends even a frozen process, with the thread that started it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_beat, args=(heartbeats,), name="heartbeat", daemon=True).start()
    _follow(steps, blocks)


def _beat(heartbeats: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            heartbeats.send(b".")
            time.sleep(BEAT_S)
    os._exit(1)


def _follow(steps: socket.socket, blocks: socket.socket) -> None:
    # These take seconds, in which the heartbeats must already run.
    from epd.device.choose import open_device
    from epd.device.collectives import join_rendezvous
    from epd.engine.loading import load_runner
    from epd.engine.ranks.links import Link, Ranks, end_worker
    from epd.engine.ranks.lockstep import Follower
    from epd.engine.ranks.stores import BlockServer
    from epd.models.registry import open_model
    from epd_cli.ranks import join
    from epd_cli.room import Room

    to_steps, to_blocks = Link(steps, 0), Link(blocks, 0)
    brief, shard, port = to_steps.receive()
    name = f"{brief.roles.label} rank {shard.rank}"
    with process.reporting(name, brief.log_level, brief.log_format):
        model, device = open_model(str(brief.folder)), open_device(brief.compute.device)
        roles, length = brief.roles & Roles.LANGUAGE, brief.max_model_len
        with Room.of(roles, model, brief.compute, device).loading(length):
            group = join(shard, device, join_rendezvous(port))
            runner = load_runner(model, roles, length, brief.compute, device, group).runner
            server = BlockServer(runner.stores, to_blocks)
        group.exchange("loaded", True)
    gc.freeze()
    threading.Thread(target=server.run, name="blocks", daemon=True).start()
    try:
        Follower(runner, Ranks(group, [to_steps], [to_blocks]), device).run()
    except Exception as error:
        end_worker(f"its device is broken: {error!r}")


if __name__ == "__main__":
    main()
