"""What a worker's steps take on a card, estimated for placement. The worker then measures it.

The factors are upper bounds of what `tests/dry_run` sees, and include the allocator's waste: a
freed block serves only a request that is no larger.
"""

from dataclasses import dataclass

from epd.models.family import Model
from epd.roles import Roles
from epd.scoring import rows_at_a_time

_WASTE = 1.3
_ROWS_PER_TOKEN = 4  # of the hidden size: the embedding, the residual, its norm and its successor
_MEDIA_ROWS_PER_TOKEN = 3  # as uploaded, at a fixed address, and as added to the text's
_LAYER_EMBEDDING_COPIES = 4  # where the tables have a row for each layer too
_LOGITS_PER_SEQUENCE = 7  # float32 rows: the counts for penalties, and a copy for each adjustment
_LOGITS_PER_SCORED_ROW = 4  # float32 rows: the logits, and the copies that cap or rank them
_TABLES_PER_SEQUENCE = 4  # two that stay, and a copy each for a graph and an eager step
_ATTENTION_SCRATCH_BYTES = 64 << 20
_LARGEST_GRAPH_TOKENS = 1024
_GRAPH_RESULT_TOKENS = 12 << 10  # each graph keeps its result


@dataclass(frozen=True)
class CardSteps:
    model: Model
    value_bytes: int
    block_size: int
    patches: int
    sequences: int
    prefill_tokens: int
    decode_tokens: int  # in a worker that decodes, whether or not it prefills too
    adapted_outputs: int = 0  # of the widest layer that a LoRA adapter changes

    def bytes_of(self, roles: Roles, max_model_len: int) -> int:
        """An encoder's and an engine's add up, since they run at the same time."""
        encoder = self._encoder_bytes(max_model_len) if Roles.ENCODER in roles else 0
        decodes = Roles.DECODE in roles
        engine = self._engine_bytes(decodes, max_model_len) if roles & Roles.LANGUAGE else 0
        return encoder + engine

    def _encoder_bytes(self, max_model_len: int) -> int:
        if (vision := self.model.vision) is None:
            return 0
        patches = max(self.patches, vision.patches(vision.largest_shape(max_model_len)))
        tower = self.model.checkpoint.config["vision_config"]
        return patches * vision.step_values_per_patch(tower) * self.value_bytes

    def _engine_bytes(self, decodes: bool, max_model_len: int) -> int:
        language, vision = self.model.language, self.model.vision
        hidden = language.hidden_size
        # A mixer's matrices have the hidden size on one side, and its activations on the other.
        widest = max(
            layer.mixer.parameters(hidden) // hidden + layer.ffn.activations(hidden)
            for layer in language.layers
        )
        per_token = widest + _ROWS_PER_TOKEN * hidden
        beyond_hidden = max(language.table_parameters // language.vocab_size - hidden, 0)
        per_token += _LAYER_EMBEDDING_COPIES * beyond_hidden
        per_token += _MEDIA_ROWS_PER_TOKEN * vision.width if vision else 0
        # Such a layer's sums stay in float32, beside the adapter's product.
        per_token += (4 // self.value_bytes + 1) * self.adapted_outputs
        tokens = self.decode_tokens if decodes else self.prefill_tokens
        in_graphs = min(tokens, _LARGEST_GRAPH_TOKENS)
        values = _WASTE * per_token * (tokens + language.longest_two_way_span + in_graphs)
        values += _GRAPH_RESULT_TOKENS * hidden * (2 if self.adapted_outputs else 1)
        scratch = 2 * _ATTENTION_SCRATCH_BYTES * len(set(language.caches))  # graphs have their own
        logits = _LOGITS_PER_SEQUENCE * self.sequences * language.vocab_size * 4 if decodes else 0
        scored_rows = min(tokens, rows_at_a_time(language.vocab_size))
        logits += _LOGITS_PER_SCORED_ROW * scored_rows * language.vocab_size * 4
        blocks = (2 if language.window else 1) * max_model_len // self.block_size
        tables = _TABLES_PER_SEQUENCE * self.sequences * blocks * 4
        return int(values * self.value_bytes) + scratch + logits + tables
