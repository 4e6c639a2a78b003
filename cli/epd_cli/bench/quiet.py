"""Keeps what one server does after its turn out of the next one's figures.

vLLM spins on a core for a second after a request, and epd's workers ready their next blocks.
"""

import asyncio

import psutil

_WINDOW_S = 0.25
_MOST_WINDOWS = 12  # a machine may have other work, and never be quiet
_QUIET_PERCENT = 30  # of one core


async def until_quiet() -> None:
    for _ in range(_MOST_WINDOWS):
        if await asyncio.to_thread(_busy_percent) < _QUIET_PERCENT:
            return


def _busy_percent() -> float:
    return sum(psutil.cpu_percent(_WINDOW_S, percpu=True))
