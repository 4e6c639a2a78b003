"""The exact matmul, with bias, activation, gate and residual fused into it.

One program owns an output element and walks K from 0 in steps of a fixed size: K is never split.

The product is computed transposed, as weights times tokens. The weights then fill the side of the
tensor-core instruction that must be 64 long on Hopper, so that a tile of 16 tokens and a tile of
256 use the same instruction.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import Activation
from epd_kernels.triton.arithmetic import INTERPRETED, activate, dot
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, grain
from epd_kernels.triton.tiles import MatmulTile, tiles_for

# A thread holds accumulator rows r and r + 8, so a gate row meets its value row in registers.
_GATE_RUN = tl.constexpr(8)
# Programs that run together share this many tokens, whose rows then stay in L2.
_BAND_TOKENS = tl.constexpr(2048)


@triton.jit(
    do_not_specialize=[
        "tokens",
        "input_grains",
        "output_grains",
        "feature_tiles",
        "x_stride",
        "residual_stride",
        "add_residual",
    ]
)
def matmul_kernel(
    x: tl.tensor,  # [tokens, inputs]
    weight: tl.tensor,  # [inputs / STEP, features, STEP], padded with zeros
    scales: tl.tensor,  # float32 [features], read if the weight is int8
    bias: tl.tensor,  # float32 [features]
    residual: tl.tensor,  # [tokens, outputs]
    out: tl.tensor,  # [tokens, outputs]
    tokens: tl.int32,
    input_grains: tl.int32,
    output_grains: tl.int32,
    feature_tiles: tl.int32,
    x_stride: tl.int32,
    residual_stride: tl.int32,
    add_residual: tl.int32,
    INPUT_GRAIN: tl.constexpr,
    OUTPUT_GRAIN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    BAND: tl.constexpr = _BAND_TOKENS // TOKENS
    band_start = tl.program_id(0) // (BAND * feature_tiles) * BAND
    in_band = tl.program_id(0) % (BAND * feature_tiles)
    band_tiles = tl.minimum((tokens + TOKENS - 1) // TOKENS - band_start, BAND)
    feature_tile = in_band // band_tiles
    first_token = (band_start + in_band % band_tiles) * TOKENS
    rows = tl.arange(0, TOKENS)[:, None]
    present = rows < tokens - first_token
    # Only a tile's origin needs 64 bits, which saves registers.
    first_token = first_token.to(tl.int64)
    features = feature_tile * FEATURES + tl.arange(0, FEATURES)

    inputs = input_grains * INPUT_GRAIN
    step = tl.arange(0, STEP)[None, :]
    x += first_token * x_stride * INPUT_GRAIN
    x_offsets = rows * x_stride * INPUT_GRAIN + step
    weight_offsets = features[:, None] * STEP + step
    acc = tl.full((FEATURES, TOKENS), 0.0, tl.float32)
    for start in range(0, inputs, STEPS * STEP):
        for i in tl.static_range(STEPS):
            k = start + i * STEP
            x_tile = tl.load(x + k + x_offsets, mask=present & (step < inputs - k), other=0.0)
            acc = dot(tl.load(weight + weight_offsets).to(x_tile.dtype), tl.trans(x_tile), acc)
            weight += feature_tiles * (FEATURES * STEP)

    if weight.dtype.element_ty == tl.int8:
        acc *= tl.load(scales + features)[:, None]
    acc += tl.load(bias + features)[:, None]
    if GATED:
        runs = tl.reshape(acc, (FEATURES // (2 * _GATE_RUN), 2, _GATE_RUN, TOKENS))
        gate, value = tl.split(tl.permute(runs, (0, 2, 3, 1)))
        acc = tl.reshape(activate(gate, ACTIVATION) * value, (FEATURES // 2, TOKENS))
    else:
        acc = activate(acc, ACTIVATION)

    # Rounding before the transpose halves what passes through shared memory.
    y = tl.trans(acc.to(out.dtype.element_ty))
    outputs = output_grains * OUTPUT_GRAIN
    columns = (feature_tile * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    mask = present & (columns < outputs)
    if add_residual:
        origin = residual + first_token * residual_stride * OUTPUT_GRAIN
        skip = tl.load(origin + (rows * residual_stride * OUTPUT_GRAIN + columns), mask=mask)
        y = (y.to(tl.float32) + skip.to(tl.float32)).to(y.dtype)
    tl.store(out + first_token * outputs + (rows * outputs + columns), y, mask=mask)


class ExactLinear:
    def __init__(
        self,
        launch: Launcher,
        weight: Tensor,  # on the device, in the activations' `dtype` or in int8
        scales: Tensor | None,  # of an int8 weight
        bias: Tensor | None,
        activation: Activation | None,
        *,
        gated: bool,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
    ) -> None:
        self._launch = launch
        self._activation = activation
        self._gated = gated
        self._out_dtype = out_dtype
        self._outputs = len(weight) // 2 if gated else len(weight)
        self._inputs = weight.shape[1]
        tiles = tiles_for(launch.capability, dtype)
        self._step = tiles.matmul_step
        lean = (
            activation in (None, "silu")
            and scales is None
            and out_dtype != torch.float32
            and grain(self._inputs) == grain(self._outputs) == 8
        )
        self.tiles = [tile for tile in tiles.matmul if lean or not tile.lean]

        bias = weight.new_zeros(len(weight)) if bias is None else bias
        self._bias = self._arrange_features(bias.float()[:, None]).flatten()
        self._scales = self._bias
        if scales is not None:
            self._scales = self._arrange_features(scales[:, None]).flatten()
        stage = self._step * max(tile.steps for tile in self.tiles)
        weight = F.pad(self._arrange_features(weight), (0, -self._inputs % stage))
        # Any tile's step is one contiguous run, and all programs stream through memory together.
        self._weight = weight.unflatten(1, (-1, self._step)).transpose(0, 1).contiguous()

        if not INTERPRETED:
            # Compile every tile now, so that no later row count meets the compiler.
            for tile in self.tiles:
                self.run(weight.new_zeros(1, self._inputs, dtype=dtype), None, tile)

    def _arrange_features(self, rows: Tensor) -> Tensor:
        """Interleave runs of gate and value rows, and pad to a whole number of any tile."""
        if self._gated:
            run = _GATE_RUN.value
            halves = F.pad(rows.unflatten(0, (2, -1)), (0, 0, 0, -self._outputs % run))
            rows = halves.unflatten(1, (-1, run)).transpose(0, 1).flatten(0, 2)
        return F.pad(rows, (0, 0, 0, -len(rows) % max(tile.features for tile in self.tiles)))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.run(x, residual, min(self.tiles, key=lambda tile: self._cost(tile, len(x))))

    def _programs(self, tile: MatmulTile, tokens: int) -> int:
        return ceil_div(tokens, tile.tokens) * (len(self._bias) // tile.features)

    def _cost(self, tile: MatmulTile, tokens: int) -> int:
        """The rows that the busiest multiprocessor loads in each step along K."""
        waves = ceil_div(self._programs(tile, tokens), self._launch.multiprocessors)
        return waves * (tile.features + tile.tokens)

    def run(self, x: Tensor, residual: Tensor | None, tile: MatmulTile) -> Tensor:
        """Multiply with a given tile. Every tile gives the same bits."""
        tokens, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"this layer takes {self._inputs} inputs, not {inputs}")
        out = x.new_empty((tokens, self._outputs), dtype=self._out_dtype)
        x, (x_stride,) = aligned(x)
        skip, (skip_stride,) = (out, [0]) if residual is None else aligned(residual)
        self._launch(
            matmul_kernel,
            (self._programs(tile, tokens),),
            x,
            self._weight,
            self._scales,
            self._bias,
            skip,
            out,
            tokens,
            inputs // grain(inputs),
            self._outputs // grain(self._outputs),
            len(self._bias) // tile.features,
            x_stride,
            skip_stride,
            int(residual is not None),
            INPUT_GRAIN=grain(inputs),
            OUTPUT_GRAIN=grain(self._outputs),
            ACTIVATION=self._activation,
            GATED=self._gated,
            FEATURES=tile.features,
            TOKENS=tile.tokens,
            STEP=self._step,
            STEPS=tile.steps,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out
