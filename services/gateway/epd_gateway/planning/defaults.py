"""What fills in a request: the model's generation config, and the flags that change it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epd.errors import InvalidRequest, StartupError
from epd.models.checkpoint import Checkpoint
from epd_gateway.lenient import validate
from epd_gateway.request import Options
from epd_gateway.settings import GatewaySettings, json_object

_FILE = "generation_config.json"
_OVERRIDE = "--override-generation-config"
_LENGTH = "max_new_tokens"
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
"""transformers has none of these, so a model's own file does not set them."""


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: Mapping[str, float]
    chat_tokens: int | None
    """The `max_tokens` of a chat that has none."""
    most_tokens: int | None
    """An operator's `max_new_tokens` also cuts short a request that asks for more, as in vLLM."""
    end_tokens: tuple[int, ...]
    seed: int | None

    @staticmethod
    def of(checkpoint: Checkpoint, settings: GatewaySettings) -> "GenerationDefaults":
        """Raises `StartupError` for a flag that cannot be honoured."""
        source, config = settings.generation_config, checkpoint.read_json(_FILE)
        published = _given(config, *_NEUTRAL, _LENGTH) if source == "auto" else {}
        chosen: dict[str, Any] = {}
        if source not in ("auto", "vllm"):
            config = config | (other := _read_folder(source))
            chosen = _checked(_given(other, *_NEUTRAL, *_PENALTIES, _LENGTH), "--generation-config")
        chosen |= _checked(_override(settings.override_generation_config), _OVERRIDE)
        sampling: dict[str, Any] = _NEUTRAL | _PENALTIES | published | chosen
        chat_tokens = sampling.pop(_LENGTH, None)
        ends = config.get("eos_token_id", checkpoint.config.get("eos_token_id"))
        end_tokens = tuple(t for t in (ends if isinstance(ends, list) else [ends]) if t is not None)
        if not all(isinstance(token, int) for token in end_tokens):
            raise StartupError(f"eos_token_id in {_FILE} must hold token ids")
        return GenerationDefaults(
            sampling, chat_tokens, chosen.get(_LENGTH), end_tokens, settings.seed
        )


def _given(config: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: config[name] for name in names if config.get(name) is not None}


def _read_folder(source: str) -> dict[str, Any]:
    if not ((folder := Path(source).expanduser()) / _FILE).is_file():
        raise StartupError(f"--generation-config must be auto, vllm or a folder with a {_FILE}")
    return Checkpoint(folder).read_json(_FILE)


def _override(text: str) -> dict[str, Any]:
    fields, known = json_object(text, _OVERRIDE), (*_NEUTRAL, *_PENALTIES, _LENGTH)
    if unknown := fields.keys() - set(known):
        raise StartupError(
            f"{_OVERRIDE} cannot set {json.dumps(min(unknown))}. It takes {', '.join(known)}"
        )
    return _given(fields, *known)


def _checked(fields: dict[str, Any], flag: str) -> dict[str, Any]:
    """Within the bounds that a request has, and in its types."""
    if type(length := fields.get(_LENGTH, 1)) is not int or length < 1:
        raise StartupError(f"{flag}: {_LENGTH} must be a positive integer")
    try:
        return fields | validate(Options, fields).model_dump(include=set(fields))
    except InvalidRequest as error:
        raise StartupError(f"{flag}: {error}") from None
