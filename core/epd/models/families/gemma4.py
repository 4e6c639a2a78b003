"""Gemma 4: a picture or a frame is one unit, resized to about a chosen number of tokens."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from epd.errors import InvalidRequest, StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.families import gemma4_text
from epd.models.family import Model, Tower, Vision
from epd.models.layout import (
    CHOICES,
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
    from epd.models.networks.loader import Loader

_START, _END, _IMAGE, _VIDEO = "<|image>", "<image|>", "<|image|>", "<|video|>"
_FEWEST_TOKENS, _MOST_TOKENS = 70, 1120
_CAPTION_TOKENS = 9  # around each frame's own


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    return Model(
        checkpoint,
        gemma4_text.language(config),
        ("model.language_model",),
        Gemma4Vision(checkpoint) if config["vision_config"] else None,
        reasoning="gemma4",
        skipped=("model.audio_tower.", "model.embed_audio."),
    )


class Gemma4Vision(Vision):
    markers = (_START, _END, _IMAGE, _VIDEO, "<|audio>", "<audio|>", "<|audio|>")

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, processor = checkpoint.config, checkpoint.image_processor
        vision, video = config["vision_config"], checkpoint.video_processor
        self._checkpoint = checkpoint
        self._pool: int = vision["pooling_kernel_size"]
        self._patch: int = vision["patch_size"]
        self._step: int = self._pool * self._patch  # pixels along one side of a token
        self._longest: int = vision["position_embedding_size"] * self._patch
        self._filter = Image.Resampling(processor.get("resample", Image.Resampling.BICUBIC))
        self._frame_tokens: int = video.get("max_soft_tokens") or _FEWEST_TOKENS
        self._frames: int = video.get("num_frames") or 32
        self._fps: float | None = video.get("fps")
        self.placeholders = {"image": _IMAGE, "video": _VIDEO}
        self.width = config["text_config"]["hidden_size"]
        self.resolution = {"max_soft_tokens": processor.get("max_soft_tokens", 280)}

        allowed = CHOICES["max_soft_tokens"]
        if not {self._frame_tokens, *self.resolution.values()} <= set(allowed):
            raise StartupError(f"the processor's max_soft_tokens must be one of {allowed}")
        if vision["num_key_value_heads"] != vision["num_attention_heads"]:
            raise StartupError("a vision tower with fewer KV heads than heads is not supported")

    def cut(self, image: Image.Image, options: Preprocessing) -> tuple[MediaLayout, list[Pixels]]:
        size = self.picture_size(image.size, options)
        length = math.prod(size) // self._step**2
        token_id, spans = self._checkpoint.config["image_token_id"], (SpanLayout(length, (0,)),)
        layout = MediaLayout(_START + _IMAGE * length + _END, token_id, spans, size)
        return layout, [np.asarray(image.resize(size, self._filter))[None]]

    def cut_bytes(self, size: Size, options: Preprocessing) -> int:
        return resize_bytes(size, self.picture_size(size, options))

    def picture_size(self, size: Size, options: Preprocessing) -> Size:
        tokens = options.max_soft_tokens or self.resolution["max_soft_tokens"]
        while not options.max_soft_tokens and tokens > max(options.token_budget, _FEWEST_TOKENS):
            tokens //= 2
        return self._fit(size, _FEWEST_TOKENS if options.detail == "low" else tokens)

    def cut_video(self, clip: Clip, options: Preprocessing) -> VideoCut:
        size = self._fit(clip.size, options.max_soft_tokens or self._frame_tokens)
        length = math.prod(size) // self._step**2
        limit = options.frame_limit(self._frames, length + _CAPTION_TOKENS)
        frames = options.even_frames(clip, self._fps, limit)
        times = (divmod(int(frame / clip.fps), 60) for frame in frames)
        text = " ".join(f"{m:02d}:{s:02d} {_START}{_VIDEO * length}{_END}" for m, s in times)
        spans = tuple(SpanLayout(length, (index,)) for index in range(len(frames)))
        layout = MediaLayout(text, self._checkpoint.config["video_token_id"], spans, size)
        units = tuple((frame,) for frame in frames)
        return VideoCut(layout, units, lambda frame: frame.resize(size, self._filter))

    def _fit(self, size: tuple[int, int], tokens: int) -> tuple[int, int]:
        """The largest size of this shape in whole tokens. A very thin one gets a line of them."""
        scale = math.sqrt(tokens * self._step**2 / math.prod(size))
        counts = (math.floor(scale * side / self._step) for side in size)
        width, height = (min(max(count, 1), tokens) * self._step for count in counts)
        return width, height

    def rows(self, shape: UnitShape) -> int:
        sides = range(self._step, self._longest + 1, self._step)
        match shape:
            case (1, height, width, 3) if height in sides and width in sides:
                if (rows := height * width // self._step**2) <= _MOST_TOKENS:
                    return rows
        raise InvalidRequest(
            f"a unit must be one RGB frame of at most {_MOST_TOKENS} squares of {self._step} "
            f"pixels a side, not {shape}"
        )

    def patches(self, shape: UnitShape) -> int:
        return self.rows(shape) * self._pool**2

    def sample_shape(self) -> UnitShape:
        side = math.isqrt(self.resolution["max_soft_tokens"]) * self._step
        return 1, side, side, 3

    def largest_shape(self, context_tokens: int) -> UnitShape:
        longest = self._longest // self._step
        rows, columns = min(28, longest), min(_MOST_TOKENS // 28, longest)
        return 1, rows * self._step, columns * self._step, 3

    def step_values_per_patch(self, tower: Mapping[str, Any]) -> int:
        """Its MLP keeps gates and values apart, and each norm and clamp makes a copy."""
        return 2 * super().step_values_per_patch(tower)

    def load_tower(self, load: "Loader") -> Tower:
        from epd.models.networks.gemma4_vision import Gemma4Tower

        return Gemma4Tower(self._checkpoint, load)
