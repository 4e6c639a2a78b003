"""The operations that every backend provides, and all that model code may compute with.

An exact backend keeps one rule: the order in which an output element is summed depends on
nothing but that element's own row. A row's bits are then the same in any batch, in any chunk of
a prompt and on any number of threads.

Activations are `Kernels.dtype` tensors on `Kernels.device`. Their last dimension is contiguous;
the others may be strided, as the slices of a fused projection are. Results are new, contiguous
tensors. No operation reads a device tensor on the host, so a step can be captured in a graph.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "sigmoid", "tanh"]

BLOCK_SIZES = (16, 32, 64, 128)
"""The tokens per KV block that every backend accepts."""

MAX_TOP_LOGPROBS = 20

GROUP_STEP = 32
"""What the size of a quantised weight's groups is a multiple of."""

ROTATION = 64
"""How many consecutive inputs of a `W8A8Weight` are mixed before they are rounded."""

MAX_W8A8_INPUTS = 1 << 17
"""With more, a sum could overflow 32 bits."""


@dataclass(frozen=True)
class Int8Weight:
    """An output's sum is multiplied by its scale before the bias."""

    values: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs]


@dataclass(frozen=True)
class Fp8Weight:
    """A weight is its value times the scale of its group of consecutive inputs."""

    values: Tensor  # float8_e4m3fn [outputs, inputs], without NaN
    scales: Tensor  # float32 [outputs, groups]
    group_size: int  # a multiple of GROUP_STEP, or all the inputs. The last group may be short


@dataclass(frozen=True)
class Int4Weight:
    """A weight is its nibble minus its group's zero, times its group's scale."""

    nibbles: Tensor  # uint8 [outputs, inputs / 2], an even input's in the low half
    zeros: Tensor  # uint8 [outputs, groups], from 0 to 15
    scales: Tensor  # float32 [outputs, groups]
    group_size: int  # as in Fp8Weight. The number of inputs is a multiple of 8


@dataclass(frozen=True)
class W8A8Weight:
    """Its layer rounds each row of activations to int8 too, and sums the products in int32.

    In float32, a row `r = quantization.rotate(x)` has `scale = max(max(abs(r)) * (1 / 127), tiny)`
    and becomes `round(r * (1 / scale))`, with ties to even. An output is then
    `sum * scale * scales[output] + bias`, from left to right. If `r` is not finite, all of that
    row's outputs are NaN. Experts cannot have this format.
    """

    values: Tensor  # int8 [outputs, inputs rounded up to ROTATION], for rotated inputs
    scales: Tensor  # float32 [outputs]
    inputs: int

    def __post_init__(self) -> None:
        if not 0 < self.inputs <= MAX_W8A8_INPUTS:
            raise ValueError(f"a W8A8 weight has 1 to {MAX_W8A8_INPUTS} inputs, not {self.inputs}")


Weight = Tensor | Int8Weight | Fp8Weight | Int4Weight | W8A8Weight
"""A linear layer's matrix. A quantised one stays narrow in memory.

All but a `W8A8Weight` are widened as they are read, and activations keep their type with them.
"""


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """Where the sequences of a ragged batch are, among the query rows and in the KV pool.

    A sequence's queries are its last tokens: query `i` of `n` attends to the positions up to and
    including `context_len - n + i`. Every row belongs to a sequence. A table's entries past
    the context, or wholly before the first query's window, are never read.

    So that one graph serves many batches, the two bounds may be larger than the batch needs, and
    it may end in empty sequences, with no query and a context of 0. Neither changes a result.
    """

    query_starts: Tensor  # int32 [sequences + 1], each sequence's first query row
    context_lens: Tensor  # int32 [sequences], tokens in the pool, this step's included
    block_tables: Tensor  # int32 [sequences, blocks]
    max_query_len: int
    max_context_len: int


Plans = dict[Hashable, Any]
"""Where a backend keeps what the layers of one forward pass can share, such as attention's jobs.

Each pass starts with an empty one, a pass that is captured in a graph too: a plan holds what its
batch's tensors said when it was made, and scratch memory that is freed with it.
"""


@dataclass(frozen=True)
class StateBatch:
    """Where the sequences of a ragged batch find a recurrent layer's state, and where it goes.

    States are float32, so a sequence may stop after any token and go on with the same bits. No
    slot is the target of two tokens, or both a source and a target. A pool of states has one
    contiguous state in each slot, and the stride between slots is arbitrary. Like a
    `PagedBatch`, it may end in empty sequences, whose source is -1.
    """

    query_starts: Tensor  # int32 [sequences + 1], each sequence's first row
    sources: Tensor  # int32 [sequences], the slot of the state before that row, or -1 for zeros
    targets: Tensor  # int32 [tokens], the slot for the state after this token, or -1 for none


@dataclass(frozen=True)
class DeltaGates:
    """At each token, how much of a head's state is kept, and how strongly it is corrected.

    `keep = exp(-rates * softplus(decay + decay_bias))` and `beta = sigmoid(strength)`.
    """

    decay: Tensor  # [tokens, heads]
    strength: Tensor  # [tokens, heads]
    rates: Tensor  # float32 [heads]
    decay_bias: Tensor  # float32 [heads]


