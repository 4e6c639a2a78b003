"""The settings that several commands share. Each field is a flag and an `EPD_*` variable."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from epd.options import Values, option

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

Quantization = Literal["none", "int8", "fp8"]
VisionQuantization = Literal["none", "int8"]


@dataclass(frozen=True)
class ModelSettings:
    """Model"""

    revision: str | None = option(None, "Branch, tag or commit of a hub model.")
    download_dir: Path | None = option(
        None, "Folder that keeps models from the hub. Default: Hugging Face's cache."
    )
    served_model_name: Values = option(
        (),
        "The model's names in the API. The first is the one in replies and metrics, and among the "
        "workers. Default: MODEL.",
    )
    max_model_len: int | None = option(
        None,
        "Longest sequence, prompt and output together. Default: the model's, or in a worker "
        "as much of that as fits its memory.",
        min=2,
    )

    def names(self, model: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.served_model_name)) or (model,)


@dataclass(frozen=True)
class FleetSettings:
    """Fleet"""

    redis: str | None = option(None, "URL of the Redis that holds membership and the cache index.")
    redis_password: str | None = option(None, "Password of --redis, if its URL has none.")
    cluster_token_file: Path | None = option(
        None,
        "File with the secret that workers demand of their callers; made if it is missing. "
        "Default: epd/cluster-token in the user's config folder.",
    )
    tls_cert: Path | None = option(None, "PEM certificate; turns on TLS between the services.")
    tls_key: Path | None = option(None, "PEM key of --tls-cert.")
    tls_ca: Path | None = option(
        None, "PEM authority that signed the peers' certificates. Default: --tls-cert."
    )
    tls_server_name: str | None = option(
        None, "The name to expect in every worker's certificate. Default: the worker's host."
    )
    tls_mutual: bool = option(False, "Workers demand a certificate of their callers too.")
    transport: Literal["grpc", "nixl"] = option(
        "grpc", "How workers move embeddings and KV. nixl needs the `nixl` extra."
    )
    cuda_ipc: bool = option(
        True, "Move KV from card to card within a machine, and by --transport where that fails."
    )
    drain_timeout_s: float = option(
        20.0, "How long running requests may go on after SIGTERM, or a change of role.", min=0
    )
    role_window_s: float | None = option(
        None,
        "Load is averaged over this long before it moves workers between roles. "
        "Default: 30 on a CPU, 5 on a GPU.",
        min=0.1,
    )
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "Least level logged.")


@dataclass(frozen=True)
class DeviceSettings:
    """Device"""

    device: str = option(
        "auto", "cpu, cuda, cuda:N, or cuda:N,M for several ranks. Default: a GPU if there is one."
    )
    kernels: Literal["auto", "cpu", "triton", "reference"] = option(
        "auto", "Kernel backend. Default: triton on a GPU, cpu otherwise."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "Type of weights and KV on a GPU. Default: bfloat16. A CPU computes in float32."
    )
    quantization: Quantization = option(
        "none",
        "Round the language model's weights to 8 bits as they load. Not for a checkpoint that is "
        "already quantised, which needs no flag.",
    )
    exact: bool = option(True, "Keep results bit-exact. Off, a GPU uses the vendor's matmul.")
    threads: int | None = option(None, "Compute threads on a CPU. Default: one per core.", min=1)
    cores_lock_file: Path | None = option(
        None,
        "Local file through which the workers on the same CPU cores learn that one of them has a "
        "picture, for --reading-pace. Default: epd-cores-UID in the temporary folder.",
    )
    gpu_memory_utilization: float = option(
        0.9,
        "Share of a card's memory to use, or on a CPU of the machine's or container's. "
        "`epd serve` divides it among the workers there.",
        min=0,
        max=1,
    )
    watchdog_timeout_s: float = option(
        60.0, "A process ends if a step or its event loop makes no progress for this long.", min=2
    )


@dataclass(frozen=True)
class EngineSettings:
    """Prefill and decode"""

    tensor_parallel_size: int = option(
        1, "Devices that each worker divides the language model among, a process for each.", min=1
    )
    lora_modules: Values = option(
        (),
        "LoRA adapters, as NAME=PATH. Each is served as the model NAME. PATH is a folder that PEFT "
        "wrote, or a hub name.",
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV of prompts seen before.")
    block_size: int = option(16, "Tokens per KV block: 16, 32, 64 or 128.")
    kv_cache_memory_bytes: int | None = option(
        None, "Size of each worker's KV pool, on each rank. Default: from the free memory.", min=1
    )
    kv_host_cache_bytes: int = option(
        0, "Host memory in which each worker keeps KV after its pool has evicted it.", min=0
    )
    # Not a `Path`, which the command line would look at, and then wait for a hung mount.
    kv_cache_dir: str | None = option(
        None, "Folder that keeps KV across restarts, and between workers and machines."
    )
    kv_cache_dir_bytes: int = option(10 << 30, "Size limit of --kv-cache-dir.", min=1)
    max_num_seqs: int | None = option(
        None, "Sequences that run at once; more wait. Default: 32 on a CPU, 256 on a GPU.", min=1
    )
    max_num_batched_tokens: int | None = option(
        None,
        "Tokens in one step, and so the size of a prefill chunk. Default: 512 on a CPU and 8192 "
        "on a GPU, and a quarter of that in a worker that decodes.",
        min=1,
    )
    max_queued_requests: int = option(1024, "Sequences that may wait in one worker.", min=1)
    reading_pace: float = option(
        12.0,
        "Tokens a second that streams slow to while a picture needs the same CPU cores. "
        "0 never slows them.",
        min=0,
    )
    mask_timeout_s: float = option(
        2.0, "Processor time that a grammar may take to say which tokens can come next.", min=0
    )
    max_local_prefill_tokens: int = option(
        64, "Decode computes up to this many uncached text tokens without prefill.", min=0
    )
    link_bytes_per_second: float = option(
        1e9, "Speed of the link to peers, for weighing a KV pull against computing.", min=1
    )
    speculation: bool = option(
        True,
        "Guess a stream's next tokens and check them in one step, where that is measured to be "
        "faster. It never changes a reply.",
    )
    speculative_model: str | None = option(
        None,
        "A smaller model with the same tokenizer, as a hub name or a folder. Each decode worker "
        "runs it to guess a stream's next tokens, where that is measured to be faster.",
    )
    enforce_eager: bool | None = option(
        None,
        "Run steps without graphs or their padding. Default: a GPU has graphs for decode steps "
        "and mixed steps, and a CPU for decode steps of up to 8 sequences.",
    )
    async_scheduling: bool | None = option(
        None,
        "Launch a step before the last one has answered, so that the device never waits. "
        "Default: on for a GPU, off for a CPU.",
    )


@dataclass(frozen=True)
class EmbeddingSettings:
    """Embeddings"""

    embedding_cache_bytes: int | None = option(
        None,
        "Memory for embeddings in each encoder and prefill worker. Default: four prompts of the "
        "longest length, from 256 MiB to 2 GiB.",
        min=1,
    )


@dataclass(frozen=True)
class EncoderSettings:
    """Encoder"""

    vision_quantization: VisionQuantization = option(
        "none",
        "Run the vision tower's linear layers on 8-bit integers. Pictures are encoded sooner, and "
        "answers about them change a little.",
    )
    max_batched_patches: int | None = option(
        None,
        "Patches in one encoder step; a larger unit runs alone. "
        "Default: 1024 on a CPU, 32768 on a GPU.",
        min=1,
    )
    max_queued_units: int = option(16384, "Units that may wait in one encoder.", min=1)
    cache_dir: Path | None = option(
        None, "Folder that keeps embeddings across restarts and between encoders."
    )
    cache_dir_bytes: int = option(10 << 30, "Size limit of --cache-dir.", min=1)


@dataclass(frozen=True)
class Compute:
    """All that says how a worker computes."""

    device: DeviceSettings = field(default_factory=DeviceSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    embeddings: EmbeddingSettings = field(default_factory=EmbeddingSettings)
    encoder: EncoderSettings = field(default_factory=EncoderSettings)
