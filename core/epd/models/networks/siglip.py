"""The SigLIP vision transformer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from epd.models.networks.loader import Loader
from epd.models.networks.patches import Segments


class Attention:
    """The first half of a layer, with its norm and its residual."""

    def __init__(self, c: Mapping[str, Any], load: Loader, name: str) -> None:
        hidden, attention = c["hidden_size"], f"{name}.self_attn"
        self._kernels = load.kernels
        self._heads = c["num_attention_heads"]
        self._norm = load.layer_norm(f"{name}.layer_norm1", hidden, c["layer_norm_eps"])
        self._qkv = load.linear(attention, hidden, q_proj=hidden, k_proj=hidden, v_proj=hidden)
        self._out = load.linear(attention, hidden, out_proj=hidden)

    def __call__(self, x: Tensor, segments: Segments) -> Tensor:
        q, k, v = self._qkv(self._norm(x)).view(len(x), 3, self._heads, -1).unbind(1)
        attended = self._kernels.varlen_attention(q, k, v, *segments, q.shape[2] ** -0.5)
        return self._out(attended.view(len(x), -1), x)


class _Layer:
    def __init__(self, c: Mapping[str, Any], load: Loader, name: str) -> None:
        hidden, inner = c["hidden_size"], c["intermediate_size"]
        self._attend = Attention(c, load, name)
        self._norm = load.layer_norm(f"{name}.layer_norm2", hidden, c["layer_norm_eps"])
        self._up = load.linear(f"{name}.mlp", hidden, c["hidden_act"], fc1=inner)
        self._down = load.linear(f"{name}.mlp", inner, fc2=hidden)

    def __call__(self, x: Tensor, segments: Segments) -> Tensor:
        x = self._attend(x, segments)
        return self._down(self._up(self._norm(x)), x)


class Siglip:
    def __init__(self, c: Mapping[str, Any], load: Loader, name: str) -> None:
        hidden, patch = c["hidden_size"], c["patch_size"]
        self.patch: int = patch
        self.side: int = c["image_size"] // patch
        embed = f"{name}.embeddings"
        self._embed = load.unquantised().linear(embed, (3, patch, patch), patch_embedding=hidden)
        self._positions = load.table(f"{embed}.position_embedding.weight", self.side**2, hidden)
        self._layers = [
            _Layer(c, load, f"{name}.encoder.layers.{index}")
            for index in range(c["num_hidden_layers"])
        ]

    def __call__(self, tiles: Tensor, position_ids: Tensor) -> Tensor:
        """Normalised [tiles, height, width, 3] of the native size -> [tiles * patches, hidden]."""
        count, side, patch = len(tiles), self.side, self.patch
        patches = tiles[:, : side * patch, : side * patch].reshape(-1, side, patch, side, patch, 3)
        x = self.embed(patches.transpose(2, 3), position_ids.repeat(count))
        return self.transform(x, Segments.of([side**2] * count, x.device))

    def embed(self, patches: Tensor, position_ids: Tensor) -> Tensor:
        """Normalised [..., patch, patch, 3] -> [patches, hidden]"""
        rows = patches.movedim(-1, -3).reshape(len(position_ids), -1)
        return self._embed(rows, self._positions.index_select(0, position_ids))

    def transform(
        self, x: Tensor, segments: Segments, start: int = 0, end: int | None = None
    ) -> Tensor:
        """Through a range of the layers, and before any final norm."""
        for layer in self._layers[start:end]:
            x = layer(x, segments)
        return x
