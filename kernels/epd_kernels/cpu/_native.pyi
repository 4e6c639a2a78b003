"""The C extension. It trusts its addresses and strides, which `checks` provides.

Strides count elements, and an absent tensor has address 0. Some arguments are several integers:

    matrix  address, row stride
    heads   address, token stride, head stride
    pool    address, block stride, blocks, KV heads, block size, dim
    weight  address, format, inputs, outputs, gated, span, int8 scales
    states  address, slot stride, slots, tokens, sequences, starts, sources, targets
"""

from typing import NewType

Runtime = NewType("Runtime", object)

def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, the fastest first."""

def create_runtime(threads: int, instruction_set: str, /) -> Runtime: ...
def create_recording() -> Runtime:
    """Stands in for a runtime in any operation but `pack`, and keeps the call for `replay`."""

def replay(runtime: Runtime, recording: Runtime, /) -> None: ...
def fits_bf16(address: int, count: int, /) -> bool: ...
def packed_bytes(*weight: int) -> int: ...
def pack(runtime: Runtime, /, *args: int) -> None:
    """weight, and the source's values, format, scales, zeros and group size"""

def linear(runtime: Runtime, /, *args: int) -> None:
    """weight, bias, activation, rows, x (a matrix), residual (a matrix), out"""

def integer_linear(runtime: Runtime, /, *args: int) -> None:
    """values, column sums, scales, bias, inputs, outputs, gated, activation, rows, x, residual
    (matrices), workspaces for the rounded rows and their scales, out"""

def grouped_linear(runtime: Runtime, /, *args: int) -> None:
    """weights (int64 rows), their number, activation, rows, k, x (heads), experts (matrix), out"""

def route(runtime: Runtime, /, *args: int) -> None:
    """rows, experts, logits (a matrix), k, renormalise, the chosen experts, their weights"""

def combine(runtime: Runtime, /, *args: int) -> None:
    """rows, k, width, outputs (heads), weights, residual (matrices), out"""

def activate(runtime: Runtime, /, *args: int) -> None:
    """activation, rows, heads, dim, x, factor (heads), out"""

def norm(runtime: Runtime, /, *args: float) -> None:
    """weight, bias, width, eps, rows, x (a matrix), out"""

def rope(runtime: Runtime, /, *args: int) -> None:
    """tokens, heads, dim, x (heads), pairs, cos, sin (matrices), out"""

def rope_write_kv(runtime: Runtime, /, *args: int) -> None:
    """tokens, heads, q, k, v (heads), pairs, cos, sin (matrices), pool, slots, out"""

def paged_attention(runtime: Runtime, /, *args: float) -> None:
    """tokens, heads, q, pool, sequences, starts, lengths, tables (a matrix), width, window,
    last_visible, scale, out"""

def varlen_attention(runtime: Runtime, /, *args: float) -> None:
    """tokens, heads, dim, q, k, v (heads), segments, starts, scale, workspace, out"""

def causal_conv(runtime: Runtime, /, *args: int) -> None:
    """states, channels, the number of taps, x, taps (matrices), out"""

def delta_rule(runtime: Runtime, /, *args: int) -> None:
    """states, key heads, key dim, heads, dim, q, k, v (heads), decay, strength (matrices), rates,
    decay_bias, workspace, out"""

def penalise(runtime: Runtime, /, *args: int) -> None:
    """rows, vocabulary, logits (a matrix), sequences, counts (a matrix), count_rows, repetition,
    frequency, presence, out"""

def sample(runtime: Runtime, /, *args: int) -> None:
    """rows, vocabulary, logits (a matrix), temperature, top_k, top_p, min_p, noise_keys, out"""

def logprobs(runtime: Runtime, /, *args: int) -> None:
    """rows, vocabulary, logits (a matrix), tokens, top, chosen, top_ids, top_logprobs"""
