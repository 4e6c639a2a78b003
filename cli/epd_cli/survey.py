"""Measures what placement needs to know: the machine's memory and the model's size."""

import ctypes
import json
import math
import subprocess
import sys

import psutil
from safetensors import SafetensorError, safe_open

from epd import host
from epd.engine.memory import HOST_STEP_BYTES
from epd.errors import StartupError
from epd.models.family import Model
from epd.settings import DeviceSettings
from epd_cli.placement import Card, Footprint

_GATEWAY_BYTES = 512 << 20
_HOST_PROCESS_BYTES = (320 << 20) + HOST_STEP_BYTES
_GPU_PROCESS_BYTES = 2 << 30

# In a process of its own, since a CUDA context would take memory on each card for good.
_LIST_GPUS = """
import json, torch
print(json.dumps([torch.cuda.mem_get_info(i) for i in range(torch.cuda.device_count())]))
"""


def cards(settings: DeviceSettings) -> list[Card]:
    share = settings.gpu_memory_utilization
    gpus = [
        Card(f"cuda:{index}", total, min(int(total * share), free))
        for index, (free, total) in enumerate([] if settings.device == "cpu" else _gpu_memory())
    ]
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        total = host.memory_bytes()
        usable = min(int(total * share), psutil.virtual_memory().available) - _GATEWAY_BYTES
        return [Card("cpu", total, max(usable, 0))]
    if chosen := [gpu for gpu in gpus if settings.device in ("auto", "cuda", gpu.device)]:
        return chosen
    raise StartupError(f"--device {settings.device}: there is the cpu, and {len(gpus)} GPU(s)")


def footprint(
    model: Model, settings: DeviceSettings, pool_bytes: int | None, *, on_gpu: bool
) -> Footprint:
    sizes = {"language": 0, "other": 0}  # in parameters
    stored_bytes = 0
    for path in model.checkpoint.weight_files:
        stored_bytes += path.stat().st_size
        try:
            with safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118
                    part = "language" if model.is_language_tensor(name) else "other"
                    sizes[part] += math.prod(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error

    value_bytes = 2 if on_gpu and settings.dtype != "float32" else 4
    weight_bytes: float = value_bytes
    if not on_gpu and settings.kernels in ("auto", "cpu"):
        weight_bytes = stored_bytes / max(sum(sizes.values()), 1)
    language = model.language
    table = language.vocab_size * language.hidden_size  # the embeddings, which are not quantised
    linear_bytes = 1 if settings.quantization == "int8" else weight_bytes
    return Footprint(
        vision_bytes=math.ceil(max(sizes["other"], 1) * weight_bytes) if model.vision else 0,
        language_bytes=math.ceil(
            (language.parameters - table) * linear_bytes + table * weight_bytes
        ),
        kv_bytes_per_token=language.kv_values_per_token * value_bytes,
        process_bytes=_GPU_PROCESS_BYTES if on_gpu else _HOST_PROCESS_BYTES,
        pool_bytes=pool_bytes,
    )


def _gpu_memory() -> list[tuple[int, int]]:
    """Free and total bytes of each visible GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    listing = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True)
    if listing.returncode:
        reason = listing.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"cannot list the GPUs ({reason}); --device cpu does without them")
    return [(free, total) for free, total in json.loads(listing.stdout.splitlines()[-1])]
