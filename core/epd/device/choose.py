"""Opens the device that `--device` names."""

import torch

from epd.device.base import Device
from epd.device.cpu import CpuDevice
from epd.device.cuda import CudaDevice
from epd.errors import StartupError
from epd.settings import DeviceSettings


def open_device(settings: DeviceSettings) -> Device:
    name = settings.device
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CpuDevice(settings)
    kind, _, index = ("cuda" if name == "auto" else name).partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise StartupError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise StartupError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPU(s)")
    return CudaDevice(int(index or 0), settings)
