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
    """A decode graph has one token for each sequence. A mixed one takes any step that fits.

    Where there are no mixed ones, a decode graph takes any text that fits, such as proposed tokens.
    """

    def __init__(self, limits: Limits, decode_sizes: list[int], mixed_sizes: list[int]) -> None:
        """The sizes are counts of tokens, in ascending order, and mixed ones fit in a context."""
        longest, most = limits.max_model_len, limits.max_num_seqs + 1  # one for the padding
        self._decode = [Shape(n, n, 1 if mixed_sizes else n, longest) for n in decode_sizes]
        self._mixed = [Shape(min(size, most), size, size, longest) for size in mixed_sizes]
        self._captured: dict[tuple[Shape, bool], Graph] = {}

    def capture(
        self,
        device: Device,
        pad: Callable[[Shape], None],
        forward: Callable[[Shape, bool, bool], Tensor],
        has_adapters: bool,
    ) -> None:
        """`pad` fills the inputs with a harmless step of that shape, and `forward` reads them.

        That is told whether the step may hold media, and whether LoRA adapters. A step without
        adapters has graphs of its own, so that it does not pay for theirs.
        """
        shapes = sorted(self._decode + self._mixed, key=lambda shape: shape.tokens, reverse=True)
        record = device.graph_recorder()
        for shape in shapes:
            pad(shape)
            reads_media = shape in self._mixed
            for adapted in (True, False) if has_adapters else (False,):
                self._captured[shape, adapted] = record(
                    partial(forward, shape, reads_media, adapted)
                )
            device.synchronize()

    def find(self, step: Step, adapted: bool) -> tuple[Shape, Graph] | None:
        tokens = step.tokens
        is_text = not any(chunk.media for chunk in step.chunks)
        decodes = is_text and (tokens == len(step) or not self._mixed)
        shapes = self._decode if decodes and self._decode else self._mixed
        fit = bisect.bisect_left(shapes, tokens, key=lambda shape: shape.tokens)
        if fit == len(shapes):
            return None
        return shapes[fit], self._captured[shapes[fit], adapted]
