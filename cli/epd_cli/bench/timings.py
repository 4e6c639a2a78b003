"""The statistics that several workloads take of their replies' times."""

import statistics
from collections.abc import Sequence

import numpy as np

from epd_cli.bench.client import Failure, Reply
from epd_cli.bench.results import Figure, figure


def span_s(replies: Sequence[Reply]) -> float:
    return max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)


def p99(values: Sequence[float]) -> float:
    return float(np.percentile(values, 99, method="inverted_cdf"))


def gap_figures(name: str, gaps_s: Sequence[float], *, headline: bool = False) -> list[Figure]:
    if not gaps_s:
        raise Failure("the server sent its tokens in one chunk")
    return [
        figure(f"{name}: median gap", statistics.median(gaps_s) * 1e3, "ms"),
        figure(f"{name}: p99 gap", p99(gaps_s) * 1e3, "ms"),
        figure(f"{name}: longest gap", max(gaps_s) * 1e3, "ms", headline=headline),
    ]
