"""Gemma 4's vision tower, on units of any size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epd.models.checkpoint import Checkpoint
from epd.models.networks.loader import Loader, activation
from epd.models.networks.normaliser import Normaliser
from epd.models.networks.patches import Grids, Segments, as_patches, mean
from epd.models.networks.rope import frequencies, rotations
from epd_kernels.ops import Linear, Norm

_TOWER = "model.vision_tower"


class _Layer:
    def __init__(self, c: Mapping[str, Any], load: Loader, name: str) -> None:
        hidden, inner, eps = c["hidden_size"], c["intermediate_size"], c["rms_norm_eps"]
        self._kernels = load.kernels
        self._heads, self._dim = c["num_attention_heads"], c["head_dim"]
        self._activation = activation(c["hidden_activation"])

        def linear(part: str, inputs: int, outputs: int) -> Linear:
            plain = load.linear(f"{name}.{part}", inputs, linear=outputs)
            return _Clamped(plain, load, f"{name}.{part}") if c["use_clipped_linears"] else plain

        def norm(part: str, width: int = hidden) -> Norm:
            return load.rms_norm(f"{name}.{part}", width, eps)

        width = self._heads * self._dim
        self._q, self._k, self._v = (linear(f"self_attn.{p}_proj", hidden, width) for p in "qkv")
        self._q_norm, self._k_norm = (norm(f"self_attn.{p}_norm", self._dim) for p in "qk")
        self._v_norm = load.kernels.rms_norm(torch.ones(self._dim), eps)
        self._out = linear("self_attn.o_proj", width, hidden)
        self._gate, self._up = (linear(f"mlp.{p}_proj", hidden, inner) for p in ("gate", "up"))
        self._down = linear("mlp.down_proj", inner, hidden)
        self._before_attention = norm("input_layernorm")
        self._after_attention = norm("post_attention_layernorm")
        self._before_mlp = norm("pre_feedforward_layernorm")
        self._after_mlp = norm("post_feedforward_layernorm")

    def __call__(self, x: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self._after_attention(self._attend(self._before_attention(x), segments, cos, sin))
        normed = self._before_mlp(x)
        gate, value = self._gate(normed)[:, None], self._up(normed)[:, None]
        gated = self._kernels.activate(gate, self._activation, value)
        return x + self._after_mlp(self._down(gated[:, 0]))

    def _attend(self, x: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> Tensor:
        rows, heads, dim = len(x), self._heads, self._dim

        def rotated(normed: Tensor) -> Tensor:
            # Half a head turns with the column and half with the row, each pairing its own
            # quarters. Swapping the middle two, in q and k alike, gives the kernel's pairs.
            quarters = normed.view(rows, heads, 2, 2, dim // 4).transpose(2, 3)
            return self._kernels.rope(quarters.reshape(rows, heads, dim), cos, sin)

        q = rotated(self._q_norm(self._q(x).view(-1, dim)))
        k = rotated(self._k_norm(self._k(x).view(-1, dim)))
        v = self._v_norm(self._v(x).view(-1, dim)).view(rows, heads, dim)
        return self._out(self._kernels.varlen_attention(q, k, v, *segments, 1.0).view(rows, -1))


class _Clamped:
    """A projection whose input and output stay within the bounds that it was trained with."""

    def __init__(self, linear: Linear, load: Loader, name: str) -> None:
        self._linear = linear
        self._inputs, self._outputs = (
            [float(load.weights.tensor(f"{name}.{side}_{end}")) for end in ("min", "max")]
            for side in ("input", "output")
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self._linear(x.clamp(*self._inputs)).clamp_(*self._outputs)
        return y if residual is None else y + residual


class Gemma4Tower:
    def __init__(self, checkpoint: Checkpoint, load: Loader) -> None:
        c = checkpoint.config["vision_config"]
        hidden, output = c["hidden_size"], checkpoint.config["text_config"]["hidden_size"]
        self._patch, self._pool = c["patch_size"], c["pooling_kernel_size"]
        self._normalise = Normaliser(_centred(checkpoint.image_processor), load.kernels)
        self._frequencies = frequencies(c["rope_parameters"], c["head_dim"] // 2)

        name = f"{_TOWER}.patch_embedder"
        self._embed = load.unquantised().linear(name, 3 * self._patch**2, input_proj=hidden)
        shape = 2, c["position_embedding_size"], hidden
        self._by_column, self._by_row = load.table(f"{name}.position_embedding_table", *shape)
        self._layers = [
            _Layer(c, load, f"{_TOWER}.encoder.layers.{index}")
            for index in range(c["num_hidden_layers"])
        ]

        parts = ("bias", "scale") if c["standardize"] else ()
        self._standard = [load.floats(f"{_TOWER}.std_{part}", hidden) for part in parts]
        self._norm = load.kernels.rms_norm(torch.ones(hidden), c["rms_norm_eps"])
        self._project = load.linear("model.embed_vision", hidden, embedding_projection=output)

    def __call__(self, units: list[Tensor]) -> list[Tensor]:
        patches, grids = as_patches(units, self._patch)
        ys, xs = grids.upload(grids.places())
        positions = self._by_column.index_select(0, xs) + self._by_row.index_select(0, ys)
        x = self._embed(self._normalise(patches).flatten(1), positions)
        segments, (cos, sin) = grids.segments(), self._rotations(grids)
        for layer in self._layers:
            x = layer(x, segments, cos, sin)

        squares, tokens = grids.in_squares(x, self._pool)
        pooled = mean(squares) * x.shape[1] ** 0.5  # in float32, since it would overflow float16
        if self._standard:
            bias, scale = self._standard
            pooled = (pooled - bias) * scale
        return tokens.split(self._project(self._norm(pooled.to(x.dtype))))

    def _rotations(self, grids: Grids) -> list[Tensor]:
        """Cosines and sines, [patches, head / 2]: the column's and then the row's."""
        places = grids.places()[::-1].T
        tables = rotations(self._frequencies, int(places.max()) + 1)
        return [grids.upload(np.ascontiguousarray(t[places])).flatten(1) for t in tables]


def _centred(processor: Mapping[str, Any]) -> dict[str, Any]:
    """The processor's settings, with the tower's own move from 0..1 to -1..1 folded in."""
    stated = processor if processor.get("do_normalize") else {}
    half = np.divide(stated.get("image_std", 1), 2)
    centre = np.add(stated.get("image_mean", 0), half)
    return {**processor, "do_normalize": True, "image_mean": centre, "image_std": half}
