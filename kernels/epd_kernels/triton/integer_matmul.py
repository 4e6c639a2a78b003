"""The linear layer of a `W8A8Weight`, on integer tensor cores.

One kernel rotates each row and rounds it to bytes, and a second multiplies. A row's largest
magnitude and a sum of integers are the same in any order, so no tile or instruction moves a bit.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels import ops
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, grain
from epd_kernels.triton.matmul import finish
from epd_kernels.triton.tiles import tiles_for
from epd_kernels.triton.weights import arrange

_ROTATION = tl.constexpr(ops.ROTATION)
_STAGES = tl.constexpr(ops.ROTATION.bit_length() - 1)
_CHUNK = tl.constexpr(1024)  # inputs that are rotated at once
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_FEATURES, _TOKENS, _STEP = (tl.constexpr(128) for _ in range(3))


@triton.jit
def _rotated(row: tl.tensor, columns: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """A chunk of a row, as `quantization.rotate` computes it."""
    x = tl.load(row + columns, mask=columns < inputs, other=0.0).to(tl.float32)
    for _ in tl.static_range(_STAGES):
        first, second = tl.split(tl.reshape(x, (_CHUNK // _ROTATION, _ROTATION // 2, 2)))
        x = tl.reshape(tl.permute(tl.join(first + second, first - second), (0, 2, 1)), (_CHUNK,))
    return x


@triton.jit(do_not_specialize=["x_stride", "input_grains", "steps"])
def round_rows_kernel(
    x: tl.tensor,  # [tokens, inputs]
    rounded: tl.tensor,  # int8 [tokens, steps * _STEP]
    scales: tl.tensor,  # float32 [tokens]
    x_stride: tl.int32,
    input_grains: tl.int32,
    steps: tl.int32,
    GRAIN: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, inputs, width = x + token * x_stride * GRAIN, input_grains * GRAIN, steps * _STEP
    # Compared as integers, NaN is the largest magnitude, where `tl.max` would pass over it.
    magnitudes = tl.full((_CHUNK,), 0, tl.int32)
    for start in range(0, width, _CHUNK):
        bits = _rotated(row, start + tl.arange(0, _CHUNK), inputs).to(tl.int32, bitcast=True)
        magnitudes = tl.maximum(magnitudes, bits & 0x7FFFFFFF)
    largest = tl.max(magnitudes, 0).to(tl.float32, bitcast=True)
    scale = tl.maximum(largest * (1 / 127), _TINY) + (largest - largest)
    tl.store(scales + token, scale)

    inverse = tl.div_rn(tl.full((), 1.0, tl.float32), scale)
    for start in range(0, width, _CHUNK):
        columns = start + tl.arange(0, _CHUNK)
        # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
        bits = (_rotated(row, columns, inputs) * inverse + 12582912.0).to(tl.int32, bitcast=True)
        tl.store(rounded + token * width + columns, bits.to(tl.int8), mask=columns < width)


@triton.jit(
    do_not_specialize=[
        "tokens",
        "steps",
        "feature_tiles",
        "output_grains",
        "residual_stride",
        "add_residual",
    ]
)
def integer_matmul_kernel(
    x: tl.tensor,  # int8 [tokens, steps * _STEP]
    x_scales: tl.tensor,  # float32 [tokens]
    weight: tl.tensor,  # int8 [steps, features, _STEP]
    scales: tl.tensor,  # float32 [features]
    bias: tl.tensor,  # float32 [features]
    residual: tl.tensor,  # [tokens, outputs]
    out: tl.tensor,  # [tokens, outputs]
    tokens: tl.int32,
    steps: tl.int32,
    feature_tiles: tl.int32,
    output_grains: tl.int32,
    residual_stride: tl.int32,
    add_residual: tl.int32,
    GRAIN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    # A tower's weight fits in L2, so programs that run together share their tokens.
    feature_tile = tl.program_id(0) % feature_tiles
    first_token = tl.program_id(0) // feature_tiles * _TOKENS
    rows, step = tl.arange(0, _TOKENS), tl.arange(0, _STEP)[None, :]
    present = rows < tokens - first_token
    first_token = first_token.to(tl.int64)
    features = feature_tile * _FEATURES + tl.arange(0, _FEATURES)

    x += first_token * steps * _STEP
    x_offsets, weight_offsets = (
        rows[:, None] * steps * _STEP + step,
        features[:, None] * _STEP + step,
    )
    sums = tl.full((_FEATURES, _TOKENS), 0, tl.int32)
    for _ in range(steps):
        x_tile = tl.load(x + x_offsets, mask=present[:, None], other=0)
        sums = tl.dot(tl.load(weight + weight_offsets), tl.trans(x_tile), sums, out_dtype=tl.int32)
        x += _STEP
        weight += feature_tiles * _FEATURES * _STEP

    acc = sums.to(tl.float32) * tl.load(x_scales + first_token + rows, mask=present)[None, :]
    acc = acc * tl.load(scales + features)[:, None] + tl.load(bias + features)[:, None]
    y = finish(acc, out.dtype.element_ty, ACTIVATION, GATED)

    outputs = output_grains * GRAIN
    columns = (feature_tile * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    mask = present[:, None] & (columns < outputs)
    if add_residual:
        origin = residual + first_token * residual_stride * GRAIN
        skip = tl.load(origin + (rows[:, None] * residual_stride * GRAIN + columns), mask=mask)
        y = (y.to(tl.float32) + skip.to(tl.float32)).to(y.dtype)
    tl.store(out + first_token * outputs + (rows[:, None] * outputs + columns), y, mask=mask)


class IntegerLinear:
    def __init__(
        self,
        launch: Launcher,
        weight: ops.W8A8Weight,
        bias: Tensor | None,
        activation: ops.Activation | None,
        *,
        gated: bool,
        out_dtype: torch.dtype,
    ) -> None:
        tiles = tiles_for(launch.capability, torch.bfloat16)

        def arranged(rows: Tensor) -> Tensor:
            rows = arrange(rows.to(launch.device), tiles, gated=gated)
            return F.pad(rows, (0, 0, 0, -len(rows) % _FEATURES.value))

        values = F.pad(arranged(weight.values), (0, -weight.values.shape[1] % _STEP.value))
        self._values = values.unflatten(1, (-1, _STEP.value)).transpose(0, 1).contiguous()
        self._scales = arranged(weight.scales[:, None])
        bias = torch.zeros_like(weight.scales) if bias is None else bias.float()
        self._bias = arranged(bias[:, None])
        self._launch, self._activation, self._gated = launch, activation, gated
        self._inputs, self._outputs = weight.inputs, len(weight.values) // (2 if gated else 1)
        self._out_dtype = out_dtype

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (tokens, inputs), (steps, features, step) = x.shape, self._values.shape
        if inputs != self._inputs:
            raise ValueError(f"this layer takes {self._inputs} inputs, not {inputs}")
        rounded = x.new_empty((tokens, steps * step), dtype=torch.int8)
        scales = x.new_empty(tokens, dtype=torch.float32)
        x, (x_stride,) = aligned(x)
        self._launch(
            round_rows_kernel,
            (tokens,),
            x,
            rounded,
            scales,
            x_stride,
            inputs // grain(inputs),
            steps,
            GRAIN=grain(inputs),
            num_warps=4,
        )
        out = x.new_empty((tokens, self._outputs), dtype=self._out_dtype)
        skip, (skip_stride,) = (out, (0,)) if residual is None else aligned(residual)
        feature_tiles = features // _FEATURES.value
        self._launch(
            integer_matmul_kernel,
            (feature_tiles * ceil_div(tokens, _TOKENS.value),),
            rounded,
            scales,
            self._values,
            self._scales,
            self._bias,
            skip,
            out,
            tokens,
            steps,
            feature_tiles,
            self._outputs // grain(self._outputs),
            skip_stride,
            int(residual is not None),
            GRAIN=grain(self._outputs),
            ACTIVATION=self._activation,
            GATED=self._gated,
            num_warps=8,
            num_stages=3,
        )
        return out
