"""What the Qwen-VL generations share: a whole picture, or a few frames, is one unit of any size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from epd.errors import InvalidRequest
from epd.models.checkpoint import Checkpoint
from epd.models.family import Vision
from epd.models.layout import (
    Grid,
    MediaLayout,
    Pixels,
    Preprocessing,
    Size,
    SpanLayout,
    UnitShape,
    resize_bytes,
)

LANGUAGE_PREFIXES = ("model", "model.language_model")
START, END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
LOW_DETAIL_PIXELS = 512 * 512

_MAX_ASPECT_RATIO = 200
_MAX_THIN_EDGE = 2**15
_LEAST_TOKENS_PER_FRAME = 16


@dataclass(frozen=True)
class Area:
    """The range of pixel counts that a picture is resized into."""

    least: int
    most: int

    @staticmethod
    def read(processor: Mapping[str, Any], default: "Area") -> "Area":
        """`min_pixels` and `max_pixels` are the original spelling, and win over `size`."""
        size = processor.get("size") or {}
        return Area(
            processor.get("min_pixels") or size.get("shortest_edge") or default.least,
            processor.get("max_pixels") or size.get("longest_edge") or default.most,
        )

    def changed(self, least: int | None, most: int | None) -> "Area":
        """A bound that is given pushes the other one out of its way."""
        most = most or max(self.most, least or 0)
        return Area(min(least or self.least, most), most)

    def capped(self, most: int) -> "Area":
        return self.changed(None, max(min(self.most, most), 1))

    def fit(self, size: tuple[int, int], step: int, frames: int = 1) -> tuple[int, int]:
        """Multiples of `step` near the shape of `size`, with all `frames` together in range."""
        width, height = (round(side / step) * step for side in size)
        pixels = frames * math.prod(size)
        if frames * width * height > self.most:
            scale = math.sqrt(pixels / self.most)
            width, height = (math.floor(side / scale / step) * step for side in size)
        elif frames * width * height < self.least:
            scale = math.sqrt(self.least / pixels)
            width, height = (math.ceil(side * scale / step) * step for side in size)
        return max(width, step), max(height, step)


class QwenVision(Vision):
    markers = (START, END, IMAGE, VIDEO)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, processor = checkpoint.config, checkpoint.image_processor
        vision = config["vision_config"]
        self._checkpoint = checkpoint
        self._video = checkpoint.video_processor
        self._merge = vision["spatial_merge_size"]
        self._step: int = vision["patch_size"] * self._merge  # pixels along one side of a token
        self._group: int = vision["temporal_patch_size"]  # frames in a unit
        self._filter = Image.Resampling(processor.get("resample", Image.Resampling.BICUBIC))
        self._area = Area.read(processor, Area(56 * 56, 28 * 28 * 1280))
        self._most_pixels = self._area.most  # of a picture or a frame
        self.resolution = {"min_pixels": self._area.least, "max_pixels": self._area.most}
        self.width = config["text_config"]["hidden_size"]

    def cut(self, image: Image.Image, options: Preprocessing) -> tuple[MediaLayout, list[Pixels]]:
        size = self.picture_size(image.size, options)
        span = self._span(0, size)
        token_id = self._checkpoint.config["image_token_id"]
        layout = MediaLayout(IMAGE * span.length, token_id, (span,), size)
        return layout, [np.asarray(self._resizer(size)(image))[None]]

    def cut_bytes(self, size: Size, options: Preprocessing) -> int:
        resized = self.picture_size(size, options)
        return padding_bytes(size) + resize_bytes(padded_size(size), resized)

    def picture_size(self, size: Size, options: Preprocessing) -> Size:
        area = self._area.capped(options.token_budget * self._step**2)
        area = area.changed(options.min_pixels, options.max_pixels)
        if options.detail == "low":
            area = area.capped(LOW_DETAIL_PIXELS)
        return area.fit(padded_size(size), self._step)

    def _span(self, unit: int, size: tuple[int, int], time: int = 0) -> SpanLayout:
        grid = Grid(time, size[1] // self._step, size[0] // self._step)
        return SpanLayout(grid.rows * grid.columns, (unit,), grid=grid)

    def _resizer(self, size: tuple[int, int]) -> Callable[[Image.Image], Image.Image]:
        return lambda image: _padded(image).resize(size, self._filter)

    def _frame_limit(self, options: Preprocessing, least_pixels: int) -> int:
        tokens = max(least_pixels // self._step**2, _LEAST_TOKENS_PER_FRAME)
        return options.frame_limit(self._video.get("max_frames") or 768, tokens)

    def _grouped(self, frames: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """The last frame fills up the last unit."""
        filled = (*frames, *[frames[-1]] * (-len(frames) % self._group))
        return tuple(filled[i : i + self._group] for i in range(0, len(filled), self._group))

    def rows(self, shape: UnitShape) -> int:
        match shape:
            case (frames, height, width, 3) if frames in (1, self._group) and all(
                side > 0 and side % self._step == 0 for side in (height, width)
            ):
                return height * width // self._step**2
        raise InvalidRequest(
            f"a unit must be 1 or {self._group} RGB frames with sides that are multiples of "
            f"{self._step}, not {shape}"
        )

    def patches(self, shape: UnitShape) -> int:
        return int(self.rows(shape) * self._merge**2)

    def sample_shape(self) -> UnitShape:
        return 1, 16 * self._step, 16 * self._step, 3

    def largest_shape(self, context_tokens: int) -> UnitShape:
        tokens = -(-self._most_pixels // self._step**2)
        # A picture that is scaled up to the most pixels has both of its sides rounded up.
        tokens += math.isqrt(tokens * _MAX_ASPECT_RATIO) + math.isqrt(tokens) + 2
        tokens = min(tokens, context_tokens)
        rows = math.isqrt(tokens)
        return self._group, rows * self._step, -(-tokens // rows) * self._step, 3


def padded_size(size: tuple[int, int]) -> tuple[int, int]:
    """The processor refuses a very thin picture, so we add a margin to its right or below it."""
    if max(size) <= _MAX_ASPECT_RATIO * min(size):
        return size
    long = min(max(size), _MAX_THIN_EDGE)
    short = math.ceil(long / _MAX_ASPECT_RATIO)
    return (long, short) if size[0] > size[1] else (short, long)


def padding_bytes(size: Size) -> int:
    padded = padded_size(size)
    return 0 if padded == size else 2 * 4 * math.prod(padded)


def _padded(image: Image.Image) -> Image.Image:
    size = padded_size(image.size)
    if size == image.size:
        return image
    canvas = Image.new("RGB", size, "white")
    canvas.paste(image.reduce(math.ceil(max(image.size) / max(size))))
    return canvas
