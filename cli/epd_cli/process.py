"""What every epd process does: logging, signals, saying that it is up, and failing."""

import asyncio
import contextlib
import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, TextIO

from epd.errors import StartupError
from epd.telemetry import logs
from epd_cli.stray_output import StrayOutput
from epd_cli.watchdog import BEAT_S, STACKS_SIGNAL, Watchdog

log = logging.getLogger(__name__)
_stdout_log = logging.getLogger("stdout")

LISTENING = "Listening on "
"""Starts the one message that a service writes to standard output."""


def quieten_libraries() -> None:
    """These are read when the libraries load."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning starves a worker next door
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


@contextlib.contextmanager
def reporting(name: str, level: str, log_format: str = "text") -> Iterator[None]:
    """Log as `name`, and end a failed start-up with its reason and no traceback."""
    from epd.telemetry import tracing

    logs.configure(name, level, log_format)
    with _only_json(name, level) if log_format == "json" else contextlib.nullcontext():
        tracing.configure(name)
        try:
            yield
        except StartupError as error:
            if logs.writes_json():
                log.error("%s", error)
            else:
                sys.stderr.write(f"epd {name}: {error}\n")  # in one piece: ranks may fail together
            raise SystemExit(1) from None


@contextlib.contextmanager
def _only_json(name: str, level: str) -> Iterator[None]:
    """Records keep the real standard output and error. All else goes through `StrayOutput`."""

    def copy(descriptor: int) -> TextIO:
        return os.fdopen(os.dup(descriptor), "w")

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # each redraw would be a record
    logs.configure(name, level, "json", copy(2))
    handler = logging.StreamHandler(copy(1))
    handler.setFormatter(logs.JsonLines(name))
    _stdout_log.handlers, _stdout_log.propagate = [handler], False
    _stdout_log.setLevel(logging.INFO)
    # A traceback is then one record, and not one for each of its lines.
    sys.excepthook = lambda *error: log.error("Exiting", exc_info=error)
    threading.excepthook = lambda died: log.error("A thread failed", exc_info=died.exc_value)
    stray = StrayOutput(name)
    try:
        yield
    finally:
        stray.catch_up()


def announce(text: str) -> None:
    """On standard output and at any log level, since a program may be waiting for it."""
    if logs.writes_json():
        _stdout_log.info("%s", text)
    else:
        print(text, flush=True)


def run(service: Coroutine[Any, Any, None]) -> None:
    import uvloop

    # The device thread takes the GIL back between kernels, and should not wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    try:
        uvloop.run(service)
    except StartupError:
        raise
    except Exception:
        log.exception("Exiting")
        os._exit(1)  # a normal exit would wait for a device thread that may never return


def listening(address: str, watchdog_timeout_s: float) -> asyncio.Event:
    """Say that the service is up. The event is set by SIGTERM or SIGINT; a second one kills.

    From now on the process is killed if its event loop stands still for `watchdog_timeout_s`.
    """
    gc.freeze()  # or every full collection would walk the libraries' objects, and pause streams
    stop = asyncio.Event()

    def on_signal(number: int) -> None:
        if stop.is_set():
            os._exit(128 + number)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    faulthandler.register(STACKS_SIGNAL)
    _keep_beating(Watchdog(watchdog_timeout_s))
    announce(LISTENING + address)
    return stop


def _keep_beating(watchdog: Watchdog) -> None:
    watchdog.beat()
    asyncio.get_running_loop().call_later(BEAT_S, _keep_beating, watchdog)
