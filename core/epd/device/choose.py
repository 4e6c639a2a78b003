"""Opens the device that `--device` names."""

from dataclasses import replace

import torch

from epd import host
from epd.device.base import Device
from epd.device.cpu import CpuDevice
from epd.device.cuda import CudaDevice
from epd.device.names import named_cards
from epd.errors import StartupError
from epd.settings import DeviceSettings


def open_device(settings: DeviceSettings) -> Device:
    if _is_cpu(settings.device):
        return CpuDevice(settings)
    return CudaDevice(_cards(settings.device)[0], settings)


def devices_of_ranks(settings: DeviceSettings, size: int) -> list[DeviceSettings]:
    """Each rank gets a card of its own, or a part of the threads."""
    if _is_cpu(settings.device):
        threads = max((settings.threads or host.cores()) // size, 1)
        return [replace(settings, device="cpu", threads=threads)] * size
    cards = _cards(settings.device)
    if len(cards) < size:
        raise StartupError(
            f"--tensor-parallel-size {size} needs a GPU for each rank, and --device "
            f"{settings.device} has {len(cards)}. Use a size from 1 to {len(cards)}"
        )
    return [replace(settings, device=f"cuda:{card}") for card in cards[:size]]


def _is_cpu(name: str) -> bool:
    return name == "cpu" or (name == "auto" and not torch.cuda.is_available())


def _cards(name: str) -> list[int]:
    count = torch.cuda.device_count()
    cards = named_cards(name) or list(range(max(count, 1)))
    if max(cards) >= count:
        raise StartupError(f"--device {name}: PyTorch sees {count} GPU(s)")
    return cards
