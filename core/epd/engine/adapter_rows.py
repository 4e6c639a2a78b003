"""Tells the decoder's layers which LoRA adapter each row of a step has."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from epd.device.base import Device
from epd.engine.step import Step
from epd.models.networks.lora import Adapters

Rows = int | Tensor
"""That many of a step's first rows, or those at these indexes."""


class AdapterRows:
    """Room for a step of up to `tokens`, at a fixed address. A seat keeps its prompt's adapter."""

    def __init__(self, adapters: Adapters, seats: int, tokens: int, device: Device) -> None:
        self._adapters = adapters
        self._upload = device.upload
        self._by_seat = np.zeros(seats, np.int32)
        self._host = torch.zeros(tokens, dtype=torch.int32)
        self._device = torch.zeros(tokens, dtype=torch.int32, device=device.torch)

    def fill(self, step: Step) -> bool:
        """False if the step is the base model's alone, which then needs no `applied`."""
        host, row = self._host.numpy(), len(step.decodes.seats)
        host[:row] = self._by_seat[step.decodes.seats]
        for chunk in step.chunks:
            host[row : row + len(chunk.tokens)] = chunk.adapter
            row += len(chunk.tokens)
            if chunk.first_token:
                self._by_seat[chunk.first_token.seat] = chunk.adapter
        if not host[:row].any():
            return False
        host[row:] = 0
        self._device.copy_(self._upload(self._host))
        return True

    @contextlib.contextmanager
    def applied(self, rows: Rows) -> Iterator[None]:
        """Meanwhile the layers are given these rows of the step that was filled in last."""
        self._adapters.select(pick(self._device, rows))
        try:
            yield
        finally:
            self._adapters.select(None)


def pick(x: Tensor, rows: Rows) -> Tensor:
    return x[:rows] if isinstance(rows, int) else x.index_select(0, rows)
