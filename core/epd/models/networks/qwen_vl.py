"""The vision tower of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5, on units of any size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.models.bilinear import Taps
from epd.models.checkpoint import Checkpoint
from epd.models.networks.blend import blend
from epd.models.networks.loader import Loader
from epd.models.networks.normaliser import CLIP_STATISTICS, Normaliser
from epd.models.networks.rope import frequencies, rotations
from epd_kernels.ops import Linear, Norm

_EPS = 1e-6


class _Generation:
    """Loads the layers whose kind or names differ between the generations."""

    def __init__(self, config: Mapping[str, Any], load: Loader) -> None:
        self.load = load
        self.vision = config["vision_config"]
        self._family = config["model_type"]
        self._output = config["text_config"]["hidden_size"]
        self.hidden: int = self.vision["embed_dim" if self._family == "qwen2_vl" else "hidden_size"]
        self.merged: int = self.hidden * self.vision["spatial_merge_size"] ** 2

    def norm(self, name: str, width: int) -> Norm:
        if self._family == "qwen2_5_vl":
            return self.load.rms_norm(name, width, _EPS)
        return self.load.layer_norm(name, width, _EPS)

    def mlp(self, name: str) -> tuple[Linear, Linear]:
        load, hidden, act = self.load, self.hidden, self.vision["hidden_act"]
        if self._family == "qwen2_vl":
            inner, first, second = int(hidden * self.vision["mlp_ratio"]), "fc1", "fc2"
        else:
            inner, first, second = self.vision["intermediate_size"], "linear_fc1", "linear_fc2"
        if self._family == "qwen2_5_vl":
            up = load.gated_linear(name, hidden, act, gate_proj=inner, up_proj=inner)
            return up, load.linear(name, inner, down_proj=hidden)
        up = load.linear(name, hidden, act, **{first: inner})
        return up, load.linear(name, inner, **{second: hidden})

    def merger(self, name: str, norm_width: int) -> "_Merger":
        names = ("ln_q", "mlp.0", "mlp.2")
        norm, up, out = ("norm", "linear_fc1", "linear_fc2") if self.is_third else names
        merged = self.merged
        return _Merger(
            self.norm(f"{name}.{norm}", norm_width),
            self.load.linear(name, merged, "gelu", **{up: merged}),
            self.load.linear(name, merged, **{out: self._output}),
            norm_width,
            merged,
        )

    @property
    def is_third(self) -> bool:
        return bool(self._family.startswith("qwen3"))


@dataclass(frozen=True)
class _Merger:
    """Turns the patches of each token, which are neighbouring rows, into that token's row."""

    norm: Norm
    up: Linear
    out: Linear
    norm_width: int
    merged_width: int

    def __call__(self, x: Tensor) -> Tensor:
        return self.out(self.up(self.norm(x.view(-1, self.norm_width)).view(-1, self.merged_width)))


class _Layer:
    def __init__(self, generation: _Generation, name: str) -> None:
        load, hidden = generation.load, generation.hidden
        self.attention_norm = generation.norm(f"{name}.norm1", hidden)
        self.qkv = load.linear(f"{name}.attn", hidden, qkv=3 * hidden)
        self.out = load.linear(f"{name}.attn", hidden, proj=hidden)
        self.mlp_norm = generation.norm(f"{name}.norm2", hidden)
        self.up, self.down = generation.mlp(f"{name}.mlp")


@dataclass(frozen=True)
class _Order:
    """The order of a unit's patches in the tower: by window, then by token."""

    tokens: NDArray[np.int64]  # [tokens], each one's place in reading order
    patches: NDArray[np.int64]  # [patches, 2], each one's row and column
    windows: list[int]  # patches in each

    @staticmethod
    def of(rows: int, columns: int, merge: int, window: int) -> "_Order":
        """Of a unit of `rows` x `columns` tokens, with windows of `window` x `window` tokens."""
        y, x = np.indices((rows, columns)).reshape(2, -1)
        windows = y // window * math.ceil(columns / window) + x // window
        tokens = np.argsort(windows, kind="stable")
        corners = np.stack([y, x], axis=1)[tokens, None] * merge
        patches = corners + np.indices((merge, merge)).reshape(2, -1).T
        return _Order(tokens, patches.reshape(-1, 2), (np.bincount(windows) * merge**2).tolist())


