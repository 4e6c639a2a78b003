"""Lets the device thread launch a step before the event loop sends out the last one's tokens.

Both need the GIL. In this order the sending overlaps the step; in the other it delays it.
"""

import threading

_LONGEST_WAIT_S = 0.002


class HeadStart:
    """The loop hands a step over in a `with` block, and leaves it at `end` or soon after."""

    def __init__(self) -> None:
        # Only the event loop takes it, and only the device thread frees it.
        self._pending = threading.Lock()

    def __enter__(self) -> None:
        self._pending.acquire(blocking=False)

    def __exit__(self, *error: object) -> None:
        self._pending.acquire(timeout=_LONGEST_WAIT_S)

    def end(self) -> None:
        """The step needs the GIL no more, or will need it for long."""
        if self._pending.locked():
            self._pending.release()
