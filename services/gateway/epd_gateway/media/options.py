"""`mm_processor_kwargs`: the flag gives defaults and bounds, and a request stays within them."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from epd.errors import InvalidRequest, StartupError
from epd.models.family import Vision
from epd.models.layout import CHOICES
from epd_gateway.media.pages import Selection
from epd_gateway.media.settings import MediaSettings

VIDEO_FIELDS = ("fps", "num_frames", "max_frames", "do_sample_frames")

PAGES = "pages"
"""Comes among the fields of `Preprocessing`, but says which pictures there are to cut."""

_FLAG = "--mm-processor-kwargs"
_KWARGS, _IO_KWARGS = "mm_processor_kwargs", "media_io_kwargs"
_LARGEST = 2**31
# vLLM takes -1 for "no limit" in these. The server's own bounds still hold.
_UNLIMITED = ("fps", "num_frames", "max_frames")


class ProcessorOptions:
    def __init__(self, vision: Vision | None, settings: MediaSettings) -> None:
        """Raises `StartupError` if the flag does not suit the model."""
        resolution = dict(vision.resolution) if vision else {}
        video = VIDEO_FIELDS if vision and "video" in vision.placeholders else ()
        self._fields = {name: name for name in (*resolution, *video) if name != "longest_edge"}
        # transformers' `size` holds pixel counts for some processors, and a length for others.
        sizes = {"shortest_edge": ["min_pixels"], "longest_edge": ["max_pixels", "longest_edge"]}
        for key, fields in sizes.items():
            self._fields |= {f"size.{key}": field for field in fields if field in resolution}
        self._io_fields = {f"video.{name}": name for name in video}
        if vision:
            self._io_fields[f"document.{PAGES}"] = PAGES

        frames = (settings.max_video_frames, "--max-video-frames")
        self._ceilings: dict[str, tuple[Any, str]] = {"num_frames": frames, "max_frames": frames}
        self._least_pixels = 1
        self._defaults = self._read_flag(settings.mm_processor_kwargs)
        chosen = resolution | self._defaults
        if "max_pixels" in chosen:
            chosen["min_pixels"] = chosen["max_pixels"] = max(
                chosen["max_pixels"], self._defaults.get("min_pixels", 1)
            )
        if limits := [chosen[name] for name in ("num_frames", "max_frames") if name in chosen]:
            chosen["num_frames"] = chosen["max_frames"] = min(limits)
        chosen.pop("do_sample_frames", None)  # a default, and no bound
        self._ceilings |= {name: (value, _FLAG) for name, value in chosen.items()}
        self._least_pixels = self._defaults.get("min_pixels", 1)

    def resolve(self, kwargs: Mapping[str, Any], io_kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Fields of `Preprocessing`, from a request's two objects over the flag's."""
        asked = self._read(io_kwargs, _IO_KWARGS, self._io_fields)
        asked |= self._read(kwargs, _KWARGS, self._fields)
        return self._defaults | asked

    def resolve_part(
        self, resolved: Mapping[str, Any], kwargs: Mapping[str, Any], param: str, kind: str
    ) -> dict[str, Any]:
        """The fields for one item: its own `kwargs`, over those `resolved` for its request."""
        skipped = VIDEO_FIELDS if kind == "image" else (PAGES,)
        known = self._fields | {PAGES: PAGES}
        fields = {key: field for key, field in known.items() if field not in skipped}
        shared = {field: value for field, value in resolved.items() if field not in skipped}
        return shared | self._read(kwargs, param, fields)

    def _read_flag(self, text: str) -> dict[str, Any]:
        try:
            kwargs = json.loads(text)
            if isinstance(kwargs, dict):
                return self._read(kwargs, _KWARGS, self._fields)
        except InvalidRequest as error:
            raise StartupError(f"{_FLAG}: {error}") from None
        except ValueError:
            pass
        raise StartupError(f"""{_FLAG} must be a JSON object, like '{{"max_pixels": 1003520}}'""")

    def _read(
        self, kwargs: Mapping[str, Any], where: str, fields: Mapping[str, str]
    ) -> dict[str, Any]:
        values = {}
        for key, value in _flattened(kwargs):
            param = f"{where}.{key[:64]}"
            if value == -1 and key.removeprefix("video.") in _UNLIMITED:
                continue
            if key not in fields:
                known = ", ".join(fields) or "nothing there"
                raise InvalidRequest(f"{param} is not supported: this model takes {known}", param)
            if fields[key] == "fps" and isinstance(value, list) and len(value) == 1:
                [value] = value  # qwen-vl-utils lists one for each video
            if fields[key] == PAGES:
                value = Selection.parse(value, param)
            else:
                self._check(fields[key], value, param)
            values[fields[key]] = value
        if values.get("min_pixels", 0) > values.get("max_pixels", math.inf):
            param = f"{where}.min_pixels"
            raise InvalidRequest(f"{param} is more than max_pixels", param)
        return values

    def _check(self, field: str, value: Any, param: str) -> None:
        if choices := CHOICES.get(field):
            valid = type(value) is type(choices[0]) and value in choices
            wanted = " or ".join(map(json.dumps, choices))
        else:
            types = (int, float) if field == "fps" else (int,)
            valid = type(value) in types and 0 < value < _LARGEST
            wanted = f"a positive {'number' if field == 'fps' else 'integer'} below {_LARGEST}"
        if not valid:
            raise InvalidRequest(f"{param} must be {wanted}", param)
        ceiling, flag = self._ceilings.get(field, (value, ""))
        if choices.index(value) > choices.index(ceiling) if choices else value > ceiling:
            raise InvalidRequest(
                f"{param} is {json.dumps(value)}, past this server's limit of "
                f"{json.dumps(ceiling)} ({flag})",
                param,
            )
        if field.endswith("_pixels") and value < self._least_pixels:
            raise InvalidRequest(
                f"{param} is {value}, below this server's {self._least_pixels} ({_FLAG})", param
            )


def _flattened(kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """One level of nesting becomes dotted keys. A null is as good as an omitted key."""
    for key, value in kwargs.items():
        inner = value.items() if isinstance(value, dict) else None
        pairs = [(key, value)] if inner is None else [(f"{key}.{k}", v) for k, v in inner]
        yield from ((name, item) for name, item in pairs if item is not None)
