"""What a benchmark found, as it is kept in JSON and compared."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel


class Figure(BaseModel):
    name: str
    unit: str
    rounds: list[float]
    value: float  # their median
    better: Literal["lower", "higher"] | None  # None for a fact about the workload
    headline: bool  # is in the chart


def figure(
    name: str,
    value: float,
    unit: str,
    better: Literal["lower", "higher"] | None = "lower",
    *,
    headline: bool = False,
) -> Figure:
    return Figure(
        name=name, unit=unit, rounds=[value], value=value, better=better, headline=headline
    )


def medians(rounds: Sequence[Sequence[Figure]]) -> Iterator[Figure]:
    for figures in zip(*rounds, strict=True):
        values = [each.value for each in figures]
        yield figures[0].model_copy(update={"rounds": values, "value": statistics.median(values)})


class Run(BaseModel):
    """One server's results."""

    name: str
    model: str
    client_machine: str
    settings: dict[str, Any]
    figures: list[Figure] = []
    unsupported: dict[str, str] = {}  # reasons, by workload
    failures: dict[str, str] = {}


class Results(BaseModel):
    format: Literal[1] = 1
    runs: list[Run]


@dataclass(frozen=True)
class Row:
    """One measure in every run."""

    figure: Figure
    values: list[float | None]

    def ratio(self, run: int) -> float | None:
        """How many times better than the first run this one is."""
        base, value = self.values[0], self.values[run]
        if run == 0 or not base or not value or self.figure.better is None:
            return None
        return base / value if self.figure.better == "lower" else value / base

    def text(self, run: int) -> str:
        value, ratio = self.values[run], self.ratio(run)
        if value is None:
            return "-"
        text = f"{_digits(value)} {self.figure.unit}"
        return text if ratio is None else f"{text} ({_digits(ratio)}x)"


def rows(runs: Sequence[Run]) -> list[Row]:
    figures = {each.name: each for run in runs for each in run.figures}
    values = [{each.name: each.value for each in run.figures} for run in runs]
    return [Row(each, [run.get(name) for run in values]) for name, each in figures.items()]


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
