"""The ranks that compute one forward pass together, and how their results become whole."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.models.shards import Shard, Split
from epd_kernels.ops import Linear


class Group(Protocol):
    @property
    def shard(self) -> Shard: ...

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's contiguous `x`, [ranks, *x.shape]. All must make the same calls."""


class Alone:
    shard = Shard()

    def all_gather(self, x: Tensor) -> Tensor:
        return x[None]


def take(x: Tensor, split: Split, dim: int = 0) -> Tensor:
    """This rank's part. Of a mapped file, only that part is read."""
    if split.own == split.total:
        return x
    parts = [x.narrow(dim, run.start, len(run)) for run in split.runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def gather(group: Group, x: Tensor, split: Split) -> Tensor:
    """From each rank's run of the last dimension to the whole, which is only copied."""
    sizes = split.sizes
    if split.own == split.total:
        return x
    spare = max(sizes) - x.shape[-1]
    parts = group.all_gather(F.pad(x, (0, spare)) if spare else x.contiguous())
    return torch.cat([part[..., :size] for part, size in zip(parts, sizes, strict=True)], dim=-1)


def between_gathers(
    group: Group, layer: Linear, inputs: Split | None, outputs: Split | None
) -> Linear:
    """Gathers the `inputs` for `layer`, and its `outputs` after it. None needs no gathering."""
    if group.shard.size == 1:
        return layer

    def divided(x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = gather(group, x, inputs) if inputs else x
        if outputs is None:
            return layer(x, residual)
        own = None if residual is None else take(residual, outputs, dim=1)
        return gather(group, layer(x, own), outputs)

    return divided
