"""The operations that every backend provides, and all that model code may compute with.

An exact backend keeps one rule: the order in which an output element is summed depends on
nothing but that element's own row. A row's bits are then the same in any batch, in any chunk of
a prompt and on any number of threads.

Activations are `Kernels.dtype` tensors on `Kernels.device`. Their last dimension is contiguous;
the others may be strided, as the slices of a fused projection are. Results are new, contiguous
tensors. No operation reads a device tensor on the host, so a step can be captured in a graph.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]

BLOCK_SIZES = (16, 32, 64, 128)
"""The tokens per KV block that every backend accepts."""

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Int8Weight:
    """Widened as it is read. An output's sum is multiplied by its scale before the bias."""

    values: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs]


Weight = Tensor | Int8Weight
"""A linear layer's matrix, dense or quantised. Activations keep their type with either."""


@dataclass(frozen=True)
class PagedBatch:
    """Where the sequences of a ragged batch are, among the query rows and in the KV pool.

    A sequence's queries are its last tokens: query `i` of `n` attends to the positions up to and
    including `context_len - n + i`. Each sequence has at least one query. The two bounds may be
    larger than the batch needs, and never change a result.
    """

    query_starts: Tensor  # int32 [sequences + 1], each sequence's first query row
    context_lens: Tensor  # int32 [sequences], tokens in the pool, this step's included
    block_tables: Tensor  # int32 [sequences, blocks]; entries past the context are never read
    max_query_len: int
    max_context_len: int


@dataclass(frozen=True)
class PenaltyBatch:
    """How each row of logits is penalised for the tokens that its sequence has seen.

    A token's count is 1 if it is in the prompt, plus 2 for each of the `n` times that it was
    generated. Where the count is not 0, a positive logit is divided by `repetition` and any other
    is multiplied by it. Then `n * frequency + (n > 0) * presence` is computed in float64, rounded
    to float32 and subtracted.
    """

    counts: Tensor  # int32 [sequences, vocabulary]
    count_rows: Tensor  # int32 [rows], each one's row of `counts`, or -1 for no penalty
    repetition: Tensor  # float32 [rows]
    frequency: Tensor  # float64 [rows]
    presence: Tensor  # float64 [rows]


@dataclass(frozen=True)
class SamplingBatch:
    """How each row of logits is sampled.

    Temperature 0 takes the largest logit. Otherwise the logits are divided by the temperature,
    and three filters keep the tokens at or above a threshold, so equal logits stay or go together:

    1. `top_k`: the k-th largest logit.
    2. `top_p`: the largest logit at which the kept mass reaches `top_p` of what `top_k` left.
    3. `min_p`: the largest logit plus `log(min_p)`.

    The winner has the largest `logit / temperature - log(-log1p(-u))`, with
    `u = min(((splitmix64(noise_key + (token + 1) * 0x9E3779B97F4A7C15) >> 1) + 0.5) / 2**63,
    1 - 2**-24)` in fp32, where `splitmix64` is that generator's output mix. Ties go to the lower
    token id. A logit of minus infinity never wins.
    """

    temperature: Tensor  # float32 [rows]
    top_k: Tensor  # int32 [rows], 0 keeps all
    top_p: Tensor  # float32 [rows], 1 keeps all
    min_p: Tensor  # float32 [rows], 0 keeps all
    noise_keys: Tensor  # int64 [rows], read as unsigned


@dataclass(frozen=True)
class Logprobs:
    """Rows of a log-softmax. The top entries descend, and ties go to the lower token id."""

    chosen: Tensor  # float32 [rows]
    top_ids: Tensor  # int32 [rows, top]
    top: Tensor  # float32 [rows, top]


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Map `x` [rows, inputs] to [rows, outputs], and add `residual` last."""


class Norm(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """Normalise each row of `x` [rows, width]."""


class Kernels(Protocol):
    """One backend on one device.

    The methods that take weights return a layer which owns a copy of them, in the backend's
    layout. Dense weights arrive as stored: float32, float16 or bfloat16, of any width.
    Several threads may call into one backend at once.
    """

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """The type of activations and of the KV pool."""

    @property
    def exact(self) -> bool:
        """Whether this backend keeps the rule at the top of this module."""

    @property
    def numerics_version(self) -> int:
        """Raised by any change that moves a result's bits."""

    @property
    def device_class(self) -> str:
        """Equal on any two devices that give the same bits."""

    def linear(
        self,
        weight: Weight,  # [outputs, inputs]
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        float32_output: bool = False,
    ) -> Linear:
        """`activation(x @ weight.T + bias)`."""

    def gated_linear(
        self,
        weight: Weight,  # [2 * outputs, inputs], the gate's rows and then the value's
        bias: Tensor | None,
        activation: Activation,
    ) -> Linear:
        """`activation(gate(x)) * value(x)`."""

    def rms_norm(self, weight: Tensor, eps: float) -> Norm: ...

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm: ...

    def rope(
        self,
        x: Tensor,  # [tokens, heads, dim]
        cos: Tensor,  # float32 [tokens, dim / 2]
        sin: Tensor,  # float32 [tokens, dim / 2]
    ) -> Tensor:
        """Rotate `x` (element i pairs with i + dim / 2), for vision towers."""

    def rope_write_kv(
        self,
        q: Tensor,  # [tokens, heads, dim]
        k: Tensor,  # [tokens, kv_heads, dim]
        v: Tensor,  # [tokens, kv_heads, dim]
        cos: Tensor,  # float32 [tokens, dim / 2]
        sin: Tensor,  # float32 [tokens, dim / 2]
        pool: Tensor,  # [blocks, 2, kv_heads, block_size, dim]
        slots: Tensor,  # int32 [tokens], block * block_size + row
    ) -> Tensor:
        """Rotate `q` and `k` as `rope` does, store `k` and `v`, return `q`.

        `pool` is one layer's view of the KV pool: each block is contiguous, and the stride
        between blocks is arbitrary. The order of elements within one head's
        [block_size, dim] page is the backend's own.
        """

    def paged_attention(self, q: Tensor, pool: Tensor, batch: PagedBatch, scale: float) -> Tensor:
        """Causal attention of `q` [tokens, heads, dim] over the pool, for prefill and decode.

        Slots past a sequence's context may hold anything, NaN included.
        """

    def varlen_attention(
        self,
        q: Tensor,  # [tokens, heads, dim], as are k and v
        k: Tensor,
        v: Tensor,
        starts: Tensor,  # int32 [segments + 1]
        max_len: int,
        scale: float,
    ) -> Tensor:
        """Attention without a mask within each segment, for vision towers."""

    def penalise(self, logits: Tensor, batch: PenaltyBatch) -> Tensor:
        """A copy of float32 `logits` [rows, vocabulary], with the penalties applied."""

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Pick a token, int32 [rows], from each row of float32 `logits` [rows, vocabulary].

        The token is within the vocabulary whatever the row holds, NaN included.
        """

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        """The log-softmax at `tokens`, and its `top` (0 to `MAX_TOP_LOGPROBS`) largest entries."""
