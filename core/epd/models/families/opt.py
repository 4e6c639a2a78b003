"""OPT, a text model with learned positions."""

from epd.models.checkpoint import Checkpoint
from epd.models.family import Model
from epd.models.language import DecoderConfig, LayerConfig, OptEndsConfig
from epd.models.layers import OptAttentionConfig, OptMlpConfig, OptNorm

_NORM_EPS = 1e-5


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    norm = OptNorm(config["do_layer_norm_before"], config["layer_norm_elementwise_affine"])
    layer = LayerConfig(
        OptAttentionConfig(heads, heads, hidden // heads, norm),
        OptMlpConfig(config["ffn_dim"], config["activation_function"], norm),
    )
    language = DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=hidden,
        layers=(layer,) * config["num_hidden_layers"],
        norm_eps=_NORM_EPS,
        max_positions=config["max_position_embeddings"],
        tied_embeddings=config["tie_word_embeddings"],
        ends=OptEndsConfig(
            embedding_size=config["word_embed_proj_dim"],
            final_norm=norm.before and not config.get("_remove_final_layer_norm"),
            learned_norm=norm.learned,
        ),
    )
    return Model(checkpoint, language, ("model.decoder", "decoder"))
