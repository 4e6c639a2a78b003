"""Tensors as bytes, and copies that leave the event loop free."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from epd.tasks import in_thread

_INLINE_BYTES = 256 << 10
"""Less than this is copied sooner than a thread wakes."""


def tensor_bytes(tensor: Tensor) -> memoryview:
    """A view, if the tensor is contiguous."""
    return tensor.contiguous().view(torch.uint8).flatten().numpy().data


async def join_into(target: memoryview, parts: Sequence[memoryview]) -> None:
    """Fill the start of `target`."""

    def join() -> None:  # by NumPy, which lets go of the GIL
        sources = [np.frombuffer(part, np.uint8) for part in parts]
        np.concatenate(sources, out=np.frombuffer(target, np.uint8, size))

    if (size := sum(map(len, parts))) <= _INLINE_BYTES:
        join()
    else:
        await in_thread(join)
