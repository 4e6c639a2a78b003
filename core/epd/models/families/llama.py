"""Text-only Llama, which SmolLM2 and TinyLlama are too."""

from epd.models.checkpoint import Checkpoint
from epd.models.family import DecoderConfig, Model


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    language = DecoderConfig.read(config, tied_embeddings=config["tie_word_embeddings"])
    return Model(checkpoint, language, language_prefix="model")
