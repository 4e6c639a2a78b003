"""Opens a model by its family."""

from collections.abc import Callable, Mapping
from typing import Any

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.families import idefics3, llava_onevision, qwen2_vl, qwen3_vl, smolvlm, text
from epd.models.family import Model

FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {
    "idefics3": idefics3.describe,
    "smolvlm": smolvlm.describe,
    "qwen2_vl": qwen2_vl.describe,
    "qwen2_5_vl": qwen2_vl.describe,
    "qwen3_vl": qwen3_vl.describe,
    "llava_onevision": llava_onevision.describe,
    "llama": text.describe,
    "qwen2": text.describe,
    "qwen3": text.describe,
}
"""By the `model_type` in config.json."""

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def open_model(name: str, revision: str | None = None, *, weights: bool = True) -> Model:
    """Find or download a model. One that cannot run is refused before its weights are fetched."""
    model = _describe(name, Checkpoint.find(name, revision, weights=False))
    return _describe(name, Checkpoint.find(name, revision, weights=True)) if weights else model


def _describe(name: str, checkpoint: Checkpoint) -> Model:
    config = checkpoint.read_json("config.json")
    if reason := _obstacle(config):
        raise StartupError(
            f"{name} {reason}, which is not supported. Supported families: {', '.join(FAMILIES)}, "
            "dense and with their original weights"
        )
    return FAMILIES[config["model_type"]](checkpoint)


def _obstacle(config: Mapping[str, Any]) -> str | None:
    text_config = config.get("text_config")
    fields = {**(text_config if isinstance(text_config, dict) else {}), **config}
    if fields.get("quantization_config") or fields.get("quantization"):
        return "is quantised"
    if any(fields.get(count) for count in _EXPERT_COUNTS):
        return "is a mixture of experts"
    if any(auto.startswith(("AutoModel", "AutoConfig")) for auto in config.get("auto_map") or ()):
        return "needs remote code (auto_map in its config)"
    if str(config.get("model_type")) not in FAMILIES:
        return f"is of the family {config.get('model_type')!r}"
    for architecture in config.get("architectures") or ():
        if architecture.endswith(("Classification", "RewardModel", "QuestionAnswering")):
            return f"is a {architecture} and generates no text"
    return None
