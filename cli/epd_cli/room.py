"""Fits one worker into the memory that it may use, by the estimate that `epd serve` places by."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from epd.device.base import Device
from epd.errors import StartupError
from epd.memory import Footprint, gibibytes
from epd.models.family import Model
from epd.roles import Roles
from epd.settings import Compute
from epd_cli.placement import fitting_length

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Room:
    roles: Roles
    model: Model
    footprint: Footprint
    device: str
    allowance_bytes: int
    """A share of the device's size. What is free would depend on which other workers are alive."""
    ranks: int

    @staticmethod
    def of(roles: Roles, model: Model, compute: Compute, device: Device) -> "Room":
        footprint = Footprint.estimate(model, compute, on_gpu=not device.tuning.computes_on_host)
        allowance_bytes, ranks = device.memory().allowance, compute.engine.tensor_parallel_size
        return Room(roles, model, footprint, str(device.torch), allowance_bytes, ranks)

    def context_length(self, requested: int | None) -> int:
        """One that was asked for is never shortened, nor is one where that would not help."""
        longest = self.model.context_length(requested)
        length = fitting_length(
            self.footprint, self.roles, self.allowance_bytes, longest, self.ranks
        )
        if requested or length == longest or self._needs(length) > self.allowance_bytes:
            return longest
        log.warning("Using --max-model-len %d: %s", length, self._shortage(longest))
        if self.model.vision:
            log.warning(
                "A gateway still sizes pictures and video for its own --max-model-len, and refuses "
                "those that then do not fit. Give it %d to have them made smaller",
                length,
            )
        return length

    @contextlib.contextmanager
    def loading(self, length: int) -> Iterator[None]:
        roles = ", ".join(self.roles.names)
        log.info("This process runs %s on %s, with a context of %d", roles, self.device, length)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"the GPU ran out of memory at start-up: {self._shortage(length)}. Use a quantised "
                "checkpoint or --quantization, fewer roles, a larger --tensor-parallel-size, or a "
                "card with more memory free"
            ) from error

    def _needs(self, length: int) -> int:
        return self.footprint.device_bytes(self.roles, length, self.ranks)

    def _shortage(self, length: int) -> str:
        return (
            f"with a context of {length} this worker needs about {gibibytes(self._needs(length))}, "
            f"and may use {gibibytes(self.allowance_bytes)}"
        )