class QwenTower:
    def __init__(
        self, checkpoint: Checkpoint, load: Loader, early_layers: Sequence[int] = ()
    ) -> None:
        generation = _Generation(checkpoint.config, load)
        c, hidden = generation.vision, generation.hidden
        name = load.weights.prefix(("visual", "model.visual"), "patch_embed.proj.weight")
        self._kernels = load.kernels
        self._heads, self._merge = c["num_heads"], c["spatial_merge_size"]
        self._patch, self._frames = c["patch_size"], c["temporal_patch_size"]
        self._normalise = Normaliser(CLIP_STATISTICS | checkpoint.image_processor, load.kernels)
        self._frequencies = frequencies(c["rope_parameters"], hidden // self._heads // 2)

        shape = 3, self._frames, self._patch, self._patch
        self._embed = load.unquantised().linear(f"{name}.patch_embed", shape, proj=hidden)
        self._positions = None
        if generation.is_third:
            rows = c["num_position_embeddings"]
            self._positions = load.table(f"{name}.pos_embed.weight", rows, hidden)

        self._layers = [_Layer(generation, f"{name}.blocks.{index}") for index in range(c["depth"])]
        self._unwindowed = set(c.get("fullatt_block_indexes", range(c["depth"])))
        self._window = c.get("window_size", 2**30) // (self._patch * self._merge)
        self._merger = generation.merger(f"{name}.merger", hidden)
        self._early_mergers = {
            layer: generation.merger(f"{name}.deepstack_merger_list.{index}", generation.merged)
            for index, layer in enumerate(early_layers)
        }

    def __call__(self, units: list[Tensor]) -> list[Tensor]:
        step = self._patch * self._merge
        orders = [
            _Order.of(unit.shape[1] // step, unit.shape[2] // step, self._merge, self._window)
            for unit in units
        ]
        features = self._transform(self._embedded(units, orders), orders)
        embeddings = features.split_with_sizes([len(order.tokens) for order in orders])
        return [
            embedding.index_select(0, self._upload(np.argsort(order.tokens)))
            for embedding, order in zip(embeddings, orders, strict=True)
        ]

    def _embedded(self, units: list[Tensor], orders: list[_Order]) -> Tensor:
        patch, pixels = self._patch, []
        for unit, order in zip(units, orders, strict=True):
            frames, height, width, _ = unit.shape
            grid = unit.view(frames, height // patch, patch, width // patch, patch, 3)
            ys, xs = self._upload(order.patches).unbind(1)
            chosen = self._normalise(grid.permute(1, 3, 0, 2, 4, 5)[ys, xs])
            # [patches, 3, frames, patch, patch]. A picture stands for every frame of its unit.
            chosen = chosen.permute(0, 4, 1, 2, 3).expand(-1, -1, self._frames, -1, -1)
            pixels.append(chosen.flatten(1))
        if self._positions is None:
            return self._embed(torch.cat(pixels))
        positions = [_stretched(self._positions, order) for order in orders]
        return self._embed(torch.cat(pixels), torch.cat(positions))

    def _transform(self, x: Tensor, orders: list[_Order]) -> Tensor:
        """[patches, hidden] -> [tokens, width]: the last layer's features, then earlier ones'."""
        rows = len(x)
        places = np.concatenate([order.patches for order in orders])
        tables = rotations(self._frequencies, int(places.max()) + 1)
        cos, sin = (self._upload(table[places].reshape(rows, -1)) for table in tables)
        wholes = self._segments([len(order.patches) for order in orders])
        windows = self._segments([size for order in orders for size in order.windows])
        early = []
        for index, layer in enumerate(self._layers):
            x = self._attend(layer, x, cos, sin, wholes if index in self._unwindowed else windows)
            x = layer.down(layer.up(layer.mlp_norm(x)), x)
            if index in self._early_mergers:
                early.append(self._early_mergers[index](x))
        return torch.cat([self._merger(x), *early], dim=1)

    def _attend(
        self, layer: _Layer, x: Tensor, cos: Tensor, sin: Tensor, segments: tuple[Tensor, int]
    ) -> Tensor:
        """A function of its own, so that its rows are freed before the MLP takes more."""
        kernels, rows = self._kernels, len(x)
        q, k, v = layer.qkv(layer.attention_norm(x)).view(rows, 3, self._heads, -1).unbind(1)
        q, k = kernels.rope(q, cos, sin), kernels.rope(k, cos, sin)
        attended = kernels.varlen_attention(q, k, v, *segments, q.shape[2] ** -0.5)
        return layer.out(attended.view(rows, -1), x)

    def _segments(self, lengths: list[int]) -> tuple[Tensor, int]:
        return self._upload(np.cumsum([0, *lengths], dtype=np.int32)), max(lengths)

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._kernels.device)


def _stretched(table: Tensor, order: _Order) -> Tensor:
    """The learned square of position embeddings, stretched over a unit's patches."""
    side = math.isqrt(len(table))
    ys, xs = (
        Taps.between(side, int(places.max()) + 1, align_corners=True).at(places)
        for places in order.patches.T
    )
    return blend(table, ys, xs, lambda y, x: y * side + x)
