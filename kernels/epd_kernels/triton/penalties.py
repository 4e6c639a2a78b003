"""Repetition, frequency and presence penalties, in one elementwise pass over the logits."""

import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import PenaltyBatch
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, grain

_COLUMNS = 1024


@triton.jit(
    do_not_specialize=["logits_stride", "counts_stride"],
    do_not_specialize_on_alignment=["count_rows", "repetition", "frequency", "presence"],
)
def penalise_kernel(
    logits: tl.tensor,
    counts: tl.tensor,
    count_rows: tl.tensor,
    repetition: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    out: tl.tensor,
    logits_stride: tl.int32,
    counts_stride: tl.int32,
    VOCABULARY: tl.constexpr,
    GRAIN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < VOCABULARY
    x = tl.load(logits + row * logits_stride * GRAIN + columns, mask=inside, other=0.0)
    count_row = tl.load(count_rows + row).to(tl.int64)
    cells = counts + count_row * counts_stride * GRAIN + columns
    count = tl.load(cells, mask=columns < tl.where(count_row < 0, 0, VOCABULARY), other=0)

    generated = count >> 1
    offset = generated.to(tl.float64) * tl.load(frequency + row)
    offset += (generated > 0).to(tl.float64) * tl.load(presence + row)
    scale = tl.load(repetition + row)
    y = tl.where(x > 0, tl.div_rn(x, scale), x * scale) - offset.to(tl.float32)
    tl.store(out + row * VOCABULARY + columns, tl.where(count > 0, y, x), mask=inside)


def penalise(launch: Launcher, logits: Tensor, batch: PenaltyBatch) -> Tensor:
    rows, vocabulary = logits.shape
    out = logits.new_empty(logits.shape)
    logits, (logits_stride,) = aligned(logits)
    counts, (counts_stride,) = aligned(batch.counts)
    launch(
        penalise_kernel,
        (rows, ceil_div(vocabulary, _COLUMNS)),
        logits,
        counts,
        batch.count_rows,
        batch.repetition,
        batch.frequency,
        batch.presence,
        out,
        logits_stride,
        counts_stride,
        VOCABULARY=vocabulary,
        GRAIN=grain(vocabulary),
        COLUMNS=_COLUMNS,
    )
    return out
