"""Adds each row's own LoRA adapter to the linear layers that it changes.

An adapter is one group of two grouped products, as an expert is, so a row's bits depend on nothing
but its own adapter. Whatever must change no sum is -0.0, since adding 0.0 would change a -0.0: the
product of a row without an adapter, and the padding up to another adapter's rank.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from epd.errors import AdapterRefused
from epd.models.networks.group import take
from epd.models.shards import Split
from epd_kernels.ops import GroupedLinear, Kernels

_RANK_STEP = 8
"""A layer's adapters are padded to one rank, which is a multiple of this for wide loads."""


class Factors(NamedTuple):
    module: str  # as the adapter's file spells it
    a: Tensor  # float32 [rank, inputs], times the scale
    b: Tensor  # [outputs, rank]


class _Choice(NamedTuple):
    """What each row has of the adapters that change a layer."""

    absent: Tensor  # bool [rows, 1]
    groups: Tensor  # int32 [rows, 1], and 0 where absent


class _Rows:
    """Whose rows the layers are computing. It lasts for one pass, as a layer's inputs do."""

    def __init__(self) -> None:
        self.select(None)

    def select(self, adapters: Tensor | None) -> None:
        self.adapters = adapters
        self.choices: dict[Tensor, _Choice] = {}  # by table, of which most layers share one

    def choice(self, table: Tensor) -> _Choice | None:
        if self.adapters is not None and table not in self.choices:
            groups = table.index_select(0, self.adapters)
            self.choices[table] = _Choice(groups < 0, groups.clamp(min=0))
        return self.choices.get(table)


@dataclass(frozen=True)
class LowRank:
    """What the adapters add to one layer."""

    rows: _Rows
    table: Tensor  # int32 [adapters + 1, 1], each one's group, or -1 if it leaves this layer alone
    down: GroupedLinear
    up: GroupedLinear

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """Changes and returns `y`, the base layer's result for `x`."""
        if (choice := self.rows.choice(self.table)) is None:
            return y
        product = self.up(self.down(x[:, None], choice.groups), choice.groups)[:, 0]
        return y.add_(product.masked_fill_(choice.absent, -0.0))


class Adapters:
    """A worker's adapters, numbered from 1. The base model is 0."""

    def __init__(
        self,
        factors: Mapping[str, dict[str, Factors]],
        digests: Mapping[str, str],
        projection_of: Callable[[str], str | None],
        kernels: Kernels,
    ) -> None:
        """Both are by name, in the order of the numbers. An adapter's factors are by projection."""
        self.digests = digests
        self._unused = factors  # each is taken out as its layer is built
        self._projection_of = projection_of
        self._kernels = kernels
        self._rows = _Rows()
        self._tables: dict[tuple[int, ...], Tensor] = {}

    def select(self, adapters: Tensor | None) -> None:
        """Each row's adapter, int32 [rows], from now on. None is for the base model alone."""
        self._rows.select(adapters)

    def low_rank(self, modules: Mapping[str, Split], inputs: int) -> LowRank | None:
        """For a layer with this rank's rows of these modules, side by side."""
        stacked = {
            number: factors
            for number, name in enumerate(self.digests, start=1)
            if (factors := self._stacked(name, modules, inputs))
        }
        if not stacked:
            return None
        rank = max(len(a) for a, _ in stacked.values())
        rank += -rank % _RANK_STEP
        pad, grouped = torch.nn.functional.pad, self._kernels.grouped_linear
        down = grouped([pad(a, (0, 0, 0, rank - len(a))) for a, _ in stacked.values()])
        up = grouped([pad(b, (0, rank - len(a)), value=-0.0) for a, b in stacked.values()])
        return LowRank(self._rows, self._table(tuple(stacked)), down, up)

    def check_same(self, by_rank: Iterable[Mapping[str, str]]) -> None:
        """Each rank reads the files itself, and the worker announces one digest for all."""
        for digests in by_rank:
            for name, digest in self.digests.items():
                if digests[name] != digest:
                    raise AdapterRefused(name, "its files changed while the ranks read them")

    def check_all_used(self) -> None:
        """Call it once the decoder is loaded."""
        for name, unused in self._unused.items():
            for module, *_ in unused.values():
                what = "a routed expert" if ".experts." in module else "not a linear layer here"
                raise AdapterRefused(name, f"it changes {module}, which is {what}")

    def _stacked(
        self, name: str, modules: Mapping[str, Split], inputs: int
    ) -> tuple[Tensor, Tensor] | None:
        """One adapter's factors for the whole layer: each module's outputs read their own ranks."""
        downs, ups = [], []
        for module, rows in modules.items():
            absent = Factors(module, torch.empty(0, inputs), torch.empty(rows.total, 0))
            spelt, a, b = self._unused[name].pop(self._projection_of(module) or module, absent)
            if (len(b), a.shape[1]) != (rows.total, inputs):
                raise AdapterRefused(
                    name,
                    f"it is for another model: its {spelt} has {a.shape[1]} inputs and {len(b)} "
                    f"outputs, and this model's has {inputs} and {rows.total}",
                )
            downs.append(a)
            ups.append(take(b, rows).float())
        if not any(map(len, downs)):
            return None
        return torch.cat(downs), torch.block_diag(*ups)

    def _table(self, numbers: tuple[int, ...]) -> Tensor:
        if numbers not in self._tables:
            table = torch.full((len(self.digests) + 1, 1), -1, dtype=torch.int32)
            table[list(numbers), 0] = torch.arange(len(numbers), dtype=torch.int32)
            self._tables[numbers] = table.to(self._kernels.device)
        return self._tables[numbers]
