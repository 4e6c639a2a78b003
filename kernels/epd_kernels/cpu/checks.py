"""Turns tensors into addresses and strides, and refuses any that C would read out of bounds.

A decode step makes hundreds of calls, so each check reads as few attributes as it can.
"""

import torch
from torch import Tensor

from epd_kernels.ops import BLOCK_SIZES, Activation, StateBatch

# These numbers are those of csrc/kernels.h.
MAX_HEAD_DIM = 512
MAX_KEY_DIM = 256
MAX_TAPS = 8
_ACTIVATIONS: dict[Activation | None, int] = {
    None: 0,
    "silu": 1,
    "gelu": 2,
    "gelu_tanh": 3,
    "quick_gelu": 4,
    "relu": 5,
    "sigmoid": 6,
    "tanh": 7,
}


def matrix(
    name: str, x: Tensor, rows: int, width: int, dtype: torch.dtype = torch.float32
) -> tuple[int, int]:
    """The address and row stride of `x` [rows, width]."""
    if x.shape == (rows, width) and x.dtype is dtype and x.is_cpu:
        row_stride, stride = x.stride()
        if stride == 1 or width <= 1:
            return x.data_ptr(), row_stride
    raise _refusal(name, x, dtype, [rows, width])


def residual(x: Tensor | None, rows: int, width: int) -> tuple[int, int]:
    return (0, 0) if x is None else matrix("residual", x, rows, width)


def heads(name: str, x: Tensor, tokens: int, count: int, dim: int) -> tuple[int, int, int]:
    """The address, token stride and head stride of `x` [tokens, count, dim]."""
    if x.shape == (tokens, count, dim) and x.dtype is torch.float32 and x.is_cpu:
        token_stride, head_stride, stride = x.stride()
        if stride == 1 or dim <= 1:
            return x.data_ptr(), token_stride, head_stride
    raise _refusal(name, x, torch.float32, [tokens, count, dim])


def vector(name: str, x: Tensor, length: int, dtype: torch.dtype) -> int:
    """The address of `x` [length]."""
    if x.shape == (length,) and x.dtype is dtype and x.is_cpu and x.is_contiguous():
        return x.data_ptr()
    raise _refusal(name, x, dtype, [length])


def own_vector(name: str, x: Tensor, length: int) -> Tensor:
    """A float32 copy of `x` [length]."""
    owned = x.detach().to(torch.float32, copy=True).contiguous()
    vector(name, owned, length, torch.float32)
    return owned


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def activation(name: Activation | None) -> int:
    if name not in _ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}")
    return _ACTIVATIONS[name]


def sizes(name: str, x: Tensor, rank: int) -> torch.Size:
    shape = x.shape
    if len(shape) != rank:
        raise ValueError(f"{name} must have {rank} dimensions, not shape {list(shape)}")
    return shape


def head_dim(dim: int) -> None:
    if dim % 2 or not 0 < dim <= MAX_HEAD_DIM:
        raise ValueError(f"a head's size must be even and at most {MAX_HEAD_DIM}, not {dim}")


def delta_heads(key_heads: int, key_dim: int, value_heads: int, dim: int) -> None:
    if not 0 < key_heads <= value_heads or value_heads % key_heads:
        raise ValueError(f"{value_heads} heads cannot share {key_heads} key heads")
    if any(size % 16 or not 0 < size <= MAX_KEY_DIM for size in (key_dim, dim)):
        raise ValueError(
            f"a state's sides must be multiples of 16 up to {MAX_KEY_DIM}, not {key_dim} and {dim}"
        )


def rotation(cos: Tensor, sin: Tensor, tokens: int, dim: int) -> tuple[int, ...]:
    """The number of pairs, and `cos` and `sin` as matrices."""
    pairs = sizes("cos", cos, 2)[1]
    if 2 * pairs > dim:
        raise ValueError(f"a head of {dim} does not have {pairs} pairs")
    return pairs, *matrix("cos", cos, tokens, pairs), *matrix("sin", sin, tokens, pairs)


def states(x: Tensor, shape: tuple[int, ...], batch: StateBatch, tokens: int) -> tuple[int, ...]:
    """A pool of states of this `shape` and a batch's use of it, as _native.pyi lists them."""
    slots = sizes("states", x, 1 + len(shape))[0]
    if x.shape[1:] != shape or x.dtype is not torch.float32 or not x.is_cpu:
        raise _refusal("states", x, torch.float32, [slots, *shape])
    if not x[:1].is_contiguous():
        raise ValueError(f"each state must be contiguous; the pool's strides are {x.stride()}")
    (sequences,) = sizes("sources", batch.sources, 1)
    return (
        x.data_ptr(),
        x.stride(0),
        slots,
        tokens,
        sequences,
        vector("query_starts", batch.query_starts, sequences + 1, torch.int32),
        vector("sources", batch.sources, sequences, torch.int32),
        vector("targets", batch.targets, tokens, torch.int32),
    )


def pool(x: Tensor, query_heads: int, dim: int) -> tuple[int, int, int, int, int, int]:
    """The address, block stride, blocks, KV heads, block size and head size of a layer's pool."""
    blocks, two, kv_heads, block_size, pool_dim = sizes("pool", x, 5)
    if two != 2 or pool_dim != dim or x.dtype is not torch.float32 or not x.is_cpu:
        raise _refusal("pool", x, torch.float32, [blocks, 2, kv_heads, block_size, dim])
    head_dim(dim)
    if block_size not in BLOCK_SIZES:
        raise ValueError(f"the block size must be one of {BLOCK_SIZES}, not {block_size}")
    if not 0 < kv_heads <= query_heads or query_heads % kv_heads:
        raise ValueError(f"{query_heads} query heads cannot share {kv_heads} KV heads")
    strides, page = x.stride(), block_size * dim
    head_stride = page if kv_heads > 1 else strides[2]
    if strides[1:] != (kv_heads * page, head_stride, dim, 1):
        raise ValueError(f"each block of the pool must be contiguous; its strides are {strides}")
    return x.data_ptr(), strides[0], blocks, kv_heads, block_size, dim


def _refusal(name: str, x: Tensor, dtype: torch.dtype, shape: list[int]) -> ValueError:
    return ValueError(
        f"{name} must be {dtype} {shape} on the CPU with a contiguous last dimension, "
        f"not {x.dtype} {list(x.shape)} on {x.device} with strides {x.stride()}"
    )
