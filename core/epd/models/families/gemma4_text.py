"""Gemma 4's language model: sliding and global layers, whose heads differ in size."""

from collections.abc import Mapping
from typing import Any

from epd.errors import StartupError
from epd.models.families.text import rope_scaling
from epd.models.language import DecoderConfig, GemmaEndsConfig, LayerConfig
from epd.models.layers import (
    ExpertsConfig,
    GemmaAttentionConfig,
    GemmaFeedForwardConfig,
    MlpConfig,
    RopeConfig,
)

LONGEST_SPAN = 1120
"""The most tokens that the processor gives a picture or a frame."""

_MEDIA_TOKENS = ("image_token_id", "video_token_id", "audio_token_id")


def language(config: Mapping[str, Any]) -> DecoderConfig:
    text = config.get("text_config") or config
    vocabulary, embedding_size = text["vocab_size"], text["hidden_size_per_layer_input"] or 0
    if text["use_bidirectional_attention"] == "all":
        raise StartupError('use_bidirectional_attention: "all" is for a model that writes no text')
    if embedding_size and text["vocab_size_per_layer_input"] != vocabulary:
        raise StartupError("vocab_size_per_layer_input must equal vocab_size")
    mixers = _mixers(text)
    media = (config.get(name) for name in _MEDIA_TOKENS)
    return DecoderConfig(
        vocab_size=vocabulary,
        hidden_size=text["hidden_size"],
        layers=tuple(LayerConfig(m, _feed_forward(text, shares_kv=not m.caches)) for m in mixers),
        norm_eps=text["rms_norm_eps"],
        max_positions=text["max_position_embeddings"],
        tied_embeddings=config["tie_word_embeddings"],
        longest_two_way_span=LONGEST_SPAN if any(m.two_way_spans for m in mixers) else 0,
        ends=GemmaEndsConfig(
            layer_embedding_size=embedding_size,
            logit_cap=text["final_logit_softcapping"],
            media_tokens=tuple(t for t in media if t is not None and t < vocabulary),
            pad_token=text["pad_token_id"] or 0,
        ),
    )


def _mixers(text: Mapping[str, Any]) -> list[GemmaAttentionConfig]:
    """Each of the last layers reads the KV of the last layer of its kind that has its own."""
    kinds = text["layer_types"]
    changes = {int(layer): own for layer, own in (text.get("per_layer_config") or {}).items()}
    storing = kinds[: len(kinds) - text["num_kv_shared_layers"]]
    last_storing = {kind: layer for layer, kind in enumerate(storing)}
    if set(kinds) != set(storing):
        raise StartupError("num_kv_shared_layers leaves a kind of layer without keys and values")
    ropes: dict[tuple[str, int], RopeConfig] = {}

    def mixer(layer: int, kind: str) -> GemmaAttentionConfig:
        own, slides = {**text, **changes.get(layer, {})}, kind == "sliding_attention"
        scaling, _ = rope_scaling(text["rope_parameters"][kind], text["max_position_embeddings"])
        dim = own["head_dim"]
        return GemmaAttentionConfig(
            own["num_attention_heads"],
            own["num_key_value_heads"],
            dim,
            ropes.setdefault((kind, dim), RopeConfig(scaling, dim)),
            window=text["sliding_window"] if slides else None,
            two_way_spans=slides and text["use_bidirectional_attention"] == "vision",
            keys_as_values=text["attention_k_eq_v"] and not slides,
            kv_layer=None if layer < len(storing) else last_storing[kind],
        )

    return [mixer(layer, kind) for layer, kind in enumerate(kinds)]


def _feed_forward(text: Mapping[str, Any], *, shares_kv: bool) -> GemmaFeedForwardConfig:
    activation, experts = text["hidden_activation"], None
    if text["enable_moe_block"]:
        expert = MlpConfig(text["moe_intermediate_size"], activation)
        experts = ExpertsConfig(text["num_experts"], text["top_k_experts"], expert)
    inner = text["intermediate_size"] * (2 if shares_kv and text["use_double_wide_mlp"] else 1)
    embedding_size = text["hidden_size_per_layer_input"] or 0
    return GemmaFeedForwardConfig(MlpConfig(inner, activation), experts, embedding_size)
