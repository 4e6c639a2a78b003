"""The exact matmul, with bias, activation, gate and residual fused into it.

One program owns an output element and walks K from 0 in steps of a fixed size: K is never split.

The product is computed transposed, as weights times tokens. The weights then fill the side of the
tensor-core instruction that must be 64 long on Hopper, so that a tile of 16 tokens and a tile of
256 use the same instruction. It is also the side that may come from registers, where narrow
weights are widened.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import Activation
from epd_kernels.triton.arithmetic import INTERPRETED, activate, dot
from epd_kernels.triton.launch import Launcher, aligned, grain
from epd_kernels.triton.tiles import MatmulTile, quickest_tile, tiles_for
from epd_kernels.triton.weights import GATE_RUN, PackedWeights, arrange, widen_fp8, widen_int4

# Programs that run together share this many tokens, whose rows then stay in L2.
_BAND_TOKENS = tl.constexpr(2048)


@triton.jit
def multiply(
    x: tl.tensor,
    x_rows: tl.tensor,  # [tokens, 1], offsets from `x`
    present: tl.tensor,  # [tokens, 1]
    weight: tl.tensor,  # one matrix of `PackedWeights`
    scales: tl.tensor,
    features: tl.tensor,
    all_features: tl.tensor,
    inputs: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The scaled sums of a tile, float32 [features, tokens]."""
    dtype: tl.constexpr = x.dtype.element_ty
    half: tl.constexpr = tl.float16 if dtype == tl.float32 else dtype
    step = tl.arange(0, STEP)[None, :]
    x_offsets = x_rows + step
    weight_offsets = features[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    zeros = tl.full((features.shape[0], x_rows.shape[0]), 0.0, tl.float32)
    acc = zeros
    # Unless the loop names its stages, only the loads that feed a dot run ahead, and no scales.
    for start in tl.range(0, inputs, STEPS * STEP, num_stages=STAGES if GROUP else None):
        for i in tl.static_range(STEPS):
            k = start + i * STEP
            x_tile = tl.load(x + k + x_offsets, mask=present & (step < inputs - k), other=0.0)
            values = tl.load(weight + weight_offsets)
            weight += all_features * WIDTH
            if GROUP:
                scale = tl.load(scales + k // GROUP * all_features + features)
            if FORMAT == "int4":
                values, scale = widen_int4(values, scale, half)
            elif FORMAT == "fp8":
                values = widen_fp8(values, half)
            if GROUP:
                acc = tl.fma(dot(values.to(dtype), tl.trans(x_tile), zeros), scale[:, None], acc)
            else:
                acc = dot(values.to(dtype), tl.trans(x_tile), acc)
    if FORMAT != "dense" and not GROUP:
        acc *= tl.load(scales + features)[:, None]
    return acc


@triton.jit
def finish(
    acc: tl.tensor, dtype: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """Activate, gate and round a tile's sums, to [tokens, outputs]."""
    FEATURES: tl.constexpr = acc.shape[0]
    TOKENS: tl.constexpr = acc.shape[1]
    if GATED:
        runs = tl.reshape(acc, (FEATURES // (2 * GATE_RUN), 2, GATE_RUN, TOKENS))
        gate, value = tl.split(tl.permute(runs, (0, 2, 3, 1)))
        acc = tl.reshape(activate(gate, ACTIVATION) * value, (FEATURES // 2, TOKENS))
    else:
        acc = activate(acc, ACTIVATION)
    # Rounding before the transpose halves what passes through shared memory.
    return tl.trans(acc.to(dtype))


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
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,  # float32 [features]
    residual: tl.tensor,  # [tokens, outputs]
    out: tl.tensor,  # [tokens, outputs]
    tokens: tl.int32,
    x_stride: tl.int32,
    residual_stride: tl.int32,
    add_residual: tl.int32,
    input_grains: tl.int32,
    output_grains: tl.int32,
    feature_tiles: tl.int32,
    INPUT_GRAIN: tl.constexpr,
    OUTPUT_GRAIN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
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

    acc = multiply(
        x + first_token * x_stride * INPUT_GRAIN,
        rows * x_stride * INPUT_GRAIN,
        present,
        weight,
        scales,
        features,
        feature_tiles * FEATURES,
        input_grains * INPUT_GRAIN,
        FORMAT,
        GROUP,
        STEP,
        WIDTH,
        STEPS,
        STAGES,
    )
    y = finish(acc + tl.load(bias + features)[:, None], out.dtype.element_ty, ACTIVATION, GATED)

    outputs = output_grains * OUTPUT_GRAIN
    columns = (feature_tile * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    mask = present & (columns < outputs)
    if add_residual:
        origin = residual + first_token * residual_stride * OUTPUT_GRAIN
        skip = tl.load(origin + (rows * residual_stride * OUTPUT_GRAIN + columns), mask=mask)
        y = (y.to(tl.float32) + skip.to(tl.float32)).to(y.dtype)
    tl.store(out + first_token * outputs + (rows * outputs + columns), y, mask=mask)


def tile_arguments(
    weights: PackedWeights, activation: Activation | None, tile: MatmulTile, full_step: int
) -> dict[str, Any]:
    """What a kernel that calls `multiply` and `finish` is told about its layer and its tile."""
    return {
        "input_grains": weights.inputs // grain(weights.inputs),
        "output_grains": weights.outputs // grain(weights.outputs),
        "feature_tiles": weights.features // tile.features,
        "INPUT_GRAIN": grain(weights.inputs),
        "OUTPUT_GRAIN": grain(weights.outputs),
        "ACTIVATION": activation,
        "GATED": weights.gated,
        "FORMAT": weights.format,
        "GROUP": weights.group_size,
        "FEATURES": tile.features,
        "TOKENS": tile.tokens,
        "STEP": weights.step,
        "WIDTH": weights.values.shape[3],
        "STEPS": tile.steps * full_step // weights.step,
        "STAGES": tile.stages,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
    }


class ExactLinear:
    def __init__(
        self,
        launch: Launcher,
        weights: PackedWeights,
        bias: Tensor | None,
        activation: Activation | None,
        *,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
    ) -> None:
        self._launch = launch
        self._weights = weights
        self._features = weights.features
        self._out_dtype = out_dtype
        tiles = tiles_for(launch.capability, dtype)
        lean = (
            activation in (None, "silu")
            and weights.format == "dense"
            and out_dtype != torch.float32
            and grain(weights.inputs) == grain(weights.outputs) == 8
        )
        self.tiles = {
            tile: tile_arguments(weights, activation, tile, tiles.matmul_step)
            for tile in tiles.matmul
            if lean or not tile.lean
        }
        if bias is None:
            self._bias = weights.values.new_zeros(weights.features, dtype=torch.float32)
        else:
            self._bias = arrange(bias.float()[:, None], tiles, gated=weights.gated).flatten()

        if not INTERPRETED:
            # Compile every tile now, so that no later row count meets the compiler.
            for tile in self.tiles:
                self.run(self._bias.new_zeros(1, weights.inputs, dtype=dtype), None, tile)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.run(x, residual, self.tile_for(x.shape[0]))

    def tile_for(self, tokens: int) -> MatmulTile:
        card = self._launch.multiprocessors
        return quickest_tile(tuple(self.tiles), self._features, tokens, card)

    def run(self, x: Tensor, residual: Tensor | None, tile: MatmulTile) -> Tensor:
        """Multiply with a given tile. Every tile gives the same bits."""
        (tokens, inputs), weights = x.shape, self._weights
        if inputs != weights.inputs:
            raise ValueError(f"this layer takes {weights.inputs} inputs, not {inputs}")
        out = x.new_empty((tokens, weights.outputs), dtype=self._out_dtype)
        x, (x_stride,) = aligned(x)
        skip, (skip_stride,) = (out, (0,)) if residual is None else aligned(residual)
        self._launch(
            matmul_kernel,
            (tile.programs(self._features, tokens),),
            x,
            weights.values,
            weights.scales,
            self._bias,
            skip,
            out,
            tokens,
            x_stride,
            skip_stride,
            int(residual is not None),
            **self.tiles[tile],
        )
        return out
