"""LLaVA-OneVision's vision tower, and the unpadding and pooling that come after the cache."""

import numpy as np
import torch
from torch import Tensor

from epd.models.anyres import Recipe
from epd.models.bilinear import Taps
from epd.models.checkpoint import Checkpoint
from epd.models.networks.blend import Indexes, blend
from epd.models.networks.loader import Loader
from epd.models.networks.normaliser import CLIP_STATISTICS, Normaliser
from epd.models.networks.siglip import Siglip

_TOWERS = [f"{top}vision_tower{inner}" for top in ("", "model.") for inner in (".vision_model", "")]


class OneVisionTower:
    def __init__(self, checkpoint: Checkpoint, load: Loader) -> None:
        weights, kernels = load.weights, load.kernels
        config = checkpoint.config
        vision, hidden = config["vision_config"], config["text_config"]["hidden_size"]
        layers = config["vision_feature_layer"] % (vision["num_hidden_layers"] + 1)
        name = weights.prefix(_TOWERS, "embeddings.patch_embedding.weight")
        self._normalise = Normaliser(CLIP_STATISTICS | checkpoint.image_processor, kernels)
        self._siglip = Siglip({**vision, "num_hidden_layers": layers}, load, name)
        self._position_ids = torch.arange(self._siglip.side**2, device=kernels.device)

        name = weights.prefix(
            ("multi_modal_projector", "model.multi_modal_projector"), "linear_1.weight"
        )
        activation = config["projector_hidden_act"]
        self._up = load.linear(name, vision["hidden_size"], activation, linear_1=hidden)
        self._out = load.linear(name, hidden, linear_2=hidden)
        name = "image_newline" if "image_newline" in weights else "model.image_newline"
        self._newline = load.table(name, hidden)[None]

    def __call__(self, units: list[Tensor]) -> list[Tensor]:
        x = self._siglip(self._normalise(torch.cat(units)), self._position_ids)
        tiles = self._out(self._up(x)).chunk(len(units))
        return [torch.cat([tile, self._newline]) for tile in tiles]


def follow(recipe: Recipe, rows: Tensor, side: int) -> Tensor:
    """A span's input rows, from the `rows` of its tiles of `side` x `side` patches."""

    def row_at(y: Indexes, x: Indexes) -> Indexes:
        y, x = y + recipe.top, x + recipe.left
        tile = y // side * recipe.tile_columns + x // side
        return tile * (side**2 + 1) + y % side * side + x % side

    kept = recipe.end_line - recipe.first_line
    line, column = np.indices((kept, recipe.line_length)).reshape(2, -1)
    ys = Taps.between(recipe.height, recipe.lines).at(line + recipe.first_line)
    xs = Taps.between(recipe.width, recipe.line_length).at(column)
    span = rows[-1].repeat(recipe.length, 1)  # newlines, wherever no patch comes
    places = line * (recipe.line_length + recipe.breaks_lines) + column
    return span.index_copy_(0, torch.from_numpy(places), blend(rows, ys, xs, row_at))
