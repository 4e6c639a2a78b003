"""The experts' matmul. A *pair* is a row and one of its experts.

One kernel sorts the pairs by expert and cuts them into *jobs*, each a tile of one expert's pairs.
Another multiplies each job as `matmul.py` would, so a pair has the bits of its expert's own linear
layer, whichever pairs share its tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import Activation
from epd_kernels.triton.arithmetic import INTERPRETED
from epd_kernels.triton.launch import Launcher, aligned, ceil_div
from epd_kernels.triton.matmul import finish, multiply, tile_arguments
from epd_kernels.triton.tiles import MatmulTile, tiles_for
from epd_kernels.triton.weights import PackedWeights

_SCAN = tl.constexpr(1024)  # pairs read at once


@triton.jit
def _jobs_before(expert: tl.tensor, pairs_before: tl.tensor, tile_pairs: tl.tensor) -> tl.tensor:
    """Room for the jobs of the lower experts, without knowing how they share their pairs.

    From one expert to the next, each of the two bounds grows by at least that expert's jobs, so
    the smaller does too.
    """
    return tl.minimum(pairs_before, pairs_before // tile_pairs + expert)


@triton.jit(do_not_specialize=["experts", "pairs", "tile_pairs"])
def group_pairs_kernel(
    experts: tl.tensor,  # [pairs]
    order: tl.tensor,  # out [pairs], sorted by expert
    jobs: tl.tensor,  # out [jobs, 3]: expert, and first and end in `order`. Some are empty
    pairs: tl.int32,
    tile_pairs: tl.int32,
) -> None:
    """A program places one expert's pairs. It counts those before them itself, so none waits."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, _SCAN)
    lower = tl.full((_SCAN,), 0, tl.int32)
    for start in range(0, pairs, _SCAN):
        chosen = tl.load(experts + start + lanes, mask=lanes < pairs - start, other=expert)
        lower += (chosen < expert).to(tl.int32)
    first = tl.sum(lower, 0)

    end = first
    for start in range(0, pairs, _SCAN):
        own = tl.load(experts + start + lanes, mask=lanes < pairs - start, other=-1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, start + lanes, mask=own)
        end += tl.sum(own.to(tl.int32), 0)

    first_job = _jobs_before(expert, first, tile_pairs)
    job_count = _jobs_before(expert + 1, end, tile_pairs) - first_job
    for start in range(0, job_count, _SCAN):
        job = start + lanes
        fields = jobs + 3 * (first_job + job)
        tl.store(fields, expert, mask=job < job_count)
        tl.store(fields + 1, first + job * tile_pairs, mask=job < job_count)
        tl.store(fields + 2, end, mask=job < job_count)


@triton.jit(
    do_not_specialize=[
        "k",
        "row_stride",
        "choice_stride",
        "steps",
        "groups",
        "input_grains",
        "output_grains",
        "feature_tiles",
    ]
)
def grouped_matmul_kernel(
    x: tl.tensor,  # [rows, k, inputs]
    weight: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    jobs: tl.tensor,
    out: tl.tensor,  # [pairs, outputs]
    k: tl.int32,
    row_stride: tl.int32,
    choice_stride: tl.int32,
    steps: tl.int32,  # of one expert's matrix, as is `groups`
    groups: tl.int32,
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
    job = jobs + 3 * (tl.program_id(0) // feature_tiles)
    expert, first, end = tl.load(job).to(tl.int64), tl.load(job + 1), tl.load(job + 2)
    if first >= end:
        return
    places = first + tl.arange(0, TOKENS)[:, None]
    present = places < end
    pairs = tl.load(order + places, mask=present, other=0)
    x_rows = (pairs // k).to(tl.int64) * row_stride + (pairs % k).to(tl.int64) * choice_stride
    feature_tile = tl.program_id(0) % feature_tiles
    all_features = feature_tiles * FEATURES
    if FORMAT != "dense":
        scales += expert * groups * all_features

    acc = multiply(
        x,
        x_rows * INPUT_GRAIN,
        present,
        weight + expert * steps * all_features * WIDTH,
        scales,
        feature_tile * FEATURES + tl.arange(0, FEATURES),
        all_features,
        input_grains * INPUT_GRAIN,
        FORMAT,
        GROUP,
        STEP,
        WIDTH,
        STEPS,
        STAGES,
    )
    y = finish(acc, out.dtype.element_ty, ACTIVATION, GATED)

    outputs = output_grains * OUTPUT_GRAIN
    columns = (feature_tile * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    tl.store(out + pairs.to(tl.int64) * outputs + columns, y, mask=present & (columns < outputs))


class ExactGroupedLinear:
    def __init__(
        self,
        launch: Launcher,
        weights: PackedWeights,
        activation: Activation | None,
        dtype: torch.dtype,
    ) -> None:
        self._launch = launch
        self._weights = weights
        tiles = tiles_for(launch.capability, dtype)
        self.tiles = {
            tile: tile_arguments(weights, activation, tile, tiles.matmul_step)
            for tile in tiles.matmul
            if tile.experts
        }
        if not INTERPRETED:
            # Compile every tile now, so that no later row count meets the compiler.
            x = weights.values.new_zeros((1, 1, weights.inputs), dtype=dtype)
            for tile in self.tiles:
                self.run(x, x.new_zeros((1, 1), dtype=torch.int32), tile)

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        # The smallest tile that holds an expert's even share reads most weights once.
        share = ceil_div(experts.numel(), len(self._weights.values))
        tile = min(self.tiles, key=lambda tile: (max(0, share - tile.tokens), tile.tokens))
        return self.run(x, experts, tile)

    def run(self, x: Tensor, experts: Tensor, tile: MatmulTile) -> Tensor:
        """Multiply with a given tile. Every tile gives the same bits."""
        (rows, k, inputs), weights = x.shape, self._weights
        if inputs != weights.inputs:
            raise ValueError(f"this layer takes {weights.inputs} inputs, not {inputs}")
        pairs, (count, steps, _, _) = rows * k, weights.values.shape
        order = experts.new_empty(pairs)
        jobs = experts.new_empty((min(pairs, pairs // tile.tokens + count), 3))
        self._launch(
            group_pairs_kernel, (count,), experts.contiguous(), order, jobs, pairs, tile.tokens
        )
        out = x.new_empty((rows, k, weights.outputs))
        x, x_strides = aligned(x)
        self._launch(
            grouped_matmul_kernel,
            (len(jobs) * (weights.features // tile.features),),
            x,
            weights.values,
            weights.scales,
            order,
            jobs,
            out,
            k,
            *x_strides,
            steps,
            0 if weights.scales is None else weights.scales.shape[1],
            **self.tiles[tile],
        )
        return out
