"""`ops.Kernels` on the C extension."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from epd_kernels.cpu import _native, checks
from epd_kernels.cpu.integer_linear import IntegerLinear
from epd_kernels.cpu.layers import PackedExperts, PackedLinear, Resources, RowNorm
from epd_kernels.cpu.memory import ResultCache, WeightArena
from epd_kernels.cpu.runtime import Recording, Runtime
from epd_kernels.ops import (
    MAX_TOP_LOGPROBS,
    Activation,
    DeltaGates,
    Logprobs,
    PagedBatch,
    PenaltyBatch,
    Plans,
    Routing,
    SamplingBatch,
    StateBatch,
    W8A8Weight,
    Weight,
)

_RUN = 16  # positions that attention keeps side by side


class CpuKernels:
    """`threads` counts the calling thread. `instruction_set` changes speed, and never bits."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    exact = True
    numerics_version = 1
    device_class = "cpu"
    key_lanes = 16

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or _native.instruction_sets()[0]
        self._runtime = Runtime(threads, self.instruction_set)
        self._resources = Resources(self._runtime, WeightArena(), ResultCache())
        self._empty = self._resources.results.empty

    def record(self, compute: Callable[[], Tensor]) -> Recording:
        """Run `compute`, and keep its calls, to repeat them on its inputs' later values."""
        return self._runtime.record(compute)

    def call_out(self, call: Callable[[], None]) -> None:
        """Make a call that writes tensors in place. A recording repeats it, whatever it does."""
        self._runtime.call_out(call)

    def linear(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        float32_output: bool = False,
    ) -> PackedLinear | IntegerLinear:
        return self._linear(weight, bias, activation, gated=False)

    def gated_linear(
        self, weight: Weight, bias: Tensor | None, activation: Activation
    ) -> PackedLinear | IntegerLinear:
        return self._linear(weight, bias, activation, gated=True)

    def _linear(
        self, weight: Weight, bias: Tensor | None, activation: Activation | None, *, gated: bool
    ) -> PackedLinear | IntegerLinear:
        if isinstance(weight, W8A8Weight):
            return IntegerLinear(self._resources, weight, bias, activation, gated=gated)
        return PackedLinear(self._resources, weight, bias, activation, gated=gated)

    def grouped_linear(
        self, weights: Sequence[Weight], gate_activation: Activation | None = None
    ) -> PackedExperts:
        return PackedExperts(self._resources, weights, gate_activation)

    def route(self, logits: Tensor, k: int, *, renormalise: bool) -> Routing:
        rows, experts = checks.sizes("logits", logits, 2)
        if not 0 < k <= experts:
            raise ValueError(f"cannot choose {k} of {experts} experts")
        out = Routing(logits.new_empty(rows, k, dtype=torch.int32), self._empty(rows, k))
        self._runtime.run(
            _native.route,
            rows,
            experts,
            *checks.matrix("logits", logits, rows, experts),
            k,
            renormalise,
            out.experts.data_ptr(),
            out.weights.data_ptr(),
        )
        return out

    def combine(self, outputs: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, k, width = checks.sizes("outputs", outputs, 3)
        out = self._empty(rows, width)
        self._runtime.run(
            _native.combine,
            rows,
            k,
            width,
            *checks.heads("outputs", outputs, rows, k, width),
            *checks.matrix("weights", weights, rows, k),
            *checks.residual(residual, rows, width),
            out.data_ptr(),
        )
        return out

    def activate(self, x: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        shape = checks.sizes("x", x, 3)
        out = self._empty(*shape)
        self._runtime.run(
            _native.activate,
            checks.activation(activation),
            *shape,
            *checks.heads("x", x, *shape),
            *((0, 0, 0) if factor is None else checks.heads("factor", factor, *shape)),
            out.data_ptr(),
        )
        return out

    def rms_norm(self, weight: Tensor, eps: float) -> RowNorm:
        return RowNorm(self._resources, weight, None, eps)

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> RowNorm:
        return RowNorm(self._resources, weight, bias, eps)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        tokens, heads, dim = checks.sizes("x", x, 3)
        checks.head_dim(dim)
        out = self._empty(tokens, heads, dim)
        self._runtime.run(
            _native.rope,
            tokens,
            heads,
            dim,
            *checks.heads("x", x, tokens, heads, dim),
            *checks.rotation(cos, sin, tokens, dim),
            out.data_ptr(),
        )
        return out

    def rope_write_kv(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, pool: Tensor, slots: Tensor
    ) -> Tensor:
        tokens, heads, dim = checks.sizes("q", q, 3)
        pages = checks.pool(pool, heads, dim)
        kv_heads = pages[3]
        out = self._empty(tokens, heads, dim)
        self._runtime.run(
            _native.rope_write_kv,
            tokens,
            heads,
            *checks.heads("q", q, tokens, heads, dim),
            *checks.heads("k", k, tokens, kv_heads, dim),
            *checks.heads("v", v, tokens, kv_heads, dim),
            *checks.rotation(cos, sin, tokens, dim),
            *pages,
            checks.vector("slots", slots, tokens, torch.int32),
            out.data_ptr(),
        )
        return out

    def paged_attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: PagedBatch,
        scale: float,
        *,
        window: int | None = None,
        last_visible: Tensor | None = None,
        plans: Plans | None = None,
    ) -> Tensor:
        tokens, heads, dim = checks.sizes("q", q, 3)
        if window is not None and window < 1:
            raise ValueError(f"a window must hold at least one position, not {window}")
        if last_visible is not None:
            checks.vector("last_visible", last_visible, tokens, torch.int32)
        sequences, width = checks.sizes("block_tables", batch.block_tables, 2)
        out = self._empty(tokens, heads, dim)
        self._runtime.run(
            _native.paged_attention,
            tokens,
            heads,
            *checks.heads("q", q, tokens, heads, dim),
            *checks.pool(pool, heads, dim),
            sequences,
            checks.vector("query_starts", batch.query_starts, sequences + 1, torch.int32),
            checks.vector("context_lens", batch.context_lens, sequences, torch.int32),
            *checks.matrix("block_tables", batch.block_tables, sequences, width, torch.int32),
            width,
            window or 0,
            checks.address(last_visible),
            scale,
            out.data_ptr(),
        )
        return out

    def varlen_attention(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, max_len: int, scale: float
    ) -> Tensor:
        tokens, heads, dim = checks.sizes("q", q, 3)
        checks.head_dim(dim)
        if heads == 0:
            raise ValueError("q must have at least one head")
        segments = max(starts.numel() - 1, 0)
        workspace = self._empty(heads, tokens // _RUN + segments, 2, _RUN * dim)
        out = self._empty(tokens, heads, dim)
        self._runtime.run(
            _native.varlen_attention,
            tokens,
            heads,
            dim,
            *checks.heads("q", q, tokens, heads, dim),
            *checks.heads("k", k, tokens, heads, dim),
            *checks.heads("v", v, tokens, heads, dim),
            segments,
            checks.vector("starts", starts, segments + 1, torch.int32),
            scale,
            workspace.data_ptr(),
            out.data_ptr(),
        )
        return out

    def causal_conv(self, x: Tensor, taps: Tensor, states: Tensor, batch: StateBatch) -> Tensor:
        tokens, channels = checks.sizes("x", x, 2)
        count = checks.sizes("taps", taps, 2)[0]
        if not 2 <= count <= checks.MAX_TAPS:
            raise ValueError(f"there must be 2 to {checks.MAX_TAPS} taps, not {count}")
        out = self._empty(tokens, channels)
        self._runtime.run(
            _native.causal_conv,
            *checks.states(states, (count - 1, channels), batch, tokens),
            channels,
            count,
            *checks.matrix("x", x, tokens, channels),
            *checks.matrix("taps", taps, count, channels),
            out.data_ptr(),
        )
        return out

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: DeltaGates, states: Tensor, batch: StateBatch
    ) -> Tensor:
        tokens, key_heads, key_dim = checks.sizes("q", q, 3)
        _, heads, dim = checks.sizes("v", v, 3)
        checks.delta_heads(key_heads, key_dim, heads, dim)
        workspace = self._empty(tokens, 2, key_heads * key_dim + heads)
        out = self._empty(tokens, heads, dim)
        self._runtime.run(
            _native.delta_rule,
            *checks.states(states, (heads, key_dim, dim), batch, tokens),
            key_heads,
            key_dim,
            heads,
            dim,
            *checks.heads("q", q, tokens, key_heads, key_dim),
            *checks.heads("k", k, tokens, key_heads, key_dim),
            *checks.heads("v", v, tokens, heads, dim),
            *checks.matrix("decay", gates.decay, tokens, heads),
            *checks.matrix("strength", gates.strength, tokens, heads),
            checks.vector("rates", gates.rates, heads, torch.float32),
            checks.vector("decay_bias", gates.decay_bias, heads, torch.float32),
            workspace.data_ptr(),
            out.data_ptr(),
        )
        return out

    def penalise(self, logits: Tensor, batch: PenaltyBatch) -> Tensor:
        rows, vocabulary = _logits_shape(logits)
        sequences = checks.sizes("counts", batch.counts, 2)[0]
        out = self._empty(rows, vocabulary)
        self._runtime.run(
            _native.penalise,
            rows,
            vocabulary,
            *checks.matrix("logits", logits, rows, vocabulary),
            sequences,
            *checks.matrix("counts", batch.counts, sequences, vocabulary, torch.int32),
            checks.vector("count_rows", batch.count_rows, rows, torch.int32),
            checks.vector("repetition", batch.repetition, rows, torch.float32),
            checks.vector("frequency", batch.frequency, rows, torch.float64),
            checks.vector("presence", batch.presence, rows, torch.float64),
            out.data_ptr(),
        )
        return out

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        rows, vocabulary = _logits_shape(logits)
        out = logits.new_empty(rows, dtype=torch.int32)
        self._runtime.run(
            _native.sample,
            rows,
            vocabulary,
            *checks.matrix("logits", logits, rows, vocabulary),
            checks.vector("temperature", batch.temperature, rows, torch.float32),
            checks.vector("top_k", batch.top_k, rows, torch.int32),
            checks.vector("top_p", batch.top_p, rows, torch.float32),
            checks.vector("min_p", batch.min_p, rows, torch.float32),
            checks.vector("noise_keys", batch.noise_keys, rows, torch.int64),
            out.data_ptr(),
        )
        return out

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        rows, vocabulary = _logits_shape(logits)
        if not 0 <= top <= MAX_TOP_LOGPROBS:
            raise ValueError(f"top must be from 0 to {MAX_TOP_LOGPROBS}, not {top}")
        top = min(top, vocabulary)
        ids = logits.new_empty(rows, top, dtype=torch.int32)
        out = Logprobs(self._empty(rows), ids, self._empty(rows, top))
        self._runtime.run(
            _native.logprobs,
            rows,
            vocabulary,
            *checks.matrix("logits", logits, rows, vocabulary),
            checks.vector("tokens", tokens, rows, torch.int32),
            top,
            out.chosen.data_ptr(),
            out.top_ids.data_ptr(),
            out.top.data_ptr(),
        )
        return out


def _logits_shape(logits: Tensor) -> tuple[int, int]:
    rows, vocabulary = checks.sizes("logits", logits, 2)
    if vocabulary == 0:
        raise ValueError("logits must have at least one column")
    return rows, vocabulary
