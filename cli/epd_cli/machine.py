"""Finds this machine's devices, and how much memory workers may take on each."""

import ctypes
import json
import subprocess
import sys

import psutil

from epd import host
from epd.device.names import named_cards
from epd.errors import StartupError
from epd.memory import gibibytes
from epd.settings import DeviceSettings, EngineSettings
from epd_cli.placement import DeviceMemory

_GATEWAY_BYTES = 512 << 20

# In a process of its own, since a CUDA context would take memory on each card for good.
_LIST_GPUS = """
import json, torch
print(json.dumps([torch.cuda.mem_get_info(i) for i in range(torch.cuda.device_count())]))
"""


def devices(settings: DeviceSettings, gateways: int = 1) -> list[DeviceMemory]:
    share = settings.gpu_memory_utilization
    gpus = [
        DeviceMemory(f"cuda:{index}", total, min(int(total * share), free))
        for index, (free, total) in enumerate([] if settings.device == "cpu" else _gpu_memory())
    ]
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        total = host.memory_bytes()
        usable = min(int(total * share), psutil.virtual_memory().available)
        usable -= gateways * _GATEWAY_BYTES
        return [DeviceMemory("cpu", total, max(usable, 0))]
    cards = named_cards(settings.device) or range(len(gpus))
    if gpus and max(cards) < len(gpus):
        return [gpus[card] for card in cards]
    raise StartupError(f"--device {settings.device}: there is the cpu, and {len(gpus)} GPU(s)")


def check_host_caches(settings: EngineSettings, pools: int) -> None:
    """They take memory only as they fill, and a card's placement does not count the host's."""
    if pools * settings.kv_host_cache_bytes > (total := host.memory_bytes()):
        raise StartupError(
            f"--kv-host-cache-bytes is for each worker with a KV pool: {pools} x "
            f"{gibibytes(settings.kv_host_cache_bytes)} is more than the {gibibytes(total)} here"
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
