"""Qwen3.5, dense or with experts: most layers are recurrent, and the tower is Qwen3-VL's."""

from collections.abc import Mapping
from typing import Any

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.families.qwen3_vl import Qwen3Vision, interleaved_axes
from epd.models.families.qwen_vision import LANGUAGE_PREFIXES
from epd.models.families.text import feed_forward, head_dim, rope_scaling
from epd.models.family import Model
from epd.models.language import DecoderConfig, LayerConfig
from epd.models.layers import AttentionConfig, DeltaConfig, MixerConfig, RopeConfig


def describe(checkpoint: Checkpoint) -> Model:
    """A fine-tune that was saved without the tower has the text config alone."""
    config = checkpoint.config
    sees = "vision_config" in config
    return Model(
        checkpoint,
        language(config, mrope=sees),
        LANGUAGE_PREFIXES,
        Qwen3Vision(checkpoint) if sees else None,
        reasoning="think",
        skipped=("mtp.",),
    )


def language(config: Mapping[str, Any], *, mrope: bool) -> DecoderConfig:
    text = config.get("text_config") or config
    scaling, max_positions = rope_scaling(text["rope_parameters"], text["max_position_embeddings"])
    rotated = int(head_dim(text) * scaling.get("partial_rotary_factor", 1))
    axes = interleaved_axes(scaling.get("mrope_section", [11, 11, 10]), rotated // 2)
    mixers: dict[str, MixerConfig] = {
        "full_attention": AttentionConfig(
            text["num_attention_heads"],
            text["num_key_value_heads"],
            head_dim(text),
            RopeConfig(scaling, rotated, axes if mrope else ()),
            qk_norm=True,
            gated=True,
        ),
        "linear_attention": DeltaConfig(
            key_heads=text["linear_num_key_heads"],
            key_dim=text["linear_key_head_dim"],
            heads=text["linear_num_value_heads"],
            head_dim=text["linear_value_head_dim"],
            taps=text["linear_conv_kernel_dim"],
        ),
    }
    kinds = text["layer_types"]
    if "full_attention" not in kinds or set(kinds) - set(mixers):
        raise StartupError(f"layer_types must be {' or '.join(mixers)}, with one of the first")
    if text["hidden_act"] != "silu":  # which the convolution has built in
        raise StartupError(f"Qwen3.5 with the activation {text['hidden_act']!r} is not supported")
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        layers=tuple(LayerConfig(mixers[k], feed_forward(text, n)) for n, k in enumerate(kinds)),
        norm_eps=text["rms_norm_eps"],
        max_positions=max_positions,
        tied_embeddings=config["tie_word_embeddings"],
        position_axes=3 if mrope else 1,
        norm_offset=1.0,
    )
