"""The SigLIP vision transformer, on square tiles of its native size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from epd.models.networks.loader import Loader


class _Layer:
    def __init__(self, c: Mapping[str, Any], load: Loader, name: str) -> None:
        hidden, inner = c["hidden_size"], c["intermediate_size"]
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.attention_norm = load.layer_norm(f"{name}.layer_norm1", hidden, c["layer_norm_eps"])
        self.qkv = load.linear(attention, hidden, q_proj=hidden, k_proj=hidden, v_proj=hidden)
        self.out = load.linear(attention, hidden, out_proj=hidden)
        self.mlp_norm = load.layer_norm(f"{name}.layer_norm2", hidden, c["layer_norm_eps"])
        self.up = load.linear(mlp, hidden, c["hidden_act"], fc1=inner)
        self.down = load.linear(mlp, inner, fc2=hidden)


class Siglip:
    def __init__(self, c: Mapping[str, Any], load: Loader, name: str) -> None:
        hidden, patch = c["hidden_size"], c["patch_size"]
        self._kernels = load.kernels
        self._patch = patch
        self._heads = c["num_attention_heads"]
        self.side = c["image_size"] // patch
        embed = f"{name}.embeddings"
        self._embed = load.linear(embed, (3, patch, patch), patch_embedding=hidden)
        self._positions = load.table(f"{embed}.position_embedding.weight", self.side**2, hidden)
        self._layers = [
            _Layer(c, load, f"{name}.encoder.layers.{index}")
            for index in range(c["num_hidden_layers"])
        ]

    def __call__(self, tiles: Tensor, position_ids: Tensor) -> Tensor:
        """Normalised [tiles, height, width, 3] -> [tiles * patches, hidden], before any norm."""
        count, side, patch = len(tiles), self.side, self._patch
        rows = count * side**2
        patches = tiles[:, : side * patch, : side * patch].reshape(-1, side, patch, side, patch, 3)
        patches = patches.permute(0, 1, 3, 5, 2, 4).reshape(rows, -1)
        x = self._embed(patches, self._positions.index_select(0, position_ids.repeat(count)))
        starts = torch.arange(0, rows + 1, side**2, dtype=torch.int32, device=x.device)

        for layer in self._layers:
            q, k, v = layer.qkv(layer.attention_norm(x)).view(rows, 3, self._heads, -1).unbind(1)
            attended = self._kernels.varlen_attention(q, k, v, starts, side**2, q.shape[2] ** -0.5)
            x = layer.out(attended.view(rows, -1), x)
            x = layer.down(layer.up(layer.mlp_norm(x)), x)
        return x
