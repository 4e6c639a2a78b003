"""Forward passes that are captured at start-up, in a few shapes that steps are padded to."""

import bisect
from collections.abc import Callable
from functools import partial

from torch import Tensor

from epd.device.base import Device, Graph
from epd.engine.scheduler import Limits
from epd.engine.step import Step
from epd.engine.step_buffers import Shape


class Graphs:
    """A decode graph has one token for each sequence. A mixed one takes any step that fits."""

    def __init__(self, limits: Limits, decode_sizes: list[int], mixed_sizes: list[int]) -> None:
        """The sizes are counts of tokens, in ascending order, and mixed ones fit in a context."""
        longest, most = limits.max_model_len, limits.max_num_seqs + 1  # one for the padding
        self._decode = [Shape(size, size, 1, longest) for size in decode_sizes]
        self._mixed = [Shape(min(size, most), size, size, longest) for size in mixed_sizes]
        self._captured: dict[tuple[Shape, bool], Graph] = {}

    def capture(
        self,
        device: Device,
        pad: Callable[[Shape], None],
        forward: Callable[[Shape, bool], Tensor],
        has_adapters: bool,
    ) -> None:
        """`pad` fills the inputs with a harmless step of that shape, and `forward` reads them.

        A step without LoRA adapters has graphs of its own, so that it does not pay for theirs.
        """
        shapes = sorted(self._decode + self._mixed, key=lambda shape: shape.tokens, reverse=True)
        record = device.graph_recorder()
        for shape in shapes:
            pad(shape)
            for adapted in (True, False) if has_adapters else (False,):
                self._captured[shape, adapted] = record(partial(forward, shape, adapted))
            device.synchronize()

    def find(self, step: Step, adapted: bool) -> tuple[Shape, Graph] | None:
        tokens = step.tokens
        decodes_only = tokens == len(step) and not any(chunk.media for chunk in step.chunks)
        shapes = self._decode if decodes_only and self._decode else self._mixed
        fit = bisect.bisect_left(shapes, tokens, key=lambda shape: shape.tokens)
        if fit == len(shapes):
            return None
        return shapes[fit], self._captured[shapes[fit], adapted]
