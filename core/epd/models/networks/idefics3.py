"""Idefics3's vision tower: SigLIP, a pixel shuffle and one projection."""

import torch
from torch import Tensor

from epd.models.checkpoint import Checkpoint
from epd.models.networks.loader import Loader
from epd.models.networks.normaliser import Normaliser
from epd.models.networks.siglip import Siglip


class Idefics3Tower:
    def __init__(self, checkpoint: Checkpoint, load: Loader) -> None:
        config = checkpoint.config
        vision, name = config["vision_config"], "model.vision_model"
        hidden = vision["hidden_size"]
        self._shuffle = config["scale_factor"]
        self._normalise = Normaliser(checkpoint.image_processor, load.kernels)
        self._siglip = Siglip(vision, load, name)
        self._position_ids = _position_ids(self._siglip.side).to(load.kernels.device)
        self._norm = load.layer_norm(f"{name}.post_layernorm", hidden, vision["layer_norm_eps"])
        self._project = load.linear(
            "model.connector.modality_projection",
            hidden * self._shuffle**2,
            proj=config["text_config"]["hidden_size"],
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
