"""Where bilinear resampling reads. Single float32 operations only, so any CPU agrees."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Taps:
    """Along one axis, the two inputs of each output."""

    indexes: NDArray[np.int64]  # [2, outputs]
    weights: NDArray[np.float32]  # [2, outputs]

    @staticmethod
    def between(inputs: int, outputs: int, *, align_corners: bool = False) -> "Taps":
        steps = np.arange(outputs, dtype=np.float32)
        if align_corners:
            source = steps * (inputs - 1) / max(outputs - 1, 1)
        else:
            source = np.maximum((steps + 0.5) * np.float32(inputs / max(outputs, 1)) - 0.5, 0)
        low = np.floor(source)
        indexes = np.minimum(np.stack([low, low + 1]).astype(np.int64), inputs - 1)
        fraction = source - low
        # An input of weight zero is not read, so that a span does not wait for its unit.
        indexes[1] = np.where(fraction == 0, indexes[0], indexes[1])
        return Taps(indexes, np.stack([1 - fraction, fraction]))

    def at(self, outputs: NDArray[np.int64]) -> "Taps":
        return Taps(self.indexes[:, outputs], self.weights[:, outputs])
