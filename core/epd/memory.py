"""The one estimate of a worker's memory. `epd serve` places workers by it, and each sizes its pool.

Nothing here imports torch, since placement comes before anything is loaded.
"""

import math
from dataclasses import dataclass, field, replace

from epd.errors import InvalidRequest
from epd.models.adapter_sizes import AdapterSizes
from epd.models.adapters import open_adapters
from epd.models.draft import SEQUENCES, STATES, Draft
from epd.models.family import Model
from epd.models.language import DecoderConfig
from epd.models.shards import Shard
from epd.models.weight_sizes import read_sizes, rounded_bytes_each
from epd.roles import Roles
from epd.settings import Compute
from epd.step_memory import CardSteps

HOST_POOL_BYTES = 2 << 30
"""A host's memory is not ours alone, so a pool takes no more unless one sequence needs it."""

LEAST_STATES = 8
"""Recurrent states in the smallest pool: two for each sequence, and some snapshots."""

HOST_STEP_TOKENS, GPU_STEP_TOKENS = 512, 8192
"""The defaults of --max-num-batched-tokens."""

GPU_SEQUENCES, GPU_STEP_PATCHES = 256, 32768
"""The defaults of --max-num-seqs and --max-batched-patches on a card."""

GPU_CONTEXT_BYTES = 768 << 20
"""What a process takes on a card outside PyTorch's allocator: the context, kernels and graphs."""

NCCL_BYTES = 512 << 20
"""What NCCL's buffers add to that in each rank."""

_HOST_RUNTIME_BYTES = 320 << 20
_HOST_STEP_BYTES = 384 << 20

# The allocator rounds each matrix up, and leaves the ends of its segments unused.
_STRANDED_SHARE, _STRANDED_BYTES = 0.005, 144 << 20
_IPC_BUFFERS, _LEAST_IPC_BUFFER_BYTES = 3, 32 << 20

_CPU_WIDEST_GROUP = 128  # inputs; the cpu kernels repeat the scale of a wider one

_LEAST_EMBEDDING_BYTES = 256 << 20
_MOST_EMBEDDING_BYTES = 2 << 30


@dataclass(frozen=True)
class EmbeddingBudget:
    """The host memory that one role may fill with embeddings."""

    capacity_bytes: int
    largest_bytes: int
    """What one request may need. One that needs more than the capacity has it all to itself."""

    @staticmethod
    def of(requested_bytes: int | None, longest_prompt_bytes: int) -> "EmbeddingBudget":
        if requested_bytes is not None:
            return EmbeddingBudget(requested_bytes, requested_bytes)
        # A pooled video's embeddings have nearly four rows for each of its tokens.
        largest = max(4 * longest_prompt_bytes, _LEAST_EMBEDDING_BYTES)
        return EmbeddingBudget(min(largest, _MOST_EMBEDDING_BYTES), largest)

    def charge(self, size_bytes: int, subject: str) -> int:
        """How much of the capacity `subject` takes."""
        if size_bytes > self.largest_bytes:
            raise InvalidRequest(
                f"{subject} needs {size_bytes} bytes of embeddings, more than the "
                f"{self.largest_bytes} of --embedding-cache-bytes"
            )
        return min(size_bytes, self.capacity_bytes)


