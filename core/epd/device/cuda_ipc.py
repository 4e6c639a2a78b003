"""CUDA IPC: one process maps another's memory on a card, and copies from it.

This calls the driver itself. PyTorch's sharing keeps counters and events in /dev/shm, holds the
GIL while it maps, and opens a context on the peer's card.
"""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from epd.device.base import Device
from epd.device.cuda import CudaDevice

_LAZY_ENABLE_PEER_ACCESS = 1
_STREAM_NON_BLOCKING = 1


class IpcError(Exception):
    """Says why memory cannot be shared, mapped or copied."""


class Export(NamedTuple):
    handle: bytes  # of a whole allocation, which PyTorch may have divided
    offset: int


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class CudaIpc:
    """Works on addresses. Any thread may call it, and every call blocks."""

    def __init__(self, index: int, library: str = "libcuda.so.1") -> None:
        try:
            self._driver = ctypes.CDLL(library)
            # Its calls keep the GIL. To wait for that after each would take longer than the copy.
            self._quick_driver = ctypes.PyDLL(library)
        except OSError as error:
            raise IpcError(str(error)) from error
        count, self._context, self._stream = c_int(), c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGetCount", byref(count))
        self.visible_cards = [self._uuid(each) for each in range(count.value)]
        self.card = self.visible_cards[index]
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device(index))
        self._bind_thread()
        self._call("cuStreamCreate", byref(self._stream), _STREAM_NON_BLOCKING)

    def export(self, address: int) -> Export:
        """Fails for memory that `cudaMalloc` did not give, such as an expandable segment."""
        base, size, handle = c_uint64(), c_size_t(), _Handle()
        self._bind_thread()
        self._call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(address))
        self._call("cuIpcGetMemHandle", byref(handle), base)
        return Export(bytes(handle), address - base.value)

    def map(self, handle: bytes) -> int:
        """The allocation's address here. Until `unmap` it outlives its owner."""
        if len(handle) != ctypes.sizeof(_Handle):
            raise IpcError(f"a handle cannot have {len(handle)} bytes")
        base, opened = c_uint64(), _Handle.from_buffer_copy(handle)
        self._bind_thread()
        self._call("cuIpcOpenMemHandle_v2", byref(base), opened, _LAZY_ENABLE_PEER_ACCESS)
        return base.value

    def unmap(self, base: int) -> None:
        self._bind_thread()
        self._call("cuIpcCloseMemHandle", c_uint64(base))

    def copy(self, moves: Iterable[tuple[int, int]], size: int) -> None:
        """`size` bytes for each (source, target). They run beside a step, and land by the end."""
        start = self._quick_driver.cuMemcpyAsync
        self._bind_thread()
        try:
            for source, target in moves:
                status = start(c_uint64(target), c_uint64(source), c_size_t(size), self._stream)
                self._check("cuMemcpyAsync", status)
        finally:
            self._call("cuStreamSynchronize", self._stream)

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self.copy([(address, ctypes.addressof(data))], size)
        return data.raw

    def write(self, address: int, data: bytes) -> None:
        staged = ctypes.create_string_buffer(data)
        self.copy([(ctypes.addressof(staged), address)], len(data))

    def _bind_thread(self) -> None:
        """To the context that PyTorch uses. The driver gives a new thread none."""
        self._call("cuCtxSetCurrent", self._context)

    def _device(self, index: int) -> c_int:
        device = c_int()
        self._call("cuDeviceGet", byref(device), index)
        return device

    def _uuid(self, index: int) -> str:
        """A card's index differs from one container to the next."""
        uuid = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid_v2", uuid, self._device(index))
        return uuid.raw.hex()

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, getattr(self._driver, name)(*arguments))

    def _check(self, name: str, status: int) -> None:
        if status:
            text = c_char_p()
            self._driver.cuGetErrorName(status, byref(text))
            raise IpcError(f"{name} gave {text.value.decode() if text.value else status}")


def open_ipc(device: Device) -> CudaIpc | None:
    """None for a device that is no card."""
    return CudaIpc(device.torch.index or 0) if isinstance(device, CudaDevice) else None
