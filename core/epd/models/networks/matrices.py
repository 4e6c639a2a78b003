"""Reads a linear layer's matrix in the format that its tensors have, and keeps it as narrow.

Nothing here rounds: a matrix stands for exactly the numbers that the checkpoint does. Scales for
activations and for the KV cache stay unread, since neither is ever quantised.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from epd.errors import StartupError
from epd.models.networks.group import take
from epd.models.networks.weights import Weights
from epd.models.shards import Shard, Split
from epd_kernels.ops import GROUP_STEP, Fp8Weight, Int4Weight, Weight

_NIBBLES_PER_WORD = 8
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs is in its word
_SYMMETRIC_ZERO = 8
_FP8_SCALES = ("_scale_inv", "_scale")  # two names for the same factor


@dataclass(frozen=True)
class Matrix:
    weight: Weight
    outputs: int
    columns: Tensor | None = None
    """int64: the input that each column takes, if they are not simply in order."""


def read_matrix(
    weights: Weights, name: str, outputs: int | Split, inputs: tuple[int, ...]
) -> Matrix:
    """`name` is that of the plain tensor, and a convolution has several `inputs`.

    Of a `Split` it reads this rank's rows. Each row gets its own scales, so a cut may go anywhere.
    """
    layer = name.removesuffix(".weight")
    rows = outputs if isinstance(outputs, Split) else Shard().whole(outputs)
    if f"{layer}.qzeros" in weights:
        return _awq(_Parts(layer, weights, weights.raw), rows, inputs[0])
    if matrix := _compressed(_Parts(name, weights, weights.raw), rows, inputs[0]):
        return matrix
    return Matrix(take(weights.tensor(name, rows.total, *inputs).flatten(1), rows), rows.own)


def read_fused(
    weights: Weights, name: str, count: int, rows: Split, inputs: int, *, transposed: bool
) -> list[Matrix]:
    """The matrices of `count` experts, whose tensors are stacked along a first dimension."""

    def turned(tensor: Tensor) -> Tensor:
        return tensor.T if transposed and tensor.dim() == 2 else tensor

    def narrow(expert: int) -> Matrix | None:
        def read(part: str) -> Tensor:
            if weights.shape(part)[:1] != (count,):
                raise StartupError(f"{part} has shape {weights.shape(part)}, for {count} experts")
            return turned(weights.raw(part)[expert])

        return _compressed(_Parts(name, weights, read), rows, inputs)

    if matrices := [matrix for expert in range(count) if (matrix := narrow(expert))]:
        return matrices
    shape = (inputs, rows.total) if transposed else (rows.total, inputs)
    stored = weights.tensor(name, count, *shape)
    return [Matrix(_own(turned(matrix), rows), rows.own) for matrix in stored]


@dataclass(frozen=True)
class _Parts:
    """The tensors of one matrix, by what their names end in."""

    stem: str
    weights: Weights
    read: Callable[[str], Tensor]

    def __contains__(self, end: str) -> bool:
        return self.stem + end in self.weights

    def exactly(self, end: str, dtype: torch.dtype, *shape: int) -> Tensor:
        name = self.stem + end
        if (tensor := self.read(name)).dtype != dtype:
            raise StartupError(f"{name} is stored as {tensor.dtype}, and not as {dtype}")
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {tuple(tensor.shape)}; the config says {shape}")
        return tensor

    def scales(self, end: str) -> Tensor:
        """float32, in two dimensions."""
        name = self.stem + end
        scales = self.read(name)
        if not scales.is_floating_point() or scales.dim() > 2 or not scales.numel():
            raise StartupError(f"{name}, {scales.dtype} of {tuple(scales.shape)}, is not scales")
        if not (scales := scales.float()).isfinite().all():
            raise StartupError(f"{name} holds a scale that is not finite")
        return scales if scales.dim() == 2 else scales.reshape(-1, 1)

    def span(self, length: int, pieces: int, least: int) -> int:
        """How many of `length` rows or columns share each of `pieces` scales."""
        if pieces == 1:
            return length
        span = max(1 << (-(-length // pieces) - 1).bit_length(), least)
        if -(-length // span) != pieces:
            raise StartupError(
                f"{self.stem} has {pieces} scales along a side of {length}, which is not one for "
                f"each group of a power of two, at least {least}"
            )
        return span

    def by_output(self, grid: Tensor, rows: Split) -> Tensor:
        span = self.span(rows.total, len(grid), 1)
        return _own(grid.repeat_interleave(span, dim=0)[: rows.total], rows)


def _own(tensor: Tensor, rows: Split) -> Tensor:
    return take(tensor, rows).contiguous()


def _compressed(parts: _Parts, rows: Split, inputs: int) -> Matrix | None:
    if "_packed" in parts:
        return _packed(parts, rows, inputs)
    return next((_fp8(parts, end, rows, inputs) for end in _FP8_SCALES if end in parts), None)


def _fp8(parts: _Parts, scales_end: str, rows: Split, inputs: int) -> Matrix:
    values = _own(parts.exactly("", torch.float8_e4m3fn, rows.total, inputs), rows)
    # Its two NaNs are the largest signed byte and the largest unsigned one.
    if values.view(torch.int8).max() == 127 or values.view(torch.uint8).max() == 255:
        raise StartupError(f"{parts.stem} holds NaN")
    scales = parts.by_output(parts.scales(scales_end), rows)
    group_size = parts.span(inputs, scales.shape[1], GROUP_STEP)
    return Matrix(Fp8Weight(values, scales, group_size), rows.own)


def _packed(parts: _Parts, rows: Split, inputs: int) -> Matrix:
    """compressed-tensors packs values along the inputs, and zeros along the outputs."""
    stored = parts.exactly("_packed", torch.int32, rows.total, _words(inputs))
    nibbles = _own(stored, rows).view(torch.uint8)
    scales = parts.by_output(parts.scales("_scale"), rows)
    groups = scales.shape[1]
    zeros = torch.full_like(scales, _SYMMETRIC_ZERO, dtype=torch.uint8)
    if "_zero_point" in parts:
        words = parts.exactly("_zero_point", torch.int32, _words(rows.total), groups)
        zeros = _own(_unpack(words.T)[:, : rows.total].T, rows)
    group_size = parts.span(inputs, groups, GROUP_STEP)
    columns = _by_group(parts, inputs, group_size) if "_g_idx" in parts else None
    if columns is not None:
        order = F.pad(columns, (0, -inputs % _NIBBLES_PER_WORD))
        nibbles = _pair(_unpack(nibbles).gather(1, order.expand(rows.own, -1)))
    return _in_whole_words(Int4Weight(nibbles, zeros, scales, group_size), inputs, columns)


def _by_group(parts: _Parts, inputs: int, group_size: int) -> Tensor | None:
    """An order of the inputs in which each group is consecutive, unless it already is."""
    stored = parts.exactly("_g_idx", torch.int32, inputs)
    consecutive = torch.arange(inputs, dtype=torch.int32) // group_size
    if torch.equal(stored, consecutive) or (stored == -1).all():  # -1 is for none assigned
        return None
    groups, columns = stored.sort(stable=True)
    if not torch.equal(groups, consecutive):
        raise StartupError(f"{parts.stem}_g_idx does not put {group_size} inputs in each group")
    return columns


def _awq(parts: _Parts, rows: Split, inputs: int) -> Matrix:
    """AWQ stores everything transposed, and packs along the outputs in an order of its own."""
    if ".g_idx" in parts:
        raise StartupError(f"{parts.stem} is quantised with GPTQ, which is not supported")
    scales = parts.by_output(parts.scales(".scales").T, rows)
    groups, words = scales.shape[1], _words(rows.total)
    places = torch.arange(words * _NIBBLES_PER_WORD).view(words, -1)[:, _AWQ_NIBBLES]
    places = take(
        places.flatten()[: rows.total], rows
    )  # of each output, among a stored row's nibbles
    zeros = _unpack(parts.exactly(".qzeros", torch.int32, groups, words)).T[places].contiguous()

    first, end = rows.runs[0].start // _NIBBLES_PER_WORD, _words(rows.runs[-1].stop)
    stored = parts.exactly(".qweight", torch.int32, inputs, words)[:, first:end]
    places = places - first * _NIBBLES_PER_WORD
    nibbles = _transposed(stored).index_select(0, places).view(torch.uint8)
    weight = Int4Weight(nibbles, zeros, scales, parts.span(inputs, groups, GROUP_STEP))
    return _in_whole_words(weight, inputs, None)


def _transposed(words: Tensor) -> Tensor:
    """Transposes a matrix of nibbles while they stay in words, which is many times as fast.

    Each tile of 8 by 8 swaps its two off-diagonal quarters, and then each quarter does the same.
    """
    spare_rows = words.new_zeros(-len(words) % _NIBBLES_PER_WORD, words.shape[1])
    tiles = torch.cat([words, spare_rows])
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = tiles.view(-1, 2, side, words.shape[1]).unbind(1)
        difference = ((upper >> 4 * side) ^ lower) & mask
        lower ^= difference
        upper ^= difference << 4 * side
    return tiles.view(-1, _NIBBLES_PER_WORD, words.shape[1]).permute(2, 1, 0).flatten(0, 1)


def _in_whole_words(weight: Int4Weight, inputs: int, columns: Tensor | None) -> Matrix:
    """Kernels read a row's last word whole, so its spare nibbles become weights of 0."""
    if spare := -inputs % _NIBBLES_PER_WORD:
        values = _unpack(weight.nibbles)
        values[:, inputs:] = weight.zeros[:, -1:]
        columns = F.pad(torch.arange(inputs) if columns is None else columns, (0, spare))
        group_size = inputs + spare if weight.scales.shape[1] == 1 else weight.group_size
        weight = replace(weight, nibbles=_pair(values), group_size=group_size)
    return Matrix(weight, len(weight.nibbles), columns)


def _pair(values: Tensor) -> Tensor:
    return values[:, 0::2] | (values[:, 1::2] << 4)


def _unpack(words: Tensor) -> Tensor:
    """Each row's nibbles, the lowest of a word first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(len(words), -1)


def _words(nibbles: int) -> int:
    return -(-nibbles // _NIBBLES_PER_WORD)
