"""SmolVLM2: Idefics3 with video. Each frame is one tile, behind its timestamp."""

from datetime import timedelta

import numpy as np
from PIL import Image

from epd.models.checkpoint import Checkpoint
from epd.models.families import text
from epd.models.families.idefics3 import LANGUAGE_PREFIXES, Idefics3Vision, fit_longest_edge
from epd.models.family import ChatContent, ChatParts, Model
from epd.models.layout import Clip, MediaLayout, Preprocessing, SpanLayout, VideoCut, resize_bytes

_VIDEO = "<video>"
_CAPTION_TOKENS = 14  # around each frame's own

_ONES = (
    *("", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def describe(checkpoint: Checkpoint) -> Model:
    language = text.backbone(checkpoint.config)
    return Model(checkpoint, language, LANGUAGE_PREFIXES, SmolVlmVision(checkpoint))


class SmolVlmVision(Idefics3Vision):
    markers = (*Idefics3Vision.markers, _VIDEO)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = {**self.placeholders, "video": _VIDEO}
        processor = checkpoint.video_processor
        sampling = processor.get("video_sampling", {})
        self._fps: float = sampling.get("fps") or processor.get("fps") or 1
        self._max_frames = sampling.get("max_frames") or processor.get("num_frames") or 64
        size = processor.get("size") or sampling.get("video_size", {})
        self._frame_edge = size.get("longest_edge", self._tile)

    def chat_content(self, source: str, *, shipped: bool) -> ChatContent | None:
        """The published template drops video parts, so it gets each one as a text part instead."""
        return _videos_as_text if shipped and _VIDEO not in source else None

    def cut_video(self, clip: Clip, options: Preprocessing) -> VideoCut:
        limit = options.frame_limit(self._max_frames, self._rows + _CAPTION_TOKENS)
        fps = options.fps or self._fps
        frames = options.unsampled_frames(clip, limit) or _sample(clip, fps, limit)
        prompt = (
            f"You are provided the following series of {_in_words(len(frames))} frames "
            f"from a {timedelta(seconds=int(clip.duration_s))} [H:MM:SS] video.\n"
        )
        for frame in frames:
            minutes, seconds = divmod(int(frame / clip.fps), 60)
            prompt += f"\nFrame from {minutes:02d}:{seconds:02d}:{self._overview_text}"
        tile, fitted = (self._tile, self._tile), fit_longest_edge(*clip.size, self._frame_edge)

        def resize(frame: Image.Image) -> Image.Image:
            return frame.resize(fitted, self._filter).resize(tile, self._filter)

        spans = tuple(SpanLayout(self._rows, (index,)) for index in range(len(frames)))
        layout = MediaLayout(prompt + "\n\n", self._token_id, spans, tile)
        units = tuple((frame,) for frame in frames)
        return VideoCut(layout, units, resize, resize_bytes(clip.size, fitted))


def _videos_as_text(parts: ChatParts) -> ChatParts:
    return [{"type": "text", "text": _VIDEO} if part["type"] == "video" else part for part in parts]


def _sample(clip: Clip, fps: float, limit: int) -> list[int]:
    """Evenly spaced, and without the first and the last second of a long clip."""
    count = max(round(min(fps * clip.duration_s, limit)), 1)
    first, last = 0, clip.frames - 1
    if clip.duration_s - 2 > limit * fps:
        inner = int(clip.fps), min(int(clip.frames - clip.fps), last)
        first, last = inner if inner[0] < inner[1] else (first, last)
    return sorted(set(np.linspace(first, last, count, dtype=int).tolist()))


def _in_words(number: int) -> str:
    """A positive number as the model read it in training: "one hundred and twenty-one"."""
    if number < 20:
        return _ONES[number]
    if number < 100:
        return f"{_TENS[number // 10 - 2]}-{_ONES[number % 10]}".rstrip("-")
    scale, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    whole, rest = divmod(number, scale)
    joint = "" if rest == 0 else " and " if rest < 100 else ", "
    return f"{_in_words(whole)} {name}{joint}{_in_words(rest)}"
