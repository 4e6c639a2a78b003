"""What a family is told about a media item, and how it answers that the item enters a prompt."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

Detail = Literal["low", "high"]
Pixels = NDArray[np.uint8]  # [frames, height, width, 3]
UnitShape = tuple[int, ...]
Size = tuple[int, int]  # width and height

CHOICES: Mapping[str, tuple[object, ...]] = {
    "do_image_splitting": (False, True),
    "do_sample_frames": (True, False),
    "max_soft_tokens": (70, 140, 280, 560, 1120),
    "downsample_mode": ("16x", "4x"),
}
"""The fields of `Preprocessing` that have only a few values, with the cheapest first."""


@dataclass(frozen=True)
class Preprocessing:
    """All that an item's units depend on besides its file. None leaves a choice to the family."""

    context_tokens: int
    detail: Detail = "high"
    min_pixels: int | None = None
    max_pixels: int | None = None
    longest_edge: int | None = None
    do_image_splitting: bool | None = None
    max_tiles: int | None = None
    max_soft_tokens: int | None = None
    max_slice_nums: int | None = None
    downsample_mode: str | None = None
    fps: float | None = None
    num_frames: int | None = None  # asks for this many or, with a rate, for no more
    max_frames: int | None = None
    do_sample_frames: bool | None = None  # False takes every frame that the limits allow
    frame_ceiling: int = 2**31  # the server's, which also holds for a family's default

    @property
    def token_budget(self) -> int:
        """What one item may take by default, so that a question and an answer still fit."""
        return self.context_tokens * 3 // 4

    def frame_limit(self, default: int, tokens_per_frame: int) -> int:
        asked = [limit for limit in (self.num_frames, self.max_frames) if limit]
        fitting = max(min(default, self.token_budget // tokens_per_frame), 1)
        return min(min(asked, default=fitting), self.frame_ceiling)

    def frames_at_rate(self, clip: "Clip", default_fps: float | None) -> float:
        """How many frames the rate asks for, before any limit. Without a rate, all."""
        fps = self.fps or (None if self.num_frames else default_fps)
        return clip.frames if fps is None else min(clip.duration_s * fps, clip.frames)

    def unsampled_frames(self, clip: "Clip", limit: int) -> list[int] | None:
        """Every frame, thinned evenly to `limit`. None if the family's own rule is to choose."""
        return _spread(min(clip.frames, limit), clip) if self.do_sample_frames is False else None

    def even_frames(self, clip: "Clip", default_fps: float | None, limit: int) -> list[int]:
        """The first frame of each of as many equal parts as the rate and the limit allow."""
        count = max(min(int(self.frames_at_rate(clip, default_fps)), limit), 1)
        return self.unsampled_frames(clip, limit) or _spread(count, clip)


@dataclass(frozen=True)
class Clip:
    """A video as a viewer shows it."""

    frames: int
    fps: float
    size: tuple[int, int]  # width and height

    @property
    def duration_s(self) -> float:
        return self.frames / self.fps


def _spread(count: int, clip: Clip) -> list[int]:
    return [index * clip.frames // count for index in range(count)]


def resize_bytes(size: Size, target: Size) -> int:
    """At least the memory that it takes to resize a picture and copy the result into arrays."""
    weights = 64 * (sum(size) + sum(target))  # a filter has several for each row and column
    half_done = 4 * target[0] * size[1]
    return weights + math.prod(target) * 4 + max(half_done, math.prod(target) * 6)


@dataclass(frozen=True)
class Grid:
    """A span's M-RoPE positions, counted from the start of the run of spans that it is in."""

    time: int
    rows: int
    columns: int

    def offsets(self) -> NDArray[np.int32]:
        """[tokens, 3]"""
        offsets = np.indices((1, self.rows, self.columns), dtype=np.int32).reshape(3, -1).T
        offsets[:, 0] = self.time
        return offsets


@dataclass(frozen=True)
class SpanLayout:
    length: int
    units: tuple[int, ...]  # indexes into the item's units
    recipe: tuple[int, ...] = ()
    grid: Grid | None = None  # None counts positions as text does


@dataclass(frozen=True)
class MediaLayout:
    """How one media item appears in a prompt."""

    text: str  # replaces the item's placeholder; its media tokens are the spans, in order
    token_id: int  # of those media tokens
    spans: tuple[SpanLayout, ...]
    size: tuple[int, int]  # width and height after resizing

    @property
    def media_tokens(self) -> int:
        return sum(span.length for span in self.spans)


@dataclass(frozen=True)
class VideoCut:
    """How a video becomes units. It is known, and can be refused, before the frames are decoded."""

    layout: MediaLayout
    units: tuple[tuple[int, ...], ...]  # each unit's frames, by their number in the clip
    resize: "Callable[[Image], Image | list[Pixels]]"
    """May instead cut a frame into a list of units, which then stand for its entry in `units`."""
    extra_bytes: int = 0
    """The memory that `resize` takes for all frames, beyond making each of `layout.size`."""

    def peak_bytes(self, clip: Clip) -> int:
        """At least the memory that `pixels` takes, besides the frame that it is given."""
        frames = sum(map(len, self.units)) + len(self.units[0])  # one unit exists twice
        kept = frames * math.prod(self.layout.size) * 3
        return kept + resize_bytes(clip.size, self.layout.size) + self.extra_bytes

    def pixels(self, frames: "Iterable[tuple[int, Image]]") -> list[Pixels]:
        """The units, from numbered frames, of which only one is held at its full size."""
        pieces = {}
        for number, frame in frames:
            resized = self.resize(frame)
            pieces[number] = resized if isinstance(resized, list) else [np.asarray(resized)[None]]
        units: list[Pixels] = []
        uses = Counter(number for unit in self.units for number in set(unit))
        for unit in self.units:
            units += map(np.concatenate, zip(*(pieces[number] for number in unit), strict=True))
            for number in set(unit):
                uses[number] -= 1
                if not uses[number]:
                    del pieces[number]
        return units
