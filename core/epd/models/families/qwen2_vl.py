"""Qwen2-VL and Qwen2.5-VL. The second adds window attention, and positions that count seconds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from epd.models.checkpoint import Checkpoint
from epd.models.families.qwen_vision import (
    IMAGE,
    LANGUAGE_PREFIXES,
    VIDEO,
    Area,
    QwenVision,
    padded_size,
    padding_bytes,
)
from epd.models.families.text import llama_style
from epd.models.family import Model, Tower
from epd.models.layout import Clip, MediaLayout, Preprocessing, VideoCut

if TYPE_CHECKING:
    from epd.models.networks.loader import Loader

_SPARE_POSITIONS = 2**15  # four and a half hours of video, at the published two a second


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    sections = config["text_config"]["rope_parameters"].get("mrope_section", [16, 24, 24])
    axes = [index % 3 for index, size in enumerate(sections) for _ in range(size)]
    language = llama_style(config, mrope_axes=axes)
    if config["model_type"] == "qwen2_5_vl":
        language = replace(language, spare_positions=_SPARE_POSITIONS)
    return Model(checkpoint, language, LANGUAGE_PREFIXES, Qwen2Vision(checkpoint))


class Qwen2Vision(QwenVision):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = {"image": IMAGE, "video": VIDEO}
        self._frame_area = Area.read(self._video, Area(128 * 28 * 28, 768 * 28 * 28))
        self._most_pixels = max(self._most_pixels, self._frame_area.most)

    def cut_video(self, clip: Clip, options: Preprocessing) -> VideoCut:
        area = self._frame_area.changed(options.min_pixels, options.max_pixels)
        limit = self._frame_limit(options, area.least)
        frames = options.unsampled_frames(clip, limit) or self._sample(clip, options, limit)
        # The frames share a budget of tokens, but none goes below the least area.
        tokens = min(self._video.get("max_video_tokens") or 128_000, options.token_budget)
        share = int(tokens * self._step**2 * 0.9) * self._group // len(frames)
        area = area.capped(max(share, int(area.least * 1.05)))
        size = area.fit(padded_size(clip.size), self._step)

        units = self._grouped(frames)
        times = self._times(len(units), len(frames) / clip.frames * clip.fps)
        spans = tuple(self._span(index, size, time) for index, time in enumerate(times))
        text = VIDEO * sum(span.length for span in spans)
        layout = MediaLayout(text, self._checkpoint.config["video_token_id"], spans, size)
        return VideoCut(layout, units, self._resizer(size), padding_bytes(clip.size))

    def _sample(self, clip: Clip, options: Preprocessing, limit: int) -> list[int]:
        """Whole groups of frames, evenly spaced from the first on."""
        wanted = options.frames_at_rate(clip, self._video.get("fps") or 2)
        count = min(max(wanted, self._video.get("min_frames") or 4), limit, clip.frames)
        count = max(int(count) // self._group * self._group, 1)
        return [index * clip.frames // count for index in range(count)]

    def _times(self, units: int, sampled_fps: float) -> list[int]:
        config = self._checkpoint.config
        if config["model_type"] == "qwen2_vl":
            return list(range(units))
        # In float32, as transformers computes it: the rounding decides some positions.
        seconds = np.float32(self._group / sampled_fps)
        interval = seconds * np.float32(config["vision_config"]["tokens_per_second"])
        times = np.arange(units, dtype=np.float32) * interval
        return [int(time) for time in np.minimum(times, 2**30)]

    def step_values_per_patch(self, tower: Mapping[str, Any]) -> int:
        """Unlike most towers, this one adds no learned positions to its patches."""
        hidden: int = tower.get("embed_dim") or tower["hidden_size"]
        return super().step_values_per_patch(tower) - 2 * hidden

    def load_tower(self, load: "Loader") -> Tower:
        from epd.models.networks.qwen_vl import QwenTower

        return QwenTower(self._checkpoint, load)
