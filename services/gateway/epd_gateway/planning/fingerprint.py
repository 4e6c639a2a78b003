"""The public `system_fingerprint`: a digest of all that decides a reply, besides its request.

Its parts have names, so that two fingerprints can be compared. What cannot change a bit, such as
the block size or the topology, stays out.
"""

import json
import unicodedata
from collections.abc import Mapping
from datetime import date
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

import av
from PIL import ImageFont, features

from epd import keys
from epd.errors import StartupError
from epd.models.family import Model
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning.planner import Planner
from epd_gateway.settings import GatewaySettings

RULES_VERSION = 1
"""Raise it when a change to the gateway gives some request other tokens, pixels or grammar, or
gives some tokens another text."""

LIBRARIES = (
    "jinja2",
    "llguidance",
    "pydantic-core",  # writes the JSON of schemas
    "regex",
    "tokenizers",
    "transformers",
)
MEDIA_LIBRARIES = ("av", "numpy", "pi-heif", "pillow", "pypdfium2")

_TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_CODECS = ("jpg", "libjpeg_turbo", "webp", "avif", "libtiff", "littlecms2")
_SHOWN_DIGITS = 16


class GatewayParts:
    """What the gateway does to a request before the workers see it."""

    def __init__(
        self,
        model: Model,
        planner: Planner,
        sampling_defaults: Mapping[str, Any],
        settings: GatewaySettings,
        media: MediaSettings,
    ) -> None:
        checkpoint, template = model.checkpoint, planner.template
        special = [checkpoint.read_json(name) for name in _TOKENIZER_CONFIGS]
        self._fixed = {
            "rules": str(RULES_VERSION),
            "max_model_len": str(planner.max_model_len),
            "tokenizer": _digest([checkpoint.tokenizer_digest, special]),
            "chat_template": _digest(template.description),
            "reasoning_parser": planner.reasoning.name,
            "sampling_defaults": _json(sampling_defaults),
            "unicode": unicodedata.unidata_version,
            **{name: metadata.version(name) for name in LIBRARIES},
        }
        if model.vision:
            self._fixed |= _media_parts(model, media)
        self._writes_date = template.writes_date
        day = settings.chat_template_date
        self._date = date.fromisoformat(day) if day and self._writes_date else None

    def now(self) -> Mapping[str, str]:
        """A template that writes today's date gives other answers tomorrow."""
        if not self._writes_date:
            return self._fixed
        return self._fixed | {"date": (self._date or date.today()).isoformat()}


def _media_parts(model: Model, media: MediaSettings) -> dict[str, str]:
    codecs = (f"{name} {version}" for name in _CODECS if (version := features.version(name)))
    return {
        "video_config": _digest(model.checkpoint.video_processor),
        "mm_processor_kwargs": _json(json.loads(media.mm_processor_kwargs)),
        "max_video_frames": str(media.max_video_frames),
        # A picture whose pixels are not square is stretched within it.
        "max_image_pixels": str(media.max_image_pixels),
        "pdf_fallback_font": _font_digest(media.pdf_fallback_font),
        # A build from source has the system's, whatever its own version.
        "picture_codecs": ", ".join(codecs),
        "ffmpeg": str(av.ffmpeg_version_info),
        **{name: metadata.version(name) for name in MEDIA_LIBRARIES},
    }


def _font_digest(path: Path | None) -> str:
    if path is None:
        return "none"
    try:
        data = path.read_bytes()
        ImageFont.truetype(path)
    except OSError as error:
        raise StartupError(f"--pdf-fallback-font {path} is no readable font: {error}") from None
    return keys.digest("part", data).hex()[:_SHOWN_DIGITS]


def like_encoders(language: Mapping[str, str]) -> dict[str, str]:
    """The fingerprint of encoders that have these language workers' checkpoint and kernels."""
    return {k: v for k, v in language.items() if k not in ("block_size", "quantization")}


def worker_parts(
    language: Mapping[str, str], vision: Mapping[str, str], llguidance: str, adapter: str
) -> tuple[tuple[str, str], ...]:
    """The encoders have parts of their own only where they differ from the other workers."""
    parts = {name: value for name, value in language.items() if name != "block_size"}
    parts |= {f"encoder_{k}": v for k, v in vision.items() if v != language.get(k)}
    parts |= {"decode_llguidance": llguidance, "adapter": adapter or "none"}
    return tuple(sorted(shortened(parts).items()))


def shortened(fields: Mapping[str, str]) -> dict[str, str]:
    digests = ("weights", "config", "adapter")
    return {k: v[:_SHOWN_DIGITS] if k in digests else v for k, v in fields.items()}


@lru_cache(256)
def system_fingerprint(parts: tuple[tuple[str, str], ...]) -> str:
    return f"fp_{keys.fingerprint_digest(dict(parts)).hex()[:_SHOWN_DIGITS]}"


def _json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _digest(value: Any) -> str:
    return keys.digest("part", _json(value)).hex()[:_SHOWN_DIGITS]
