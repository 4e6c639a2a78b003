"""Opens a model by its family."""

from collections.abc import Callable

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.families import idefics3, llama
from epd.models.family import Model

FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {
    "idefics3": idefics3.describe,
    "llama": llama.describe,
}
"""By the `model_type` in config.json."""


def open_model(name: str, revision: str | None = None, *, weights: bool = True) -> Model:
    """Find or download a model. One that cannot run is refused before its weights are fetched."""
    model = _describe(name, Checkpoint.find(name, revision, weights=False))
    return _describe(name, Checkpoint.find(name, revision, weights=True)) if weights else model


def _describe(name: str, checkpoint: Checkpoint) -> Model:
    config = checkpoint.read_json("config.json")
    family = config.get("model_type")
    if family not in FAMILIES:
        raise StartupError(
            f"{name} is of the family {family!r}, which is not supported. "
            f"Supported families: {', '.join(FAMILIES)}"
        )
    if "quantization_config" in config:
        raise StartupError(f"{name} is quantised, which is not supported; use its original weights")
    return FAMILIES[family](checkpoint)
