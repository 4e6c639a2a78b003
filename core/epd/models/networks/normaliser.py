"""The image processor's last step, which runs on the encoder so that pixels travel as bytes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epd_kernels.ops import Kernels

CLIP_STATISTICS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
"""The default of most processors. Idefics3's is 0.5 for both."""


class Normaliser:
    """Rescales and normalises 8-bit RGB by table, with the image processor's rounding."""

    def __init__(self, processor: Mapping[str, Any], kernels: Kernels) -> None:
        scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        table = (np.arange(256) * scale).astype(np.float32)[None].repeat(3, axis=0)
        if processor.get("do_normalize", True):
            mean, std = (
                np.array(processor.get(name, 0.5), dtype=np.float32).reshape(-1, 1)
                for name in ("image_mean", "image_std")
            )
            table = (table - mean) / std
        self._table = torch.from_numpy(table).flatten().to(kernels.device, kernels.dtype)
        self._channels = torch.tensor([0, 256, 512], dtype=torch.int32, device=kernels.device)

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 [..., 3] -> [..., 3]"""
        return self._table.index_select(0, (pixels + self._channels).flatten()).view(pixels.shape)
