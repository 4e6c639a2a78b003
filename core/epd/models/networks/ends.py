"""The two ends of a decoder: from tokens to rows, and from rows to logits."""

from torch import Tensor

from epd.models.language import EndsConfig
from epd.models.networks.layer import DecoderInputs, LayerContext
from epd_kernels.ops import Linear


class Vocabulary:
    """The token table, and the output head, which may be one tensor in the checkpoint."""

    def __init__(self, context: LayerContext, width: int) -> None:
        self._load, weights = context.load, context.load.weights
        self._shape = context.config.vocab_size, width
        table = f"{context.prefix}.embed_tokens.weight"
        heads = ("lm_head.weight", f"{context.prefix.partition('.')[0]}.lm_head.weight")
        head = next((name for name in heads if name in weights), heads[0])
        if context.config.tied_embeddings:  # either may be stored; if both are, each is itself
            head = head if head in weights else table
            table = table if table in weights else head
        self._table, self._head_name = self._load.narrow_table(table, *self._shape), head
        self._dtype = self._load.kernels.dtype

    def look_up(self, tokens: Tensor) -> Tensor:
        return self._table.index_select(0, tokens).to(self._dtype)

    def load_head(self) -> Linear:
        return self._load.output_head(self._head_name, *self._shape)


class Ends:
    def __init__(self, config: EndsConfig, context: LayerContext) -> None:
        self._vocabulary = Vocabulary(context, context.config.hidden_size)
        self._norm = context.norm(f"{context.prefix}.norm")
        self._head = self._vocabulary.load_head()

    def embed(self, step: DecoderInputs) -> Tensor:
        """A new [tokens, hidden] tensor."""
        return self._vocabulary.look_up(step.tokens)

    def layer_embeddings(self, step: DecoderInputs, x: Tensor) -> Tensor | None:
        """`x` has the media's rows in it."""
        return None

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))
