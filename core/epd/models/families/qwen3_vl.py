"""Qwen3-VL: interleaved M-RoPE, features for several layers, and timestamps in the text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from epd.models.checkpoint import Checkpoint
from epd.models.families.qwen_vision import (
    END,
    IMAGE,
    LANGUAGE_PREFIXES,
    START,
    VIDEO,
    Area,
    QwenVision,
    padded_size,
    padding_bytes,
)
from epd.models.families.text import head_dim, llama_style
from epd.models.family import Model, Tower
from epd.models.layout import Clip, MediaLayout, Preprocessing, VideoCut

if TYPE_CHECKING:
    from epd.models.networks.loader import Loader


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    text = config["text_config"]
    sections = text["rope_parameters"].get("mrope_section", [24, 20, 20])
    axes = interleaved_axes(sections, head_dim(text) // 2)
    language = llama_style(config, qk_norm=True, mrope_axes=axes)
    vision = Qwen3Vision(checkpoint, config["vision_config"]["deepstack_visual_indexes"])
    return Model(checkpoint, language, LANGUAGE_PREFIXES, vision)


def describe_moe(checkpoint: Checkpoint) -> Model:
    return replace(describe(checkpoint), reasoning="think")


def interleaved_axes(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    """The axes take turns, and time gets the frequencies that rows and columns leave."""
    return tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(pairs))


class Qwen3Vision(QwenVision):
    def __init__(self, checkpoint: Checkpoint, early_layers: Sequence[int] = ()) -> None:
        """Each of the tower's `early_layers` feeds one more layer of the language model."""
        super().__init__(checkpoint)
        self.placeholders = {"image": IMAGE, "video": START + VIDEO + END}
        self.width *= 1 + len(early_layers)
        self._early_layers = early_layers
        self._clip_area = Area.read(self._video, Area(128 * 32 * 32, 768 * 32 * 32))
        self._most_pixels = max(self._most_pixels, self._clip_area.most // self._group)

    def cut_video(self, clip: Clip, options: Preprocessing) -> VideoCut:
        wanted = int(options.frames_at_rate(clip, self._video.get("fps") or 2))
        least = self._video.get("min_frames") or 4
        limit = self._frame_limit(options, options.min_pixels or 0)
        count = min(max(wanted, least), limit, clip.frames)
        sampled = np.linspace(0, clip.frames - 1, count).round().astype(int).tolist()
        units = self._grouped(options.unsampled_frames(clip, limit) or sampled)
        size = self._frame_size(clip, len(units) * self._group, options)

        spans = tuple(self._span(index, size) for index in range(len(units)))
        seconds = ((unit[0] / clip.fps + unit[-1] / clip.fps) / 2 for unit in units)
        text = "".join(f"<{s:.1f} seconds>{START}{VIDEO * spans[0].length}{END}" for s in seconds)
        layout = MediaLayout(text, self._checkpoint.config["video_token_id"], spans, size)
        return VideoCut(layout, units, self._resizer(size), padding_bytes(clip.size))

    def _frame_size(self, clip: Clip, frames: int, options: Preprocessing) -> tuple[int, int]:
        """The checkpoint's area is that of all frames together; the options' is that of one."""
        area = self._clip_area.capped(int(options.token_budget * 0.8) * self._group * self._step**2)
        if options.max_pixels:
            area = area.capped(options.max_pixels * frames)
        if options.min_pixels:
            area = area.changed(options.min_pixels * frames, None)
        width, height = padded_size(clip.size)
        if min(width, height) < self._step:
            scale = self._step / min(width, height)
            width, height = int(width * scale), int(height * scale)
        return area.fit((width, height), self._step, frames)

    def load_tower(self, load: "Loader") -> Tower:
        from epd.models.networks.qwen_vl import QwenTower

        return QwenTower(self._checkpoint, load, self._early_layers)
