"""Runs a kernel on the CPU, in Triton's interpreter."""

import functools
import threading
from typing import Any

import numpy as np
import triton

# The interpreter keeps the running program in module globals.
_LOCK = threading.Lock()


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    with _LOCK, np.errstate(all="ignore"):
        _mend_loop_bounds()
        kernel[grid](*args, **options)


@functools.cache
def _mend_loop_bounds() -> None:
    """Triton 3.6 reads a loop's bound with `int` of an array, which NumPy refuses since 2.4."""
    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
