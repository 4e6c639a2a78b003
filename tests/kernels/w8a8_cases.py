"""W8A8 weights and rows on which a careless kernel would give other sums."""

import torch

from epd_kernels.ops import ROTATION, W8A8Weight
from epd_kernels.quantization import rotate


def saturating(inputs):
    """Rows and a weight whose bytes all lie at the ends of their ranges, and their exact product.

    `inputs` is a multiple of `ROTATION`. Every scale is 1, and every row is exact in float16.
    """
    signs = torch.stack([torch.ones(inputs), (-1.0) ** torch.arange(inputs)])
    rounded = 127 * torch.cat([signs, -signs])
    values = torch.cat([rounded, rounded.where(rounded > 0, -128)])
    weight = W8A8Weight(values.to(torch.int8), torch.ones(len(values)), inputs)
    return rotate(rounded) / ROTATION, weight, (rounded.long() @ values.long().T).float()


def awkward_rows(inputs):
    """Float32 rows, of which the last four have no finite result."""
    x = torch.randn(11, inputs, generator=torch.Generator().manual_seed(0))
    x[0] = 0
    x[1] *= 1e-42
    x[2] *= 1e-37
    x[3] *= 1e30
    x[4, 3] = 1e6
    # Once rotated, these lie halfway between integers, beside a 127 that makes the scale 1.
    halves = torch.arange(ROTATION) - 31.5
    halves[0] = 127
    x[5] = 0
    x[5, :ROTATION] = rotate(halves[None])[0] / ROTATION
    x[7, 0], x[8, -1], x[9, 5] = torch.nan, torch.nan, -torch.inf
    x[10] = 3e38  # the rotation overflows
    return x
