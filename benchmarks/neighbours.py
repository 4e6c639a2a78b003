"""Shows what costly requests and failing workers do to eight ordinary streams beside them.

Usage: python benchmarks/neighbours.py [--model NAME] [--case NAME]... [--json] [--tiny]

The gateway is capped at 1 GiB, and starts with the usual 1,024 file descriptors. Its workers are
those of `epd serve`, with two for prefill. Cases are sent from another process, on the same cores.
It needs Linux. The exit code is 1 if a case gets a wrong result, or a stream other bits.
"""

import argparse
import contextlib
import hashlib
import json
import multiprocessing
import os
import resource
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import psutil
from launching import service
from neighbour_cases import CASES, CHAT, MIB, Gateway, Wrong, chat, events_of, expect, until

from epd.settings import DEFAULT_MODEL

CAP_BYTES = 1 << 30
STREAMS = 8
TIMEOUTS = {"EPD_CLIENT_TIMEOUT_S": "5", "EPD_PRIORITY_STEP_S": "1"}
"""Shorter than the defaults, which would only be waited for."""


@dataclass(frozen=True)
class Result:
    case: str
    saw: str
    is_right: bool
    seconds: float
    longest_health_s: float
    peak_bytes: int
    tokens_per_s: float
    replies: int  # of the streams
    broken: list[str]  # why some of those failed, or that they had other bits


class Neighbours:
    """Eight clients that ask again as soon as a reply ends, and one that polls /health."""

    def __init__(self, gateway: Gateway) -> None:
        self.tokens = [0] * STREAMS
        self.replies = 0
        self.broken: list[str] = []
        self.longest_health_s = 0.0
        self._gateway = gateway
        self._alone = [self._stream(number) for number in range(STREAMS)]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Each stream ends its last reply, so whatever a case did to it is counted here."""
        self.replies, self.broken, self.longest_health_s = 0, [], 0.0
        over, before = threading.Event(), list(self.tokens)

        def loop(work: Callable[[], None]) -> None:
            while not over.is_set():
                try:
                    work()
                except Exception as error:
                    self.broken.append(repr(error))
                    time.sleep(0.1)

        with ThreadPoolExecutor(STREAMS + 1) as threads:
            threads.submit(loop, self._poll)
            for number in range(STREAMS):
                threads.submit(loop, partial(self._compare, number))
            try:
                until(lambda: self.broken or all(map(int.__gt__, self.tokens, before)), "tokens")
                yield
            finally:
                over.set()

    def _stream(self, number: int) -> bytes:
        """Replies differ in length, so that they do not all start at once."""
        length, digest = 32 + number, hashlib.sha256()
        body = chat(f"Tell story {number}.", max_tokens=length, logprobs=True, stream=True)
        with self._gateway.open(CHAT, body) as response:
            if response.status != 200:
                raise Wrong(response.read())
            for event in events_of(response):
                expect("choices" in event, event)
                digest.update(json.dumps(event["choices"]).encode())
                self.tokens[number] += 1
        return digest.digest()

    def _compare(self, number: int) -> None:
        expect(self._stream(number) == self._alone[number], "other bits")
        self.replies += 1

    def _poll(self) -> None:
        started_s = time.perf_counter()
        self._gateway.ask("/health", None, 200, 503)
        self.longest_health_s = max(self.longest_health_s, time.perf_counter() - started_s)
        time.sleep(0.02)


def send(name: str, gateway: Gateway, least_s: float) -> tuple[str, bool]:
    """In the sender's process, so that its work cannot delay the measuring threads."""
    case, deadline = CASES[name], time.monotonic() + least_s
    try:
        saw = case.run(gateway)
        while case.repeats and time.monotonic() < deadline:
            case.run(gateway)
    except Exception as error:
        return repr(error), False
    return saw, True


