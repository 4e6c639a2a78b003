"""A Hugging Face checkpoint on disk: finding it, reading its configs and digesting its bytes."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from blake3 import blake3

from epd import host, keys
from epd.atomic import write_atomically
from epd.errors import StartupError
from epd.models.formats import check_format

_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt"]
_FILES_THAT_COUNT = [
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
]
"""If a model has one of these, it may answer otherwise without it. Others are missed by name."""

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""Each is one file, or has an index of its shards. The first that a model has is read."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @staticmethod
    def find(
        model: str, revision: str | None, *, weights: bool, download_dir: Path | None = None
    ) -> "Checkpoint":
        """`model` is a folder or a hub name. A download fetches `weights` only if asked to."""
        folder = Path(model).expanduser()
        if not folder.is_dir():
            if model.startswith(("/", ".", "~")):
                raise StartupError(f"the model folder {model} does not exist")
            folder = _download(model, revision, weights, download_dir)
        if not (folder / "config.json").is_file():
            if (folder / "adapter_config.json").is_file():
                raise StartupError(
                    f"{model} is a LoRA adapter: serve its base model with --lora-modules "
                    f"NAME={model}, or merge it into that model"
                )
            raise StartupError(f"{model} has no config.json: it is not a Hugging Face model")
        checkpoint = Checkpoint(folder.absolute())
        # ModelOpt's older checkpoints say nothing of their format in config.json.
        if declared := checkpoint.read_json("hf_quant_config.json").get("quantization"):
            check_format(model, {"quantization_config": declared})
        return checkpoint

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's content, or nothing if the checkpoint lacks it."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json as transformers reads it: defaults filled in, keys in today's spelling."""

        def resolve() -> str:
            from transformers import AutoConfig

            try:
                config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            except Exception as error:
                raise StartupError(f"cannot read {self.folder}/config.json: {error}") from error
            return str(config.to_json_string(use_diff=False))

        # Remembered because transformers' config classes import torch, which takes seconds.
        key = keys.digest("config", self.config_digest, version("transformers"))
        return dict(json.loads(_remembered(key, resolve)))

    def tokenizer_json(self) -> str:
        """tokenizer.json, or what transformers makes of an older vocab.json and merges.txt."""
        if (shipped := self.folder / "tokenizer.json").is_file():
            return shipped.read_text(encoding="utf-8")
        older = [self.folder / name for name in ("vocab.json", "merges.txt")]
        if not all(path.is_file() for path in older):
            raise StartupError(
                f"{self.folder} has no tokenizer.json, nor vocab.json and merges.txt"
            )

        def convert() -> str:
            from transformers import AutoTokenizer

            try:
                tokenizer: Any = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
                return str(tokenizer.backend_tokenizer.to_str())
            except Exception as error:
                raise StartupError(
                    f"cannot read the tokenizer in {self.folder}: {error}"
                ) from error

        # Remembered because AutoTokenizer imports torch, which the gateway does without.
        configs = [path for name in _FILES_THAT_COUNT for path in sorted(self.folder.glob(name))]
        digests = map(_file_digest, older + configs)
        return _remembered(keys.digest("tokenizer", version("transformers"), *digests), convert)

    @cached_property
    def tokenizer_digest(self) -> str:
        """Of the files that `tokenizer_json` reads. Empty if there are none."""
        shipped = (self.folder / "tokenizer.json").is_file()
        names = ["tokenizer.json"] if shipped else ["vocab.json", "merges.txt"]
        digests = [_file_digest(path) for name in names if (path := self.folder / name).is_file()]
        return keys.digest("vocabulary", *digests).hex() if digests else ""

    @cached_property
    def image_processor(self) -> dict[str, Any]:
        nested = self.read_json("processor_config.json").get("image_processor")
        processor = nested or self.read_json("preprocessor_config.json")
        if not processor and "vision_config" in self.read_json("config.json"):
            raise StartupError(f"{self.folder} has no preprocessor_config.json for its images")
        return {key: value for key, value in processor.items() if value is not None}

    @cached_property
    def video_processor(self) -> dict[str, Any]:
        """Older checkpoints have one config for pictures and video."""
        nested = self.read_json("processor_config.json").get("video_processor")
        video = nested or self.read_json("video_preprocessor_config.json") or self.image_processor
        for key in ("image_mean", "image_std"):
            if key in video and video[key] != self.image_processor.get(key, video[key]):
                raise StartupError(f"the image and video processors must have the same {key}")
        return video

    @property
    def has_chat_template(self) -> bool:
        named = (self.read_json(name) for name in ("tokenizer_config.json", "chat_template.json"))
        in_json = any(content.get("chat_template") for content in named)
        return in_json or (self.folder / "chat_template.jinja").is_file()

    @cached_property
    def config_digest(self) -> str:
        configs = [self.read_json("config.json"), self.image_processor]
        return keys.digest("configs", json.dumps(configs, sort_keys=True)).hex()

    @cached_property
    def weight_files(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            if (self.folder / name).is_file() or (self.folder / f"{name}.index.json").is_file():
                files = [self.folder / shard for shard in self.shards(name)]
                if missing := next((path for path in files if not path.is_file()), None):
                    raise StartupError(f"{self.folder} lacks {missing.name}")
                return files
        raise StartupError(
            f"{self.folder} lacks model.safetensors; epd reads safetensors weights, "
            "or else pytorch_model.bin"
        )

    def shards(self, name: str) -> list[str]:
        """The files that the weights called `name` are divided among."""
        index = self.read_json(f"{name}.index.json").get("weight_map", {})
        return sorted(set(index.values())) or [name]

    @cached_property
    def weights_digest(self) -> str:
        return keys.digest("weights", *(_file_digest(path) for path in self.weight_files)).hex()


def _download(model: str, revision: str | None, weights: bool, cache: Path | None) -> Path:
    try:
        with _hidden_progress():
            folder = _snapshot(model, revision, cache, _DESCRIPTION_FILES)
        for name in _WEIGHT_FILES if weights else ():
            shards = Checkpoint(folder).shards(name)
            folder = _snapshot(model, revision, cache, _DESCRIPTION_FILES + shards)
            if (folder / shards[0]).is_file():
                break
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(f"{model} is no folder, and downloading it failed: {reason}") from error
    return folder


def _snapshot(model: str, revision: str | None, cache: Path | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    fetch = partial(
        snapshot_download, model, revision=revision, cache_dir=cache, ignore_patterns=["*/*"]
    )
    try:
        return Path(fetch(allow_patterns=patterns))
    except LocalEntryNotFoundError as error:
        if not hasattr(error, "snapshot_path"):  # nothing is cached
            raise
        # The hub is out of reach. Another program may have cached only the files that it read.
        return Path(fetch(allow_patterns=_FILES_THAT_COUNT, local_files_only=True))


@contextlib.contextmanager
def _hidden_progress() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with contextlib.ExitStack() as restore:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            restore.callback(enable_progress_bars)
        yield


def _file_digest(path: Path) -> str:
    stat = path.stat()
    # ctime cannot be set back, so new bytes under an old name and mtime are still noticed.
    identity = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return _remembered(
        keys.digest("file", repr(identity)),
        lambda: blake3(max_threads=host.cores()).update_mmap(path).hexdigest(),
    )


def _remembered(key: bytes, compute: Callable[[], str]) -> str:
    path = host.cache_folder() / "checkpoints" / key.hex()
    with contextlib.suppress(OSError, ValueError):
        return str(json.loads(path.read_bytes()))
    value = compute()
    with contextlib.suppress(OSError):
        write_atomically(path, json.dumps(value).encode())
    return value
