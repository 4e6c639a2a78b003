"""LoRA adapters as PEFT saves them: finding their files, and reading what they change.

Nothing here imports torch or reads a weight's value, since the memory estimate comes first.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, ValidationError

from epd.errors import AdapterRefused, StartupError
from epd.models.family import Model
from epd.models.language import OUTPUT_HEAD
from epd.models.tensor_index import StoredTensor, read_index
from epd.settings import Compute

T = TypeVar("T")

_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")

_SHOWN_BY_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "ensure_weight_tying"),
}
_OF_TRAINING = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("runtime_config", "velora_config"),
}
"""Any other option that is set may change the arithmetic, those of later PEFT releases too."""

_OPTION_MEANINGS = {
    "use_dora": "DoRA",
    "lora_bias": "biases",
    "target_parameters": "weights on routed experts or their router",
    "alora_invocation_tokens": "activated LoRA",
    "trainable_token_indices": "rows of the token table",
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class _Flag(BaseModel):
    """One value of --lora-modules, with the fields of vLLM's JSON form."""

    model_config = ConfigDict(extra="forbid")
    name: str = Field(min_length=1)
    path: str = Field(min_length=1)
    base_model_name: str | None = None  # its parent is always the model that is served


class _Config(BaseModel):
    model_config = ConfigDict(extra="allow")
    peft_type: str = "LORA"
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    init_lora_weights: bool | str = True


@dataclass(frozen=True)
class Update:
    """One module's weight gains `scale * b @ a`."""

    module: str  # as the file spells it
    projection: str | None  # its name within the language model, if it is there
    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    file: Path
    updates: tuple[Update, ...]
    saved_head: str | None  # the name of a copy of the output head, which must be the model's


def open_adapters(
    values: Sequence[str], model: Model, download_dir: Path | None = None
) -> list[Adapter]:
    """Find or download each one that --lora-modules names."""
    flags = [_parse(value) for value in values]
    for name, count in Counter(flag.name for flag in flags).items():
        if count > 1:
            raise AdapterRefused(name, f"{count} adapters have that name")
    return [_open(flag, model, download_dir) for flag in flags]


def with_fetched_adapters(
    compute: Compute, model: Model, names: Sequence[str], download_dir: Path | None
) -> Compute:
    """With folders in place of hub names, so that all who are given it read the same files."""
    adapters = open_adapters(compute.engine.lora_modules, model, download_dir)
    if taken := next((each.name for each in adapters if each.name in names), None):
        raise AdapterRefused(taken, "the base model has that name")
    flags = (_Flag(name=each.name, path=str(each.file.parent)) for each in adapters)
    values = tuple(flag.model_dump_json(exclude_none=True) for flag in flags)
    return replace(compute, engine=replace(compute.engine, lora_modules=values))


def _parse(value: str) -> _Flag:
    name, _, path = value.partition("=")
    try:
        is_json = value.lstrip().startswith("{")
        return _Flag.model_validate_json(value) if is_json else _Flag(name=name, path=path)
    except ValidationError as error:
        raise StartupError(
            f'--lora-modules takes NAME=PATH or {{"name": NAME, "path": PATH}}, '
            f"not {value!r} ({_first_problem(error)})"
        ) from None


def _open(flag: _Flag, model: Model, download_dir: Path | None) -> Adapter:
    try:
        folder = _find(flag.path, download_dir)
        config = _read_config(folder / _CONFIG_FILE)
        file = next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
        if file is None:
            raise StartupError(f"{folder} lacks {_WEIGHT_FILES[0]}")
        index = read_index([file])
        head = next((n for n in index if n.endswith(f"{OUTPUT_HEAD}.base_layer.weight")), None)
        modules = _factors_by_module({name: index[name] for name in index if name != head})
        updates = [_update(module, factors, config, model) for module, factors in modules.items()]
        projections = Counter(update.projection for update in updates if update.projection)
        if twice := next((name for name, count in projections.items() if count > 1), None):
            raise StartupError(f"it has {twice} under two names")
        return Adapter(flag.name, file, tuple(updates), head)
    except StartupError as error:
        raise AdapterRefused(flag.name, str(error)) from error


def _find(path: str, download_dir: Path | None) -> Path:
    if (folder := Path(path).expanduser()).is_dir():
        return folder.absolute()
    if folder.is_file():
        raise StartupError(f"{path} is a file: name the folder that holds {_CONFIG_FILE}")
    if path.startswith(("/", ".", "~")):
        raise StartupError(f"the folder {path} does not exist")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    fetch = partial(hf_hub_download, path, cache_dir=download_dir)
    try:
        folder = Path(fetch(_CONFIG_FILE)).parent
        try:  # a snapshot's folder is named for its commit
            fetch(_WEIGHT_FILES[0], revision=folder.name)
        except EntryNotFoundError:
            fetch(_WEIGHT_FILES[1], revision=folder.name)
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(f"{path} is no folder, and downloading it failed: {reason}") from error
    return folder


def _read_config(path: Path) -> _Config:
    try:
        config = _Config.model_validate_json(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise StartupError(f"cannot read {path}: {_first_problem(error)}") from None
    if config.peft_type != "LORA":
        raise StartupError(f"its peft_type is {config.peft_type}, and only LORA is supported")
    if config.init_lora_weights not in _STARTS_THAT_KEEP_THE_BASE:
        raise StartupError(
            f"init_lora_weights={config.init_lora_weights!r} trains against a changed base model. "
            "Convert it to a plain LoRA with PEFT, or merge it"
        )
    others: dict[str, Any] = config.model_extra or {}
    for option in sorted(others.keys() - _SHOWN_BY_TENSORS - _OF_TRAINING):
        if others[option]:
            meaning = f" ({_OPTION_MEANINGS[option]})" if option in _OPTION_MEANINGS else ""
            raise StartupError(f"it sets {option}{meaning}, which is not supported")
    return config


def _factors_by_module(index: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    modules: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in index.items():
        if not (match := _FACTOR.fullmatch(name)):
            raise StartupError(f"{name} is {_described(name)}, which is not supported")
        modules.setdefault(match["module"], {})[match["factor"]] = tensor
    if not modules:
        raise StartupError("it holds no weights")
    return modules


def _described(name: str) -> str:
    if name.endswith(".bias"):
        return "a trained bias"
    if ".lora_embedding_" in name or ".base_layer." in name:
        return "part of a LoRA on the token table"
    if ".lora_" in name:
        return "part of a variant of LoRA"
    return "a whole weight (modules_to_save, or embeddings that were saved with it)"


def _update(
    module: str, factors: Mapping[str, StoredTensor], config: _Config, model: Model
) -> Update:
    if missing := {"A", "B"} - factors.keys():
        raise StartupError(f"{module} lacks its lora_{missing.pop()}")
    a, b = factors["A"], factors["B"]
    rank = _by_pattern(config.rank_pattern, module, config.r)
    if a.shape[:1] != (rank,) or b.shape[1:2] != (rank,) or len(a.shape) != len(b.shape):
        raise StartupError(
            f"{module} has shapes {a.shape} and {b.shape}, and {_CONFIG_FILE} says rank {rank}"
        )
    alpha = _by_pattern(config.alpha_pattern, module, config.lora_alpha)
    scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
    return Update(module, model.within_language(module) if len(a.shape) == 2 else None, a, b, scale)


def _by_pattern(patterns: Mapping[re.Pattern[str], T] | None, module: str, default: T) -> T:
    """PEFT takes the first pattern that matches the end of the name, from a dot on."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    for pattern, value in (patterns or {}).items():
        if any(pattern.fullmatch(module, start) for start in starts):
            return value
    return default


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