@dataclass(frozen=True)
class Footprint:
    """What a worker takes of its device."""

    vision_bytes: int  # 0 for a model that reads text only
    language_bytes: int
    kv_bytes_per_token: int
    runtime_bytes: int
    step_bytes: int = 0
    state_bytes: int = 0  # of one snapshot of all recurrent layers
    window_bytes_per_token: int = 0  # in the sliding layers
    window_tokens: int = 0  # the most that those keep of one sequence
    embedding_bytes_per_token: int = 0  # 0 on a card, since embeddings lie in the host's memory
    fixed_pool_bytes: int | None = None
    fixed_embedding_bytes: int | None = None
    host_cache_bytes: int = 0  # of the KV tier. 0 on a card, as for embeddings
    card_steps: CardSteps | None = None
    table_bytes: int = 0  # the part of `language_bytes` that every rank holds whole
    language: DecoderConfig | None = field(default=None, compare=False)
    draft: "Footprint | None" = None  # of --speculative-model, which a worker that decodes holds

    @staticmethod
    def estimate(model: Model, compute: Compute, *, on_gpu: bool) -> "Footprint":
        settings, language = compute.device, model.language
        value_bytes = 2 if on_gpu and settings.dtype != "float32" else 4
        vision_bytes, linear_bytes, tables = _weight_bytes(model, compute, value_bytes, on_gpu)
        step_tokens = compute.engine.max_num_batched_tokens or (
            GPU_STEP_TOKENS if on_gpu else HOST_STEP_TOKENS
        )
        opened = open_adapters(compute.engine.lora_modules, model)
        adapters = AdapterSizes.of(opened, on_gpu=on_gpu)
        tables += adapters.values * value_bytes  # which overstates a rank's part of B
        adapter_step_bytes = 2 * 4 * adapters.widest * step_tokens  # a layer's sums, and a product
        draft = Draft.of(compute)
        return Footprint(
            vision_bytes=math.ceil(max(vision_bytes, 1)) if model.vision else 0,
            language_bytes=math.ceil(linear_bytes + tables),
            kv_bytes_per_token=language.kv_values_per_token * value_bytes,
            runtime_bytes=GPU_CONTEXT_BYTES if on_gpu else _HOST_RUNTIME_BYTES,
            step_bytes=0 if on_gpu else _HOST_STEP_BYTES + adapter_step_bytes,
            state_bytes=language.state_values * 4,
            window_bytes_per_token=language.window_values_per_token * value_bytes,
            window_tokens=window_tokens(language, step_tokens, compute.engine.block_size),
            embedding_bytes_per_token=0 if on_gpu else model.embedding_bytes(1),
            fixed_pool_bytes=compute.engine.kv_cache_memory_bytes,
            fixed_embedding_bytes=compute.embeddings.embedding_cache_bytes,
            host_cache_bytes=0 if on_gpu else compute.engine.kv_host_cache_bytes,
            card_steps=_card_steps(model, compute, value_bytes, adapters) if on_gpu else None,
            table_bytes=math.ceil(tables),
            language=language,
            draft=Footprint.estimate(draft.model, draft.compute, on_gpu=on_gpu) if draft else None,
        )

    def device_bytes(self, roles: Roles, max_model_len: int, ranks: int) -> int:
        """Of each of its cards for a worker of several `ranks`, or of the host that they share."""
        if ranks == 1 or not roles & Roles.LANGUAGE:
            return self.total_bytes(roles, max_model_len)
        sizes = [self.of_rank(Shard(0, ranks)).total_bytes(roles, max_model_len)]
        for rank in range(1, ranks):  # which hold no tower
            follower = self.of_rank(Shard(rank, ranks))
            sizes.append(follower.total_bytes(roles & Roles.LANGUAGE, max_model_len))
        return max(sizes) if self.card_steps else sum(sizes)

    def of_rank(self, shard: Shard) -> "Footprint":
        """Steps take as much as on one device, since their results are gathered whole.

        Only rank 0 holds embeddings, the KV tier and the draft model.
        """
        if (whole := self.language) is None or shard.size == 1:
            return self
        own, hidden = whole.of_rank(shard), whole.hidden_size
        mixers = [sum(layer.mixer.parameters(hidden) for layer in c.layers) for c in (own, whole)]
        linear = whole.parameters - whole.table_parameters
        share = (mixers[0] + (linear - mixers[1]) / shard.size) / linear
        linear_bytes = math.ceil((self.language_bytes - self.table_bytes) * share)
        value_bytes = self.kv_bytes_per_token // whole.kv_values_per_token
        return replace(
            self,
            language_bytes=self.table_bytes + linear_bytes,
            kv_bytes_per_token=own.kv_values_per_token * value_bytes,
            window_bytes_per_token=own.window_values_per_token * value_bytes,
            state_bytes=own.state_values * 4,
            runtime_bytes=self.runtime_bytes + (NCCL_BYTES if self.card_steps else 0),
            embedding_bytes_per_token=0 if shard.rank else self.embedding_bytes_per_token,
            host_cache_bytes=0 if shard.rank else self.host_cache_bytes,
            draft=None if shard.rank else self.draft,
        )

    def total_bytes(self, roles: Roles, max_model_len: int) -> int:
        """With the smallest pool that works."""
        least = max_model_len * self.kv_bytes_per_token + LEAST_STATES * self.state_bytes
        least += min(max_model_len, self.window_tokens) * self.window_bytes_per_token
        pool = self.fixed_pool_bytes or least
        vision = self.vision_bytes if Roles.ENCODER in roles else 0
        language = self.language_bytes + pool if roles & Roles.LANGUAGE else 0
        working = self.working_bytes(roles, max_model_len) + self.card_bytes(roles, max_model_len)
        if self.draft and Roles.DECODE in roles:
            language += self.draft.language_bytes
        return self.runtime_bytes + vision + language + working

    def card_bytes(self, roles: Roles, max_model_len: int) -> int:
        """What a worker on a card takes besides its context, weights and pool, and measures."""
        if self.card_steps is None:
            return 0
        size: float = self.card_steps.bytes_of(roles, max_model_len)
        if Roles.ENCODER in roles:
            size += _STRANDED_BYTES + _STRANDED_SHARE * self.vision_bytes
        if roles & Roles.LANGUAGE:
            size += _STRANDED_BYTES + _STRANDED_SHARE * self.language_bytes
            size += _IPC_BUFFERS * max(_LEAST_IPC_BUFFER_BYTES, self.state_bytes)
            language = self.card_steps.model.language
            rotary_values = sum({cache.head_dim for cache in language.caches})
            size += 4 * rotary_values * (max_model_len + language.spare_positions)
        if self.draft and Roles.DECODE in roles:
            size += self.draft.card_bytes(Roles.DECODE, max_model_len)
        return math.ceil(size) + self._draft_pool_bytes(roles, max_model_len)

    def working_bytes(self, roles: Roles, max_model_len: int) -> int:
        """The part that is taken only once requests come, and that start-up cannot measure."""
        longest_prompt_bytes = max_model_len * self.embedding_bytes_per_token
        budget = EmbeddingBudget.of(self.fixed_embedding_bytes, longest_prompt_bytes)
        holders = len(roles & (Roles.ENCODER | Roles.PREFILL)) if longest_prompt_bytes else 0
        tier_bytes = self.host_cache_bytes if roles & Roles.LANGUAGE else 0
        draft_bytes = 0 if self.card_steps else self._draft_pool_bytes(roles, max_model_len)
        return self.step_bytes + holders * budget.capacity_bytes + tier_bytes + draft_bytes

    def _draft_pool_bytes(self, roles: Roles, max_model_len: int) -> int:
        if not (draft := self.draft) or not draft.language or Roles.DECODE not in roles:
            return 0
        tokens = min(max_model_len, draft.language.max_positions)
        token_bytes = draft.kv_bytes_per_token + draft.window_bytes_per_token
        return tokens * token_bytes + SEQUENCES * STATES * draft.state_bytes


