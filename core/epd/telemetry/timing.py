"""Adds elapsed time to a worker's counters."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator


@contextlib.contextmanager
def timed(counters: Counter[str], name: str) -> Iterator[None]:
    """In microseconds, so `name` ends in `_us`."""
    started = time.perf_counter_ns()
    try:
        yield
    finally:
        counters[name] += (time.perf_counter_ns() - started) // 1000
