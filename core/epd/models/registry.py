"""Opens a model by its family."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.families import (
    gemma4,
    idefics3,
    llava_onevision,
    minicpmv,
    minicpmv4_6,
    opt,
    qwen2_vl,
    qwen3_5,
    qwen3_vl,
    smolvlm,
    text,
)
from epd.models.family import Model
from epd.models.formats import check_format

FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {
    "idefics3": idefics3.describe,
    "smolvlm": smolvlm.describe,
    "qwen2_vl": qwen2_vl.describe,
    "qwen2_5_vl": qwen2_vl.describe,
    "qwen3_vl": qwen3_vl.describe,
    "qwen3_vl_moe": qwen3_vl.describe_moe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe,
    "gemma4": gemma4.describe,
    "minicpmv4_6": minicpmv4_6.describe,
    "minicpmv": minicpmv.describe,
    "llava_onevision": llava_onevision.describe,
    "llama": text.describe,
    "qwen2": text.describe,
    "qwen3": text.describe,
    "qwen3_moe": text.describe_qwen3_moe,
    "opt": opt.describe,
}
"""By the `model_type` in config.json."""


def open_model(
    name: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    download_dir: Path | None = None,
) -> Model:
    """Find or download a model. One that cannot run is refused before its weights are fetched."""
    find = partial(Checkpoint.find, name, revision, download_dir=download_dir)
    model = _describe(name, find(weights=False))
    return _describe(name, find(weights=True)) if weights else model


def _describe(name: str, checkpoint: Checkpoint) -> Model:
    config = checkpoint.read_json("config.json")
    if reason := _obstacle(config):
        raise StartupError(
            f"{name} {reason}, which is not supported. Supported families: {', '.join(FAMILIES)}"
        )
    check_format(name, config)
    return FAMILIES[config["model_type"]](checkpoint)


def _obstacle(config: Mapping[str, Any]) -> str | None:
    # A family of ours needs none of the code that an `auto_map` names, and none is ever run.
    if str(config.get("model_type")) not in FAMILIES:
        remote = " and needs remote code" if config.get("auto_map") else ""
        return f"is of the family {config.get('model_type')!r}{remote}"
    for architecture in config.get("architectures") or ():
        if architecture.endswith(("Classification", "RewardModel", "QuestionAnswering")):
            return f"is a {architecture} and generates no text"
    return None
