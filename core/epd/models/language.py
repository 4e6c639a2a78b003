"""The language model's config, which every family shares."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from epd.errors import StartupError

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class DecoderConfig:
    """A Llama-style language model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    activation: str
    rope: Mapping[str, Any]
    max_positions: int
    tied_embeddings: bool
    qk_norm: bool = False
    frequency_axes: tuple[int, ...] = ()
    """For M-RoPE, whether each rotary frequency turns with time (0), rows (1) or columns (2)."""
    spare_positions: int = 0
    """How far positions may run ahead of the token count, where they count a video's seconds."""

    @staticmethod
    def read(
        config: Mapping[str, Any], *, tied_embeddings: bool, qk_norm: bool = False
    ) -> "DecoderConfig":
        rope = config["rope_parameters"]
        _check(config, rope)
        heads, longest = config["num_attention_heads"], config["max_position_embeddings"]
        if rope["rope_type"] == "yarn":
            # Qwen's cards turn YaRN on by adding it to a config that keeps its old length.
            original = rope["original_max_position_embeddings"]
            rope = {**rope, "factor": rope.get("factor") or longest / original}
            longest = max(longest, int(original * rope["factor"]))
        return DecoderConfig(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            norm_eps=config["rms_norm_eps"],
            activation=config["hidden_act"],
            rope=rope,
            max_positions=longest,
            tied_embeddings=tied_embeddings,
            qk_norm=qk_norm,
        )

    @property
    def position_axes(self) -> int:
        return 3 if self.frequency_axes else 1

    @property
    def kv_values_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        layer = self.hidden_size * (attention + 3 * self.intermediate_size)
        return self.layers * layer + 2 * self.vocab_size * self.hidden_size


def _check(config: Mapping[str, Any], rope: Mapping[str, Any]) -> None:
    # `sliding_window` alone says nothing: Qwen's configs name a window that is switched off.
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise StartupError("the model has sliding-window layers, which are not supported")
    if rope["rope_type"] not in _ROPE_TYPES:
        raise StartupError(
            f"RoPE scaling of type {rope['rope_type']} is not supported. "
            f"Supported types: {', '.join(_ROPE_TYPES)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError("RoPE on part of a head (partial_rotary_factor) is not supported")