@dataclass(frozen=True)
class Routing:
    """The experts that each row goes to."""

    experts: Tensor  # int32 [rows, k], ascending within a row
    weights: Tensor  # float32 [rows, k]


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


class GroupedLinear(Protocol):
    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        """Map each `x[row, i]` by the weight number `experts[row, i]`, to [rows, k, outputs].

        `x` is [rows, k, inputs], with a stride of 0 along k if a row's experts share their input.
        """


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

    @property
    def key_lanes(self) -> int:
        """One head's keys lie in a KV block as [block_size / key_lanes, dim, key_lanes]."""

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

    def grouped_linear(
        self, weights: Sequence[Weight], gate_activation: Activation | None = None
    ) -> GroupedLinear:
        """A `linear` without a bias for each expert, or with `gate_activation` a `gated_linear`.

        The weights have one shape, format and group size.
        """

    def route(self, logits: Tensor, k: int, *, renormalise: bool) -> Routing:
        """The `k` largest of each row of float32 `logits` [rows, experts], ties to the lower.

        The weights are their softmax over all experts or, to `renormalise`, over the chosen ones.
        Whatever a row holds, NaN included, its experts are distinct and exist.
        """

    def combine(self, outputs: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
        """Sum `outputs` [rows, k, width] times float32 `weights` [rows, k], in the order of k.

        `residual` [rows, width] is added last.
        """

    def activate(self, x: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        """`activation(x) * factor`, both [rows, heads, dim]. `x` may be float32, and keeps it."""

    def rms_norm(self, weight: Tensor, eps: float) -> Norm: ...

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm: ...

    def rope(
        self,
        x: Tensor,  # [tokens, heads, dim]
        cos: Tensor,  # float32 [tokens, pairs]
        sin: Tensor,  # float32 [tokens, pairs]
    ) -> Tensor:
        """Rotate each element i of `x` below `pairs` with element i + `pairs`.

        The rest of a head is copied, so `pairs` may be anything from 0 to dim / 2.
        """

    def rope_write_kv(
        self,
        q: Tensor,  # [tokens, heads, dim]
        k: Tensor,  # [tokens, kv_heads, dim]
        v: Tensor,  # [tokens, kv_heads, dim]
        cos: Tensor,  # float32 [tokens, pairs]
        sin: Tensor,  # float32 [tokens, pairs]
        pool: Tensor,  # [blocks, 2, kv_heads, block_size, dim]
        slots: Tensor,  # int32 [tokens], block * block_size + row
    ) -> Tensor:
        """Rotate `q` and `k` as `rope` does, store `k` and `v`, return `q`.

        `pool` is one layer's view of the KV pool: each block is contiguous, and the stride
        between blocks is arbitrary. Within one head's [block_size, dim] page, values lie in that
        order, and keys as `key_lanes` says.
        """

    def paged_attention(
        self,
        q: Tensor,  # [tokens, heads, dim], with dim up to 512
        pool: Tensor,
        batch: PagedBatch,
        scale: float,
        *,
        window: int | None = None,
        last_visible: Tensor | None = None,  # int32 [tokens]
        plans: Plans | None = None,
    ) -> Tensor:
        """Causal attention of `q` over the pool, for prefill and decode.

        A query at position p sees from `p - window + 1` to its `last_visible`, which is at least p,
        is within the context, and never falls along a sequence. The defaults are 0 and p.
        A layer passes `last_visible` always or never, so that warm-up compiles all that it runs.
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

    def causal_conv(
        self,
        x: Tensor,  # [tokens, channels]
        taps: Tensor,  # float32 [taps, channels], the oldest input's first; 2 to 8 taps
        states: Tensor,  # float32 [slots, taps - 1, channels], the last inputs, the oldest first
        batch: StateBatch,
    ) -> Tensor:
        """SiLU of a depthwise convolution over each sequence's latest inputs."""

    def delta_rule(
        self,
        q: Tensor,  # [tokens, key_heads, key_dim], as is k. Neighbouring heads share a key head
        k: Tensor,
        v: Tensor,  # [tokens, heads, dim]. Both sizes are multiples of 16, up to 256
        gates: DeltaGates,
        states: Tensor,  # float32 [slots, heads, key_dim, dim], in the backend's own order
        batch: StateBatch,
    ) -> Tensor:
        """The gated delta rule, [tokens, heads, dim], by its recurrence and in float32.

        `q` and `k` are first divided by `sqrt(sum of squares + 1e-6)`, and `q` by `sqrt(key_dim)`.
        At each token `S *= keep`, then `S += outer(k, beta * (v - k @ S))`. Its output is `q @ S`.
        """

    def penalise(self, logits: Tensor, batch: PenaltyBatch) -> Tensor:
        """A copy of float32 `logits` [rows, vocabulary], with the penalties applied."""

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Pick a token, int32 [rows], from each row of float32 `logits` [rows, vocabulary].

        The token is within the vocabulary whatever the row holds, NaN included.
        """

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        """The log-softmax at `tokens`, and its `top` (0 to `MAX_TOP_LOGPROBS`) largest entries."""
