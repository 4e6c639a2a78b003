"""The Llama-style text models: Llama (which SmolLM2 is too), Qwen2, and Qwen3 dense or not."""

from collections.abc import Mapping, Sequence
from typing import Any

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.family import Model
from epd.models.language import DecoderConfig, LayerConfig
from epd.models.layers import AttentionConfig, ExpertsConfig, MlpConfig, RopeConfig

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


def describe(checkpoint: Checkpoint) -> Model:
    return Model(checkpoint, backbone(checkpoint.config), ("model",))


def describe_qwen3_moe(checkpoint: Checkpoint) -> Model:
    if checkpoint.config["use_sliding_window"]:
        raise StartupError("this family's sliding-window layers are not supported")
    language = llama_style(checkpoint.config, qk_norm=True)
    return Model(checkpoint, language, ("model",), reasoning="think")


def backbone(config: Mapping[str, Any]) -> DecoderConfig:
    """The config's language model, on its own or inside a vision-language model."""
    kind = (config.get("text_config") or config)["model_type"]
    if kind not in ("llama", "qwen2", "qwen3"):
        raise StartupError(f"{config['model_type']} on a {kind} language model is not supported")
    return llama_style(config, qk_norm=kind == "qwen3")


def llama_style(
    config: Mapping[str, Any], *, qk_norm: bool = False, mrope_axes: Sequence[int] | None = None
) -> DecoderConfig:
    """Full attention in every layer."""
    text = config.get("text_config") or config
    # `sliding_window` alone says nothing: Qwen's configs name a window that is switched off.
    if set(text.get("layer_types") or ()) - {"full_attention"}:
        raise StartupError("this family's sliding-window layers are not supported")
    heads, dim = text["num_attention_heads"], head_dim(text)
    scaling, max_positions = rope_scaling(text["rope_parameters"], text["max_position_embeddings"])
    if scaling.get("partial_rotary_factor", 1) != 1:
        raise StartupError("this family with a partial_rotary_factor is not supported")
    if mrope_axes is not None and len(mrope_axes) != dim // 2:
        raise StartupError(f"mrope_section must add up to {dim // 2}, half a head")
    rope = RopeConfig(scaling, dim, tuple(mrope_axes or ()))
    attention = AttentionConfig(heads, text.get("num_key_value_heads") or heads, dim, rope, qk_norm)
    layers = range(text["num_hidden_layers"])
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        layers=tuple(LayerConfig(attention, feed_forward(text, layer)) for layer in layers),
        norm_eps=text["rms_norm_eps"],
        max_positions=max_positions,
        tied_embeddings=config["tie_word_embeddings"],
        position_axes=3 if mrope_axes else 1,
    )


def feed_forward(text: Mapping[str, Any], layer: int) -> MlpConfig | ExpertsConfig:
    experts = text.get("num_experts") or text.get("num_local_experts")
    activation, skipped = text["hidden_act"], (layer + 1) % text.get("decoder_sparse_step", 1)
    if not experts or skipped or layer in (text.get("mlp_only_layers") or ()):
        return MlpConfig(text["intermediate_size"], activation)
    shared = text.get("shared_expert_intermediate_size")
    return ExpertsConfig(
        experts,
        text["num_experts_per_tok"],
        MlpConfig(text["moe_intermediate_size"], activation),
        # The other families always renormalise, whatever their config says.
        renormalise=text["model_type"] != "qwen3_moe" or text["norm_topk_prob"],
        shared=MlpConfig(shared, activation) if shared else None,
    )


def head_dim(text: Mapping[str, Any]) -> int:
    return int(text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"])


def rope_scaling(rope: Mapping[str, Any], longest: int) -> tuple[Mapping[str, Any], int]:
    """RoPE's parameters, and the positions that they reach if the config says `longest`."""
    if rope["rope_type"] not in _ROPE_TYPES:
        raise StartupError(
            f"RoPE scaling of type {rope['rope_type']} is not supported. "
            f"Supported types: {', '.join(_ROPE_TYPES)}"
        )
    if rope["rope_type"] != "yarn":
        return rope, longest
    # Qwen's cards turn YaRN on by adding it to a config that keeps its old length.
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or longest / original
    return {**rope, "factor": factor}, max(longest, int(original * factor))
