"""Idefics3's vision tower: SigLIP, a pixel shuffle and one projection."""

import torch
from torch import Tensor

from epd.models.checkpoint import Checkpoint
from epd.models.networks.normaliser import Normaliser
from epd.models.networks.siglip import Siglip
from epd.models.networks.weights import Weights
from epd_kernels.ops import Kernels


class Idefics3Tower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, kernels: Kernels) -> None:
        config = checkpoint.config
        vision, name = config["vision_config"], "model.vision_model"
        self._shuffle = config["scale_factor"]
        self._normalise = Normaliser(checkpoint.image_processor, kernels)
        self._siglip = Siglip(vision, weights, name, kernels)
        self._position_ids = _position_ids(self._siglip.side).to(kernels.device)
        self._norm = kernels.layer_norm(
            *weights.affine(f"{name}.post_layernorm", vision["hidden_size"]),
            vision["layer_norm_eps"],
        )
        self._project = kernels.linear(
            *weights.fused(
                "model.connector.modality_projection",
                vision["hidden_size"] * self._shuffle**2,
                proj=config["text_config"]["hidden_size"],
            )
        )

    def __call__(self, units: list[Tensor]) -> list[Tensor]:
        x = self._norm(self._siglip(self._normalise(torch.cat(units)), self._position_ids))
        # Each square of shuffle x shuffle patches becomes one row.
        side = self._siglip.side // self._shuffle
        x = x.view(len(units), side, self._shuffle, side, -1).transpose(2, 3)
        return list(self._project(x.reshape(len(units) * side**2, -1)).chunk(len(units)))


def _position_ids(side: int) -> Tensor:
    """Each patch's row in the position table.

    transformers finds it by sorting fractions into buckets in float32. Unless `side` is a power
    of two, rounding moves some patches into the bucket before, and we must agree with it.
    """
    boundaries = torch.arange(1 / side, 1.0, 1 / side)
    fractions = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    buckets = torch.bucketize(fractions, boundaries, right=True)
    return (buckets[:, None] * side + buckets).flatten()
