"""Idefics3 and SmolVLM: a grid of square tiles and an overview, each a unit and a span."""

import math
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from epd.errors import InvalidRequest, StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.families import text
from epd.models.family import Model, Tower, Vision
from epd.models.layout import (
    MediaLayout,
    Pixels,
    Preprocessing,
    Size,
    SpanLayout,
    UnitShape,
    resize_bytes,
)

if TYPE_CHECKING:
    from epd.models.networks.loader import Loader

LANGUAGE_PREFIXES = ("model.text_model",)

_IMAGE = "<image>"
_FENCE = "<fake_token_around_image>"
_OVERVIEW = "<global-img>"
_MAX_EDGE = 4096


def describe(checkpoint: Checkpoint) -> Model:
    language = text.backbone(checkpoint.config)
    return Model(checkpoint, language, LANGUAGE_PREFIXES, Idefics3Vision(checkpoint))


class Idefics3Vision(Vision):
    markers: tuple[str, ...] = (
        _IMAGE,
        _FENCE,
        _OVERVIEW,
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, processor = checkpoint.config, checkpoint.image_processor
        self._checkpoint = checkpoint
        self.placeholders = {"image": _IMAGE}
        self._token_id = config["image_token_id"]
        self.width = config["text_config"]["hidden_size"]
        self._tile = config["vision_config"]["image_size"]
        self._patches = (self._tile // config["vision_config"]["patch_size"]) ** 2
        self._rows = self._patches // config["scale_factor"] ** 2
        if processor.get("max_image_size", {}).get("longest_edge") != self._tile:
            raise StartupError(f"the image processor's max_image_size must be {self._tile}")
        self._overview_text = f"{_FENCE}{_OVERVIEW}{_IMAGE * self._rows}{_FENCE}"
        self.resolution = {
            "longest_edge": processor.get("size", {}).get("longest_edge", 4 * 364),
            "do_image_splitting": processor.get("do_image_splitting", True),
        }
        self._resizes = processor.get("do_resize", True)
        self._filter = Image.Resampling(processor.get("resample", Image.Resampling.LANCZOS))

    def cut(self, image: Image.Image, options: Preprocessing) -> tuple[MediaLayout, list[Pixels]]:
        tile = self._tile
        # The processor resizes in up to three steps, and each one shows in the pixels.
        if self._resizes:
            image = image.resize(self.picture_size(image.size, options), self._filter)
        splits = options.do_image_splitting
        splits = bool(self.resolution["do_image_splitting"]) if splits is None else splits
        prompt = ""
        tiles: list[Image.Image] = []
        if splits and options.detail != "low":
            image = image.resize(_fit_tiles(*image.size, tile), self._filter)
            if image.size != (tile, tile):
                prompt, tiles = self._grid(image)
        tiles.append(image.resize((tile, tile), self._filter))
        spans = tuple(SpanLayout(self._rows, (index,)) for index in range(len(tiles)))
        size = image.size if len(tiles) > 1 else (tile, tile)
        layout = MediaLayout(prompt + self._overview_text, self._token_id, spans, size)
        return layout, [np.asarray(tile)[None] for tile in tiles]

    def cut_bytes(self, size: Size, options: Preprocessing) -> int:
        fitted = self.picture_size(size, options) if self._resizes else size
        tiled = _fit_tiles(*fitted, self._tile)
        overview_bytes = resize_bytes(tiled, (self._tile, self._tile))
        # The last step has the whole, its tiles and their arrays.
        return max(resize_bytes(size, fitted), 12 * math.prod(tiled)) + overview_bytes

    def picture_size(self, size: Size, options: Preprocessing) -> Size:
        return fit_longest_edge(*size, options.longest_edge or self.resolution["longest_edge"])

    def _grid(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        prompt, tiles = "", []
        for row, top in enumerate(range(0, image.height, self._tile), start=1):
            for column, left in enumerate(range(0, image.width, self._tile), start=1):
                prompt += f"{_FENCE}<row_{row}_col_{column}>{_IMAGE * self._rows}"
                tiles.append(image.crop((left, top, left + self._tile, top + self._tile)))
            prompt += "\n"
        return prompt + "\n", tiles

    def rows(self, shape: UnitShape) -> int:
        if shape != self.sample_shape():
            raise InvalidRequest(f"a unit's shape must be {self.sample_shape()}, not {shape}")
        return int(self._rows)

    def patches(self, shape: UnitShape) -> int:
        return int(self._patches)

    def sample_shape(self) -> UnitShape:
        return 1, self._tile, self._tile, 3

    def load_tower(self, load: "Loader") -> Tower:
        from epd.models.networks.idefics3 import Idefics3Tower

        return Idefics3Tower(self._checkpoint, load)


def fit_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    """Scale the longer side to `edge` and round the shorter up to an even number."""
    ratio = width / height
    if width >= height:
        width, height = edge, int(edge / ratio)
        height += height % 2
    else:
        width, height = int(edge * ratio), edge
        width += width % 2
    width, height = max(width, 1), max(height, 1)
    if max(width, height) > _MAX_EDGE:
        ratio = width / height
        wide = width >= height
        width = _MAX_EDGE if wide else max(int(_MAX_EDGE * ratio), 1)
        height = max(int(_MAX_EDGE / ratio), 1) if wide else _MAX_EDGE
    return width, height


def _fit_tiles(width: int, height: int, tile: int) -> tuple[int, int]:
    """Stretch both sides to whole tiles, the longer one first."""

    def whole(length: int) -> int:
        return max(math.ceil(length / tile), 1) * tile

    ratio = width / height
    if width >= height:
        return whole(width), whole(int(whole(width) / ratio))
    return whole(int(whole(height) * ratio)), whole(height)
