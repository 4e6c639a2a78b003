"""The text models: Llama (which SmolLM2 is too), Qwen2 and Qwen3."""

from collections.abc import Mapping, Sequence
from typing import Any

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.family import Model
from epd.models.language import AttentionConfig, DecoderConfig, LayerConfig, MlpConfig, RopeConfig

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def describe(checkpoint: Checkpoint) -> Model:
    return Model(checkpoint, backbone(checkpoint.config), ("model",))


def backbone(config: Mapping[str, Any]) -> DecoderConfig:
    """The config's language model, on its own or inside a vision-language model."""
    kind = (config.get("text_config") or config)["model_type"]
    if kind not in ("llama", "qwen2", "qwen3"):
        raise StartupError(f"{config['model_type']} on a {kind} language model is not supported")
    return llama_style(config, qk_norm=kind == "qwen3")


def llama_style(
    config: Mapping[str, Any], *, qk_norm: bool = False, mrope_axes: Sequence[int] | None = None
) -> DecoderConfig:
    """Equal layers of full attention and a gated MLP."""
    text = config.get("text_config") or config
    # `sliding_window` alone says nothing: Qwen's configs name a window that is switched off.
    if set(text.get("layer_types") or ()) - {"full_attention"}:
        raise StartupError("the model has sliding-window layers, which are not supported")
    heads, dim = text["num_attention_heads"], head_dim(text)
    scaling, max_positions = _rope_scaling(text)
    if mrope_axes is not None and len(mrope_axes) != dim // 2:
        raise StartupError(f"mrope_section must add up to {dim // 2}, half a head")
    rope = RopeConfig(scaling, dim, tuple(mrope_axes or ()))
    layer = LayerConfig(
        AttentionConfig(heads, text.get("num_key_value_heads") or heads, dim, rope, qk_norm),
        MlpConfig(text["intermediate_size"], text["hidden_act"]),
    )
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        layers=(layer,) * text["num_hidden_layers"],
        norm_eps=text["rms_norm_eps"],
        max_positions=max_positions,
        tied_embeddings=config["tie_word_embeddings"],
        position_axes=3 if mrope_axes else 1,
    )


def head_dim(text: Mapping[str, Any]) -> int:
    return int(text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"])


def _rope_scaling(text: Mapping[str, Any]) -> tuple[Mapping[str, Any], int]:
    """RoPE's parameters, and the positions that they reach."""
    rope, longest = text["rope_parameters"], text["max_position_embeddings"]
    if rope["rope_type"] not in _ROPE_TYPES:
        raise StartupError(
            f"RoPE scaling of type {rope['rope_type']} is not supported. "
            f"Supported types: {', '.join(_ROPE_TYPES)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError("RoPE on part of a head (partial_rotary_factor) is not supported")
    if rope["rope_type"] != "yarn":
        return rope, longest
    # Qwen's cards turn YaRN on by adding it to a config that keeps its old length.
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or longest / original
    return {**rope, "factor": factor}, max(longest, int(original * factor))