def measure(
    name: str, run: Callable[[], tuple[str, bool]], neighbours: Neighbours, pid: int
) -> Result:
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # which resets the kernel's high-water mark
    with neighbours.running():
        started_s, tokens = time.perf_counter(), sum(neighbours.tokens)
        saw, is_right = run()
        seconds, tokens = time.perf_counter() - started_s, sum(neighbours.tokens) - tokens
    if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
        raise SystemExit(f"the gateway died in {name}")
    peak_kib = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return Result(
        name,
        saw,
        is_right,
        seconds,
        neighbours.longest_health_s,
        int(peak_kib) << 10,
        tokens / seconds,
        neighbours.replies,
        neighbours.broken,
    )


def row(result: Result, alone: Result) -> str:
    broken = f"; {len(result.broken)} BROKEN: {result.broken[0]}" if result.broken else ""
    return (
        f"{result.case:24} {result.longest_health_s * 1e3:5.0f} ms {result.peak_bytes / MIB:5.0f} "
        f"MiB {result.tokens_per_s / alone.tokens_per_s:6.2f} {result.seconds:5.0f} s  "
        f"{'' if result.is_right else 'WRONG: '}{result.saw}{broken}"
    )


def cap() -> None:
    """The gateway sizes its budget by this limit, as it would by a container's."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_files))


@contextlib.contextmanager
def capped_gateway(model: str, layout: list[str], scale: int) -> Iterator[tuple[Gateway, int]]:
    """And its pid. `epd serve` cannot cap its own gateway, which only names the workers."""
    key = secrets.token_hex(8)
    os.environ.update(TIMEOUTS | os.environ | {"EPD_API_KEY": key, "EPD_GRPC_PORT": "0"})
    with (
        tempfile.NamedTemporaryFile("w") as log,
        service("serve", model, *layout) as stack,
    ):

        def client(address: str) -> Gateway:
            return Gateway(int(address.rpartition(":")[2]), key, Path(log.name), scale)

        cluster = client(stack.address("epd is ready at ").partition(". ")[0]).ask("/cluster")
        workers = ",".join(worker["address"] for worker in cluster["workers"])
        flags = ("--workers", workers, "--log-level", "info", "--watchdog-timeout-s", "60")
        with service("gateway", model, *flags, stderr=log, preexec_fn=cap) as capped:
            gateway = client(capped.address())
            until(lambda: len(gateway.ask("/cluster")["workers"]) == len(cluster["workers"]), "all")
            yield gateway, capped.pid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--seconds", type=float, default=5, help="for which a quick case repeats")
    parser.add_argument("--scale", type=int, default=1, help="longer texts, for a tiny model")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each case")
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    options = parser.parse_args()
    names, layout = options.case or list(CASES), ["--topology", "e/p/d", "--prefills", "2"]
    if options.tiny:
        names, layout, options.seconds = ["long-function-name"], ["--topology", "epd"], 0.1
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def nothing() -> tuple[str, bool]:
        tokens = sum(neighbours.tokens)
        time.sleep(options.seconds)
        until(lambda: sum(neighbours.tokens) > tokens, "a token")
        return "nothing beside the streams", True

    def in_sender(name: str) -> tuple[str, bool]:
        return sender.submit(send, name, gateway, options.seconds).result()

    with (
        capped_gateway(options.model, layout, options.scale) as (gateway, pid),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender,
    ):
        sender.submit(int).result()  # its start is not timed
        neighbours, results = Neighbours(gateway), list[Result]()
        if not options.json:
            print(f"{'':24} {'/health':>8} {'peak':>9} {'speed':>6} {'took':>7}")
        for name in ("alone", *names):
            run = partial(in_sender, name) if results else nothing
            results.append(result := measure(name, run, neighbours, pid))
            print(
                json.dumps(asdict(result)) if options.json else row(result, results[0]), flush=True
            )
    if not options.json:
        print(f"Alone, the streams get {results[0].tokens_per_s:.0f} tokens a second in all.")
        print("Targets: /health within 250 ms; speed 0.5 beside refusals and ambiguous-grammar.")
    raise SystemExit(any(result.broken or not result.is_right for result in results))


if __name__ == "__main__":
    main()
