"""The text models: Llama (which SmolLM2 is too), Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.family import DecoderConfig, Model


def describe(checkpoint: Checkpoint) -> Model:
    return Model(checkpoint, backbone(checkpoint.config), ("model",))


def backbone(config: Mapping[str, Any]) -> DecoderConfig:
    """The config's language model, on its own or inside a vision-language model."""
    text = config.get("text_config") or config
    kind = text["model_type"]
    if kind not in ("llama", "qwen2", "qwen3"):
        raise StartupError(f"{config['model_type']} on a {kind} language model is not supported")
    tied = config["tie_word_embeddings"]
    return DecoderConfig.read(text, tied_embeddings=tied, qk_norm=kind == "qwen3")
