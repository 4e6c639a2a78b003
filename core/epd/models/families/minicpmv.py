"""MiniCPM-V 2.6: Qwen2, and slices that a resampler turns into a fixed number of rows.

Its checkpoints name code of their own, which is never run. transformers does not know them.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from epd.errors import InvalidRequest, StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.families import text
from epd.models.families.minicpm_vision import MARKERS, SlicedVision, numbering
from epd.models.family import ChatContent, Model, Tower
from epd.models.layout import Clip, Preprocessing, UnitShape

if TYPE_CHECKING:
    from epd.models.networks.loader import Loader

_IMAGE, _VIDEO, _ROW = "(<image>./</image>)", "(<video>./</video>)", "<unk>"

_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_DEFAULTS |= {"max_position_embeddings": 32768, "query_num": 64, "drop_vision_last_layer": True}
_TOWER_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_TOWER_DEFAULTS |= {"num_attention_heads": 16, "image_size": 980, "patch_size": 14}


def describe(checkpoint: Checkpoint) -> Model:
    version = checkpoint.read_json("config.json").get("version")
    if str(version) != "2.6":
        raise StartupError(
            f"MiniCPM-V {version or 'without a version'} is not supported. Versions 2.6 and 4.6 are"
        )
    checkpoint = _Respelt(checkpoint.folder)
    language = text.llama_style(checkpoint.config)
    return Model(checkpoint, language, ("llm.model",), ResampledVision(checkpoint))


class _Respelt(Checkpoint):
    """Its configs as transformers would spell them, with the defaults of the model's own code."""

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = _DEFAULTS | self.read_json("config.json")
        if config.get("use_sliding_window"):
            raise StartupError("MiniCPM-V with a sliding window is not supported")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        base = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": config.get("rope_theta", 1e4),
        }
        tower: dict[str, Any] = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
        tower |= _TOWER_DEFAULTS | (config.get("vision_config") or {})
        tower["num_hidden_layers"] -= config["drop_vision_last_layer"]
        return config | {"rope_parameters": base | rope, "vision_config": tower}

    @cached_property
    def image_processor(self) -> dict[str, Any]:
        processor = Checkpoint(self.folder).image_processor
        statistics = {f"image_{s}": processor.get(f"norm_{s}", 0.5) for s in ("mean", "std")}
        return processor | statistics


class ResampledVision(SlicedVision):
    markers = (*MARKERS, _ROW, "<video>")
    # Video is a picture for each frame, with the settings of the model's card.
    _frame_slices, _most_frames, _between_frames = 2, 64, "\n"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        added = json.loads(checkpoint.tokenizer_json()).get("added_tokens", ())
        ids = {token["content"]: token["id"] for token in added}
        if _ROW not in ids:
            raise StartupError(f"{checkpoint.folder} has a tokenizer without the token {_ROW}")
        self._queries: int = checkpoint.config["query_num"]
        self._steps = (self._patch,)
        self._tokens = {"image": (_ROW, ids[_ROW]), "video": (_ROW, ids[_ROW])}
        self._frame_slices = min(self._frame_slices, self.resolution["max_slice_nums"])
        self.placeholders = {"image": _IMAGE, "video": _VIDEO}
        self.width = checkpoint.config["hidden_size"]

    def chat_template(self, source: str) -> str:
        numbered = [_IMAGE] if self._checkpoint.image_processor.get("use_image_id") else []
        return numbering(source, numbered)

    def chat_content(self, source: str, *, shipped: bool) -> ChatContent:
        """The shipped template takes only strings: the model's own code gives each part a line."""
        media = {"image": _IMAGE, "video": _VIDEO}
        return lambda parts: "\n".join(media.get(part["type"]) or part["text"] for part in parts)

    def _step(self, options: Preprocessing) -> int:
        return self._patch

    def _default_frames(self, clip: Clip, limit: int) -> list[int]:
        frames = range(0, clip.frames, max(round(clip.fps), 1))
        count = min(len(frames), limit)
        gap = len(frames) / count
        return [frames[int(index * gap + gap / 2)] for index in range(count)]

    def rows(self, shape: UnitShape) -> int:
        if self.patches(shape) < self._queries:
            raise InvalidRequest(f"a unit needs at least {self._queries} patches, unlike {shape}")
        return self._queries

    def step_values_per_patch(self, tower: Mapping[str, Any]) -> int:
        """The resampler has each patch at the language model's width, several times."""
        return super().step_values_per_patch(tower) + 4 * self.width

    def load_tower(self, load: "Loader") -> Tower:
        from epd.models.networks.minicpm import ResamplingTower

        return ResamplingTower(self._checkpoint, load)
