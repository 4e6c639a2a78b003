"""The C extension. It trusts its addresses and strides, which `checks` provides.

Strides count elements, and an absent tensor has address 0. Some arguments are several integers:

    matrix  address, row stride
    heads   address, token stride, head stride
    pool    address, block stride, blocks, KV heads, block size, dim
    weight  address, format, inputs, outputs, gated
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
    """weight, source, source format"""

def linear(runtime: Runtime, /, *args: int) -> None:
    """weight, scales, bias, activation, rows, x (a matrix), residual (a matrix), out"""

def norm(runtime: Runtime, /, *args: float) -> None:
    """weight, bias, width, eps, rows, x (a matrix), out"""

def rope(runtime: Runtime, /, *args: int) -> None:
    """tokens, heads, dim, x (heads), cos, sin (matrices), out"""

def rope_write_kv(runtime: Runtime, /, *args: int) -> None:
    """tokens, heads, q, k, v (heads), cos, sin (matrices), pool, slots, out"""

def paged_attention(runtime: Runtime, /, *args: float) -> None:
    """tokens, heads, q, pool, sequences, starts, lengths, tables (a matrix), width, scale, out"""

def varlen_attention(runtime: Runtime, /, *args: float) -> None:
    """tokens, heads, dim, q, k, v (heads), segments, starts, scale, workspace, out"""

def penalise(runtime: Runtime, /, *args: int) -> None:
    """rows, vocabulary, logits (a matrix), sequences, counts (a matrix), count_rows, repetition,
    frequency, presence, out"""

def sample(runtime: Runtime, /, *args: int) -> None:
    """rows, vocabulary, logits (a matrix), temperature, top_k, top_p, min_p, noise_keys, out"""

def logprobs(runtime: Runtime, /, *args: int) -> None:
    """rows, vocabulary, logits (a matrix), tokens, top, chosen, top_ids, top_logprobs"""
