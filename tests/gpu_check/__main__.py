"""Checks and times the GPU path on a card, with no download, and writes a report."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.gpu_check import machine
from tests.gpu_check.part import Bench, UnknownPart, select
from tests.gpu_check.report import Report
from tests.gpu_check.runner import Job, Runner, State

_MINUTES = 9
_FULL_CORES = 16  # with which the parts fit in that time


def parse_arguments():
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", help="parts or groups of parts (default: all)")
    parser.add_argument("--list", action="store_true", help="name the parts, and run none")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    parser.add_argument(
        "--output",
        type=Path,
        default=machine.ROOT / "build" / "gpu-check",
        help="folder for report.md and each run's logs (default: build/gpu-check)",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"time limit (default: {_MINUTES}, and more with fewer than {_FULL_CORES} cores)",
    )
    arguments = parser.parse_args()
    if arguments.minutes is not None and not arguments.minutes > 0:
        parser.error("--minutes must be more than 0")
    return arguments


def environment(shared, tiny):
    """The shell's own settings could join these workers to a fleet that is in use."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("EPD_", "OTEL_"))}
    kept |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    kept |= {"XDG_CONFIG_HOME": str(shared), "OMP_NUM_THREADS": "1", "EPD_THREADS": "1"}
    if tiny:
        return kept | {"CUDA_VISIBLE_DEVICES": ""}
    return {name: value for name, value in kept.items() if name != "TRITON_INTERPRET"}


def show(job):
    reason = f" ({job.reason})" * bool(job.reason)
    print(f"{job.part.name:<36}{job.seconds:>5.0f} s  {job.state.value}{reason}", flush=True)


def run(arguments, report, shared):
    started = time.monotonic()
    card = None
    try:
        card = None if arguments.tiny else machine.Card.find()
    except machine.NoCard as reason:
        report.obstacle = f"No GPU was found ({reason}). `ARGS=--tiny` rehearses on the CPU."
    report.facts = machine.describe(card)
    if report.obstacle:
        return
    from tests.gpu_check import plan, shapes  # which import torch, and may be what is broken

    card_bytes = card.free_bytes if card else sys.maxsize
    room = plan.Room(machine.usable_cores(), card_bytes, shutil.disk_usage(shared).free)
    models = plan.Models.fitting(room) if card else plan.Models(shapes.TINY, shapes.TINY)
    report.facts |= {"Model for bits": models.bits.name, "Model for speed": models.speed.name}
    parts = plan.parts(room, models, shared)
    chosen = select(parts, arguments.parts)
    logs = Path(tempfile.mkdtemp(prefix=time.strftime("logs-%H%M%S-"), dir=report.path.parent))
    for part in parts:
        bench = Bench(arguments.tiny, shared, logs / part.name.replace("/", "-"))
        state = State.WAITING if part.name in chosen else State.NOT_SELECTED
        report.jobs.append(Job(part, bench, state))

    def on_change(job):
        show(job)
        report.facts["Time"] = f"{time.monotonic() - started:.0f} s of {60 * minutes:.0f}"
        report.write()

    minutes = arguments.minutes or _MINUTES * max(1, _FULL_CORES / room.cores)
    print(f"Running {len(chosen)} parts for at most {minutes:g} minutes, with logs in {logs}")
    report.write()
    variables, is_busy = environment(shared, arguments.tiny), card.is_busy if card else bool
    runner = Runner(report.jobs, room.cores, room.card_bytes, variables, on_change, is_busy)
    runner.run(60 * minutes - (time.monotonic() - started), patience=minutes / _MINUTES)


def interrupt(*_):
    """Once, so that a second signal cannot leave servers running or the report unwritten."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def list_parts():
    from tests.gpu_check import plan, shapes

    parts = plan.parts(plan.Room(1, 0, 0), plan.Models(shapes.FULL, shapes.FULL), Path())
    print(*sorted(part.name for part in parts), sep="\n")


def main():
    arguments = parse_arguments()
    if arguments.list:
        return list_parts()
    arguments.output.mkdir(parents=True, exist_ok=True)
    report = Report(arguments.output.resolve() / "report.md", arguments.tiny)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    with tempfile.TemporaryDirectory(prefix="epd-gpu-check-") as shared:
        report.folders = {Path(shared): "<work>", report.path.parent: "<output>"}
        try:
            run(arguments, report, Path(shared))
        except KeyboardInterrupt:
            report.obstacle = "It was interrupted."
        except UnknownPart as error:
            report.obstacle = str(error)
        except Exception as error:
            traceback.print_exc()
            report.obstacle = f"The check itself broke, with `{error!r}`."
        report.write()
    print(f"\n{report.verdict().replace('**', '')}\nThe report is {report.path}")
    return int(not report.passed)


if __name__ == "__main__":
    sys.exit(main())
