"""LLaVA-OneVision: square tiles or frames are the units, and prefill unpads and pools them.

A unit's embedding is its patches' rows and then the learned newline, so that prefill needs no
weight of the tower's.
"""

import itertools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from epd.errors import InvalidRequest, StartupError
from epd.models.anyres import Recipe
from epd.models.bilinear import Taps
from epd.models.checkpoint import Checkpoint
from epd.models.families import text
from epd.models.family import Model, Tower, Vision
from epd.models.layout import (
    Clip,
    MediaLayout,
    Pixels,
    Preprocessing,
    Size,
    SpanLayout,
    UnitShape,
    VideoCut,
    resize_bytes,
)

if TYPE_CHECKING:
    from torch import Tensor

    from epd.models.networks.loader import Loader

_IMAGE, _VIDEO = "<image>", "<video>"
_LANGUAGE_PREFIXES = ("language_model.model", "model.language_model", "language_model")
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_DEFAULT_FRAMES = 32  # as in training
_THIN_SQUARE_EDGE = 2048


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    if (
        config["vision_config"]["model_type"] != "siglip_vision_model"
        or config["vision_feature_select_strategy"] != "full"
        or not isinstance(config["vision_feature_layer"], int)
    ):
        raise StartupError("LLaVA-OneVision must take all patches of one layer of a SigLIP tower")
    return Model(checkpoint, text.backbone(config), _LANGUAGE_PREFIXES, OneVision(checkpoint))


