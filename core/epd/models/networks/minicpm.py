"""MiniCPM-V's towers: SigLIP on slices of any size, then a resampler (2.6) or mergers (4.6)."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.models.checkpoint import Checkpoint
from epd.models.networks.loader import Loader
from epd.models.networks.normaliser import Normaliser
from epd.models.networks.patches import Grids, Segments, as_patches, mean
from epd.models.networks.rope import frequencies, rotations
from epd.models.networks.siglip import Attention, Siglip

Buckets = Callable[[int, int], NDArray[np.int64]]
"""Along one axis of so many patches, each one's place among so many learned positions."""

_EPS = 1e-6
_RESAMPLER_HEAD = 128
_SINUSOIDS = {"rope_type": "default", "rope_theta": 10_000}


def exact_buckets(patches: int, side: int) -> NDArray[np.int64]:
    return np.arange(patches) * side // patches


def rounded_buckets(patches: int, side: int) -> NDArray[np.int64]:
    """Version 2.6 finds them with a float32 `arange`, whose rounding moves some patches by one.

    That rounds as it does here on x86: in whole blocks of 16, each eight from a rounded start.
    """
    index, step = np.arange(patches), float(np.float32(1) / np.float32(patches))
    lane = np.where(index < patches // 16 * 16, index % 8, 0)
    fractions = ((index - lane) * step).astype(np.float32) + lane * step
    boundaries = np.arange(1, side) / side
    return np.searchsorted(boundaries.astype(np.float32), fractions.astype(np.float32), "right")


class _Slices:
    """SigLIP, with its square of learned positions laid over each slice."""

    def __init__(self, checkpoint: Checkpoint, load: Loader, name: str, buckets: Buckets) -> None:
        c = checkpoint.config["vision_config"]
        self._normalise = Normaliser(checkpoint.image_processor, load.kernels)
        self._buckets = buckets
        self.siglip = Siglip(c, load, name)
        self.norm = load.layer_norm(f"{name}.post_layernorm", c["hidden_size"], c["layer_norm_eps"])

    def embed(self, units: list[Tensor]) -> tuple[Tensor, Grids]:
        patches, grids = as_patches(units, self.siglip.patch)
        side = self.siglip.side
        ids = [
            (self._buckets(rows, side)[:, None] * side + self._buckets(columns, side)).flatten()
            for rows, columns in grids.sizes
        ]
        return self.siglip.embed(self._normalise(patches), grids.upload(np.concatenate(ids))), grids


class ResamplingTower:
    """Learned queries attend to a slice's patches, so every slice gives as many rows."""

    def __init__(self, checkpoint: Checkpoint, load: Loader) -> None:
        config, read, kernels = checkpoint.config, load.weights.tensor, load.kernels
        width, inputs = config["hidden_size"], config["vision_config"]["hidden_size"]
        self._kernels = kernels
        self._heads = width // _RESAMPLER_HEAD
        self._slices = _Slices(checkpoint, load, "vpm", rounded_buckets)
        self._frequencies = frequencies(_SINUSOIDS, width // 2)
        self._widen = load.linear("resampler", inputs, kv_proj=width)
        query_norm, self._norm, self._final_norm = (
            load.layer_norm(f"resampler.ln_{part}", width, _EPS) for part in ("q", "kv", "post")
        )
        weights = read("resampler.attn.in_proj_weight", 3 * width, width).chunk(3)
        biases = read("resampler.attn.in_proj_bias", 3 * width).chunk(3)
        q, self._k, self._v = map(kernels.linear, weights, biases)
        self._queries = q(query_norm(load.table("resampler.query", config["query_num"], width)))
        self._out = load.linear("resampler.attn", width, out_proj=width)
        self._project = kernels.linear(read("resampler.proj", width, width).T.contiguous())

    def __call__(self, units: list[Tensor]) -> list[Tensor]:
        x, grids = self._slices.embed(units)
        segments, count = grids.segments(), len(self._queries)
        x = self._norm(self._widen(self._slices.norm(self._slices.siglip.transform(x, segments))))
        # The kernel takes a query for each key, so ours lead each slice and zeros fill the rest.
        leading = (segments.starts[:-1, None] + torch.arange(count, device=x.device)).flatten()
        queries = torch.zeros_like(x).index_copy_(0, leading, self._queries.repeat(len(units), 1))
        keys, values = self._k(x + self._sinusoids(grids).to(x.dtype)), self._v(x)
        q, k, v = (rows.view(len(x), self._heads, -1) for rows in (queries, keys, values))
        attended = self._kernels.varlen_attention(q, k, v, *segments, q.shape[2] ** -0.5)
        x = self._out(attended.index_select(0, leading).flatten(1))
        return list(self._project(self._final_norm(x)).chunk(len(units)))

    def _sinusoids(self, grids: Grids) -> Tensor:
        """[patches, width]: the column's sines and cosines, then the row's."""
        places = grids.places()
        cos, sin = rotations(self._frequencies, int(places.max()) + 1)
        table, (ys, xs) = grids.upload(np.hstack([sin, cos])), grids.upload(places)
        return torch.cat([table.index_select(0, xs), table.index_select(0, ys)], dim=1)


class _Merger:
    """An MLP from four neighbouring rows, [squares, 4, hidden], to one."""

    def __init__(
        self, load: Loader, name: str, widths: tuple[int, int, int], act: str, eps: float
    ) -> None:
        inputs, inner, outputs = widths
        self._norm = load.layer_norm(f"{name}.pre_norm", inputs, eps)
        self._up = load.linear(name, inputs, act, linear_1=inner)
        self._down = load.linear(name, inner, linear_2=outputs)

    def __call__(self, squares: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._down(self._up(self._norm(squares.flatten(1))), residual)


class MergingTower:
    """Merges patches 2 x 2 at the end and, for a unit of the larger tokens, also part-way."""

    def __init__(self, checkpoint: Checkpoint, load: Loader) -> None:
        config, name = checkpoint.config, "model.vision_tower.vit_merger"
        c: Mapping[str, Any] = config["vision_config"]
        hidden, eps = c["hidden_size"], c["layer_norm_eps"]
        self._slices = _Slices(checkpoint, load, "model.vision_tower", exact_buckets)
        self._early_layers = config["insert_layer_id"] + 1
        self._attend_in_squares = Attention(c, load, name)
        widths = 4 * hidden, 4 * c["intermediate_size"], hidden
        self._merge_early = _Merger(load, name, widths, "gelu_pytorch_tanh", eps)
        widths = 4 * hidden, 4 * hidden, config["text_config"]["hidden_size"]
        self._merge = _Merger(load, "model.merger.mlp.0", widths, "gelu", _EPS)

    def __call__(self, units: list[Tensor]) -> list[Tensor]:
        """A unit comes in strips that are one token high, which says how often it is merged."""
        embeddings: dict[int, Tensor] = {}
        for strip in {unit.shape[1] for unit in units}:
            alike = {index: unit for index, unit in enumerate(units) if unit.shape[1] == strip}
            twice = strip == 4 * self._slices.siglip.patch
            embeddings |= zip(alike, self._encode(list(alike.values()), twice), strict=True)
        return [embeddings[index] for index in range(len(units))]

    def _encode(self, units: list[Tensor], merges_twice: bool) -> list[Tensor]:
        transform = self._slices.siglip.transform
        x, grids = self._slices.embed(units)
        x = transform(x, grids.segments(), end=self._early_layers)
        if merges_twice:
            squares, grids = grids.in_squares(x, 2)
            windows = Segments.of([4] * len(squares), x.device)
            squares = self._attend_in_squares(squares.flatten(0, 1), windows).view(squares.shape)
            x = self._merge_early(squares, mean(squares).to(x.dtype))
        x = self._slices.norm(transform(x, grids.segments(), start=self._early_layers))
        squares, tokens = grids.in_squares(x, 2)
        return tokens.split(self._merge(squares))