def window_tokens(config: DecoderConfig, step_tokens: int, block_size: int) -> int:
    """A prompt's last window, its present one and a chunk. Each may straddle two more blocks."""
    return 2 * config.window + step_tokens + config.longest_two_way_span + 6 * block_size


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def _card_steps(
    model: Model, compute: Compute, value_bytes: int, adapters: AdapterSizes
) -> CardSteps:
    sequences = compute.engine.max_num_seqs or GPU_SEQUENCES
    tokens = compute.engine.max_num_batched_tokens
    return CardSteps(
        model,
        value_bytes,
        compute.engine.block_size,
        patches=compute.encoder.max_batched_patches or GPU_STEP_PATCHES,
        sequences=min(sequences, tokens or sequences),
        prefill_tokens=tokens or max(GPU_STEP_TOKENS, sequences),
        decode_tokens=tokens or max(GPU_STEP_TOKENS // 4, sequences),
        adapted_outputs=adapters.widest,
    )


def _weight_bytes(
    model: Model, compute: Compute, value_bytes: int, on_gpu: bool
) -> tuple[float, float, float]:
    """The vision tower's, and those of the language model's linear layers and of its tables."""
    settings = compute.device
    cpu_kernels = not on_gpu and settings.kernels in ("auto", "cpu")
    widest_group = _CPU_WIDEST_GROUP if cpu_kernels else math.inf
    vision, language = read_sizes(model, widest_group)
    vision_each, linear_each = (
        half.stored_bytes_each if cpu_kernels else value_bytes for half in (vision, language)
    )
    if settings.quantization != "none":
        linear_each = rounded_bytes_each(settings.quantization, widest_group)
    rounded = vision.linear_values if compute.encoder.vision_quantization == "int8" else 0
    table_each = min(language.stored_bytes_each, value_bytes)
    # From the config, since files lack a tied head, and may have tensors that are not read.
    tables = model.language.table_parameters
    plain = max(model.language.parameters - tables - language.narrow_values, 0)
    return (
        vision.narrow_bytes + rounded + (vision.plain_values - rounded) * vision_each,
        language.narrow_bytes + plain * linear_each,
        tables * table_each,
    )
