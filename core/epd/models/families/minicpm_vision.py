"""What MiniCPM-V's versions share: a picture or a frame is an overview and a grid of slices.

Each of those is a unit. It is shaped [strips, step, width, 3], where `step` is what its sides are
multiples of. The bytes are those of the plain picture, and the same picture at two token sizes
is two units with keys of their own.
"""

import json
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from epd.errors import InvalidRequest
from epd.models.checkpoint import Checkpoint
from epd.models.family import Vision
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

MARKERS = ("<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>")

_NUMBERING = """\
{%- set prompt = namespace(text=rendered) -%}
{%- for placeholder in placeholders -%}
  {%- set pieces = prompt.text.split(placeholder) -%}
  {%- set prompt.text -%}
    {%- for piece in pieces -%}
      {{- piece -}}
      {%- if not loop.last %}<image_id>{{ loop.index0 }}</image_id>{{ placeholder }}{% endif -%}
    {%- endfor -%}
  {%- endset -%}
{%- endfor -%}
{{- prompt.text -}}"""

_MAX_ASPECT_RATIO = 256
"""A thinner unit is squeezed, since its short side cannot shrink as its long one grows."""


@dataclass(frozen=True)
class Slicing:
    """How pictures of one size are cut."""

    step: int
    overview: Size
    slice: Size
    columns: int  # of slices, as are the rows. Both are 0 if there is only the overview
    rows: int

    @property
    def size(self) -> Size:
        whole = self.slice[0] * self.columns, self.slice[1] * self.rows
        return whole if self.rows else self.overview

    @property
    def shapes(self) -> list[UnitShape]:
        sizes = [self.overview] + [self.slice] * (self.columns * self.rows)
        return [(height // self.step, self.step, width, 3) for width, height in sizes]

    def cut(self, resample: Image.Resampling, image: Image.Image) -> list[Pixels]:
        units = [np.asarray(image.resize(self.overview, resample))]
        if self.rows:
            lines = np.vsplit(np.asarray(image.resize(self.size, resample)), self.rows)
            units += [unit.copy() for line in lines for unit in np.hsplit(line, self.columns)]
        return [unit.reshape(shape) for unit, shape in zip(units, self.shapes, strict=True)]


class SlicedVision(Vision):
    resolution: Mapping[str, Any]
    _steps: tuple[int, ...]
    """The steps that the tower takes."""
    _tokens: Mapping[str, tuple[str, int]]
    """The token that stands for a row of an "image" or a "video", and its id."""
    _frame_slices: int
    _most_frames: int
    _between_frames: str

    def __init__(self, checkpoint: Checkpoint) -> None:
        processor = checkpoint.image_processor
        self._checkpoint = checkpoint
        self._patch: int = checkpoint.config["vision_config"]["patch_size"]
        self._edge: int = processor.get("scale_resolution", 448)  # of a unit that is square
        self._filter = Image.Resampling(processor.get("resample", Image.Resampling.BICUBIC))
        self.resolution = {"max_slice_nums": most_slices(processor)}

    @abstractmethod
    def _step(self, options: Preprocessing) -> int: ...

    @abstractmethod
    def _default_frames(self, clip: Clip, limit: int) -> list[int]:
        """About one a second."""

    def cut(self, image: Image.Image, options: Preprocessing) -> tuple[MediaLayout, list[Pixels]]:
        slicing = self._slicing(image.size, self.resolution["max_slice_nums"], options)
        return self._layout("image", slicing, 1), slicing.cut(self._filter, image)

    def cut_bytes(self, size: Size, options: Preprocessing) -> int:
        slicing = self._slicing(size, self.resolution["max_slice_nums"], options)
        return resize_bytes(size, slicing.size) + resize_bytes(size, slicing.overview)

    def picture_size(self, size: Size, options: Preprocessing) -> Size:
        return self._slicing(size, self.resolution["max_slice_nums"], options).size

    def cut_video(self, clip: Clip, options: Preprocessing) -> VideoCut:
        slicing = self._slicing(clip.size, self._frame_slices, options)
        limit = options.frame_limit(self._most_frames, self._length(slicing))
        if options.fps or options.num_frames or options.do_sample_frames is False:
            frames = options.even_frames(clip, None, limit)
        else:
            frames = self._default_frames(clip, limit)
        layout, units = self._layout("video", slicing, len(frames)), [(f,) for f in frames]
        overview_bytes = (len(frames) + 1) * math.prod(slicing.overview) * 3 if slicing.rows else 0
        return VideoCut(layout, tuple(units), partial(slicing.cut, self._filter), overview_bytes)

    def _slicing(self, size: Size, default_slices: int, options: Preprocessing) -> Slicing:
        most = 1 if options.detail == "low" else options.max_slice_nums or default_slices
        step = self._step(options)
        overview = self._fit(*size, step)
        while grid := _best_grid(size, self._edge, most):
            width, height = (max(round(side / n), 1) for side, n in zip(size, grid, strict=True))
            slicing = Slicing(step, overview, self._fit(width, height, step), *grid)
            if options.max_slice_nums or self._length(slicing) <= options.token_budget:
                return slicing
            most = math.prod(grid) - 1
        return Slicing(step, overview, overview, 0, 0)

    def _fit(self, width: int, height: int, step: int) -> Size:
        """Multiples of `step` near this shape and a unit's area, rounded as the processor does."""
        ratio = min(max(width / height, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO)
        height = int(self._edge / math.sqrt(ratio))
        width, height = (max(round(n / step), 1) * step for n in (int(height * ratio), height))
        return width, height

    def _length(self, slicing: Slicing) -> int:
        """Tokens, with the markers around each unit and a new line for each row."""
        return sum(self.rows(shape) + 2 for shape in slicing.shapes) + slicing.rows + 1

    def _layout(self, kind: str, slicing: Slicing, frames: int) -> MediaLayout:
        token, token_id = self._tokens[kind]
        lengths = [self.rows(shape) for shape in slicing.shapes]
        line = f"<slice>{token * lengths[-1]}</slice>" * slicing.columns
        text = f"<image>{token * lengths[0]}</image>" + "\n".join([line] * slicing.rows)
        spans = tuple(SpanLayout(length, (unit,)) for unit, length in enumerate(lengths * frames))
        return MediaLayout(
            self._between_frames.join([text] * frames), token_id, spans, slicing.size
        )

    def patches(self, shape: UnitShape) -> int:
        match shape:
            case (strips, step, width, 3) if (
                step in self._steps and strips > 0 and width > 0 and width % step == 0
            ):
                return strips * step * width // self._patch**2
        raise InvalidRequest(
            f"a unit must be RGB strips of a height in {self._steps}, and of a width that is a "
            f"multiple of it, not {shape}"
        )

    def sample_shape(self) -> UnitShape:
        step = self._step(Preprocessing(0))
        width, height = self._fit(1, 1, step)
        return height // step, step, width, 3

    def largest_shape(self, context_tokens: int) -> UnitShape:
        """A unit is largest when it is so thin that its short side is rounded up to one step."""
        strips, step, width, _ = self.sample_shape()
        thinnest = self._fit(_MAX_ASPECT_RATIO, 1, step)
        return max(2 * strips, -(-math.prod(thinnest) // (step * width))), step, width, 3


def most_slices(processor: Mapping[str, Any]) -> int:
    return processor.get("max_slice_nums", 9) if processor.get("slice_mode", True) else 1


def numbering(template: str, placeholders: Sequence[str]) -> str:
    """A chat template that also numbers each kind of item. A cached layout cannot hold that."""
    body = template.removesuffix("\n")  # as Jinja does at a template's end
    marks = f"{{%- set placeholders = {json.dumps(placeholders)} -%}}"
    return "{% set rendered +%}" + body + "{%+ endset %}" + marks + _NUMBERING


def _best_grid(size: Size, edge: int, most: int) -> Size | None:
    """Columns and rows: about as many slices as the area needs, each as square as can be."""
    wanted = min(math.ceil(math.prod(size) / edge**2), most)
    if wanted < 2:
        return None
    grids = [
        (columns, count // columns)
        for count in range(max(wanted - 1, 2), min(wanted + 1, most) + 1)
        for columns in range(1, count + 1)
        if count % columns == 0
    ]
    shape = math.log(size[0] / size[1])
    return min(grids, key=lambda grid: abs(shape - math.log(grid[0] / grid[1])))
