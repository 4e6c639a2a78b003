"""MiniCPM-V 4.6: Qwen3.5's language model with plain positions, and slices of varying length."""

import math
from typing import TYPE_CHECKING

import numpy as np

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.families import qwen3_5
from epd.models.families.minicpm_vision import MARKERS, SlicedVision, most_slices, numbering
from epd.models.family import Model, Tower
from epd.models.layout import Clip, Preprocessing, UnitShape

if TYPE_CHECKING:
    from epd.models.networks.loader import Loader

_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"
_PATCHES_A_SIDE = {"16x": 4, "4x": 2}  # of a token, by `downsample_mode`


def describe(checkpoint: Checkpoint) -> Model:
    language = qwen3_5.language(checkpoint.config, mrope=False)
    vision, prefixes = MergedVision(checkpoint), ("model.language_model",)
    return Model(checkpoint, language, prefixes, vision, reasoning="think", skipped=("mtp.",))


class MergedVision(SlicedVision):
    markers = (*MARKERS, _IMAGE, _VIDEO)
    _between_frames = ""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, video = checkpoint.config, checkpoint.video_processor
        vision = config["vision_config"]
        mode = checkpoint.image_processor.get("downsample_mode", config["downsample_mode"])
        merges = config["merge_kernel_size"], vision["window_kernel_size"], config["merger_times"]
        if (
            merges != ([2, 2], [2, 2], 1)
            or not 0 <= config["insert_layer_id"] < vision["num_hidden_layers"]
            or mode not in _PATCHES_A_SIDE
        ):
            raise StartupError("the tower must merge 2 x 2 patches after one layer and at its end")
        if video.get("stack_frames", 1) > 1:
            raise StartupError("a video processor that stacks frames is not supported")
        self._steps = tuple(side * self._patch for side in _PATCHES_A_SIDE.values())
        self._tokens = {
            "image": (_IMAGE, config["image_token_id"]),
            "video": (_VIDEO, config["video_token_id"]),
        }
        self._frame_slices = most_slices(video)
        self._most_frames = video.get("max_num_frames") or 128
        self.placeholders = {"image": _IMAGE, "video": _VIDEO}
        self.width = config["text_config"]["hidden_size"]
        self.resolution = {**self.resolution, "downsample_mode": mode}

    def chat_template(self, source: str) -> str:
        if self._checkpoint.image_processor.get("use_image_id", True):
            return numbering(source, [_IMAGE, _VIDEO])
        return source

    def _step(self, options: Preprocessing) -> int:
        mode = options.downsample_mode or self.resolution["downsample_mode"]
        return _PATCHES_A_SIDE[mode] * self._patch

    def _default_frames(self, clip: Clip, limit: int) -> list[int]:
        if clip.duration_s <= limit:
            seconds: list[float] = list(range(math.ceil(clip.duration_s)))
        else:
            tenths = np.linspace(0, int(clip.duration_s / 0.1) - 1, limit, dtype=int)
            seconds = (tenths / 10).tolist()
        return [min(int(second * clip.fps), clip.frames - 1) for second in seconds]

    def rows(self, shape: UnitShape) -> int:
        return self.patches(shape) // (shape[1] // self._patch) ** 2

    def load_tower(self, load: "Loader") -> Tower:
        from epd.models.networks.minicpm import MergingTower

        return MergingTower(self._checkpoint, load)