class OneVision(Vision):
    markers = (_IMAGE, _VIDEO)
    tiles_several_images = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, processor = checkpoint.config, checkpoint.image_processor
        self._checkpoint = checkpoint
        self._video = checkpoint.video_processor
        self._tile: int = config["vision_config"]["image_size"]
        self._side: int = self._tile // config["vision_config"]["patch_size"]
        self._canvases = [(width, height) for height, width in config["image_grid_pinpoints"]]
        self._pooled_tiles = int(config["vision_aspect_ratio"].removeprefix("anyres_max_"))
        self._filter = Image.Resampling(processor.get("resample", Image.Resampling.BICUBIC))
        self._background = tuple(int(x * 255) for x in processor.get("image_mean", _CLIP_MEAN))
        self.placeholders = {"image": _IMAGE, "video": _VIDEO}
        self.width = config["text_config"]["hidden_size"]
        self.resolution = {"max_tiles": max(map(math.prod, self._canvases)) // self._tile**2}

    def cut(self, image: Image.Image, options: Preprocessing) -> tuple[MediaLayout, list[Pixels]]:
        tile, side = self._tile, self._side
        if (canvas := self._canvas(image.size, options)) is None:
            tiles, size = [self._as_tile(_squared(image, self._background))], (tile, tile)
            spans = [self._whole_tile(0, side, final_newline=True)]
        else:
            size = _fit_within(image.size, canvas)
            left, top = (canvas[0] - size[0]) // 2, (canvas[1] - size[1]) // 2
            fitted = image.resize(size, self._filter)
            # What a crop takes from outside the picture is black, which is the padding.
            tiles = [self._as_tile(image)] + [
                fitted.crop((x, y, x + tile, y + tile))
                for y in range(-top, canvas[1] - top, tile)
                for x in range(-left, canvas[0] - left, tile)
            ]
            spans = [self._whole_tile(0, side), *self._bands(image.size, canvas)]
        layout = self._layout(_IMAGE, "image_token_index", spans, size)
        return layout, [np.asarray(tile)[None] for tile in tiles]

    def cut_bytes(self, size: Size, options: Preprocessing) -> int:
        tile = self._tile, self._tile
        if canvas := self._canvas(size, options):
            return resize_bytes(size, canvas) + resize_bytes(size, tile) + 4 * math.prod(canvas)
        edge = _THIN_SQUARE_EDGE if _is_thin(size) else max(size)
        return 5 * edge**2 + resize_bytes((edge, edge), tile)

    def picture_size(self, size: Size, options: Preprocessing) -> Size:
        return _fit_within(size, self._canvas(size, options) or (self._tile, self._tile))

    def _canvas(self, size: Size, options: Preprocessing) -> Size | None:
        """None if the picture is not tiled."""
        most = (options.max_tiles or self.resolution["max_tiles"]) * self._tile**2
        canvases = [canvas for canvas in self._canvases if math.prod(canvas) <= most]
        return _best_canvas(size, canvases) if canvases and options.detail != "low" else None

    def cut_video(self, clip: Clip, options: Preprocessing) -> VideoCut:
        pooled = math.ceil(self._side / 2)
        limit = options.frame_limit(self._video.get("num_frames") or _DEFAULT_FRAMES, pooled**2)
        units = tuple((f,) for f in options.even_frames(clip, self._video.get("fps"), limit))
        count = len(units)
        spans = [self._whole_tile(i, pooled, final_newline=i == count - 1) for i in range(count)]
        layout = self._layout(_VIDEO, "video_token_index", spans, (self._tile, self._tile))
        return VideoCut(layout, units, self._as_tile)

    def _as_tile(self, image: Image.Image) -> Image.Image:
        return image.resize((self._tile, self._tile), self._filter)

    def _layout(
        self, token: str, id_key: str, spans: list[SpanLayout], size: tuple[int, int]
    ) -> MediaLayout:
        length = sum(span.length for span in spans)
        return MediaLayout(token * length, self._checkpoint.config[id_key], tuple(spans), size)

    def _whole_tile(self, unit: int, lines: int, *, final_newline: bool = False) -> SpanLayout:
        side = self._side
        recipe = Recipe(1, 0, 0, side, side, lines, lines, 0, lines, 0, int(final_newline))
        return recipe.span(range(unit, unit + 1))

    def _bands(self, size: tuple[int, int], canvas: tuple[int, int]) -> list[SpanLayout]:
        """A span for each run of lines that read the same rows of tiles.

        Prefill can then start on the first tiles, and a prefix hit spares the tiles before it.
        """
        side, columns = self._side, canvas[0] // self._tile
        left, top, width, height = _unpadded(size, columns * side, canvas[1] // self._tile * side)
        ratio = math.sqrt(height * width / (self._pooled_tiles * side**2))
        lines, length = (int(n // ratio) if ratio > 1.1 else n for n in (height, width))
        whole = Recipe(columns, top, left, height, width, lines, length, 0, lines, 1, 0)
        tile_rows = (Taps.between(height, lines).indexes.T + top) // side
        spans, line = [], 0
        for (first, last), run in itertools.groupby(tile_rows.tolist()):
            end = line + len(list(run))
            band = replace(whole, top=top - first * side, first_line=line, end_line=end)
            spans.append(band.span(range(1 + first * columns, 1 + (last + 1) * columns)))
            line = end
        return spans

    def _follow_recipe(self, recipe: tuple[int, ...], rows: "Tensor") -> "Tensor":
        from epd.models.networks.llava_onevision import follow

        try:
            return follow(Recipe(*recipe), rows, self._side)
        except (TypeError, IndexError) as error:
            raise InvalidRequest("a span's recipe does not fit its units") from error

    def rows(self, shape: UnitShape) -> int:
        if shape != self.sample_shape():
            raise InvalidRequest(f"a unit's shape must be {self.sample_shape()}, not {shape}")
        return self._side**2 + 1

    def patches(self, shape: UnitShape) -> int:
        return self._side**2

    def sample_shape(self) -> UnitShape:
        return 1, self._tile, self._tile, 3

    def load_tower(self, load: "Loader") -> Tower:
        from epd.models.networks.llava_onevision import OneVisionTower

        return OneVisionTower(self._checkpoint, load)


def _best_canvas(size: tuple[int, int], canvases: list[tuple[int, int]]) -> tuple[int, int]:
    """The one that keeps most of the picture's pixels and, of those, the smallest."""

    def merit(canvas: tuple[int, int]) -> tuple[int, int]:
        scale = min(canvas[0] / size[0], canvas[1] / size[1])
        kept = min(int(size[0] * scale) * int(size[1] * scale), math.prod(size))
        return kept, -math.prod(canvas)

    return max(canvases, key=merit)


def _fit_within(size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    across, down = canvas[0] / size[0], canvas[1] / size[1]
    if across < down:
        return canvas[0], min(math.ceil(size[1] * across), canvas[1])
    return min(math.ceil(size[0] * down), canvas[0]), canvas[1]


def _unpadded(size: tuple[int, int], width: int, height: int) -> tuple[int, int, int, int]:
    """Left, top, width and height of the picture within a canvas of so many patches."""
    if size[0] / size[1] > width / height:
        top = (height - int(round(size[1] * (width / size[0]), 7))) // 2
        return 0, top, width, height - 2 * top
    left = (width - int(round(size[0] * (height / size[1]), 7))) // 2
    return left, 0, width - 2 * left, height


def _is_thin(size: Size) -> bool:
    return max(size) > max(4 * min(size), _THIN_SQUARE_EDGE)


def _squared(image: Image.Image, background: tuple[int, ...]) -> Image.Image:
    if _is_thin(image.size):
        # The square around a long strip would take far more memory than the picture does.
        image = image.reduce(math.ceil(max(image.size) / _THIN_SQUARE_EDGE))
    edge = max(image.size)
    square = Image.new("RGB", (edge, edge), background)
    square.paste(image, ((edge - image.width) // 2, (edge - image.height) // 2))
    return square
