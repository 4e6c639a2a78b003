"""Says when each frame of a video is on screen, on a grid of equal steps."""

import math
from array import array
from dataclasses import dataclass

import numpy as np

_UNKNOWN_FPS = 24.0
_FINEST_FPS = 60.0
_JITTER_S = 0.02
_LONGEST_S = 30 * 24 * 3600.0  # past it, the timestamps are damaged


@dataclass(frozen=True)
class Timing:
    steps: int
    fps: float
    origin_s: float | None = None
    """When the first frame appears. None if the rate is constant, so each frame is one step."""

    def step_at(self, time_s: float) -> int:
        assert self.origin_s is not None
        return round((time_s - self.origin_s) * self.fps)


def timing_of(
    frames: int, starts: "array[int]", end: int, tick_s: float, declared_fps: float
) -> Timing:
    """`starts`, in any order, and the last frame's `end` count ticks. Some starts may be absent."""
    times = np.sort(np.frombuffer(starts, np.int64)) if starts else np.zeros(1, np.int64)
    first, last = int(times[0]), int(times[-1])
    if not 0 < (last - first) * tick_s < _LONGEST_S:
        return Timing(max(frames, 1), declared_fps or _UNKNOWN_FPS)
    # The declared rate is exact where timestamps are rounded, but may be far off.
    measured = (frames - 1) / ((last - first) * tick_s)
    fps = declared_fps if abs(declared_fps - measured) < 0.02 * measured else measured

    gap = (last - first) / (frames - 1)
    drift = np.abs(times - first - np.arange(len(times)) * gap).max()
    is_even = drift <= max(gap / 4, _JITTER_S / tick_s) and end - last <= 1.5 * gap
    gaps = np.diff(times)
    # Frames that share a time would hide one another.
    is_sound = len(times) == frames and np.count_nonzero(gaps) >= 0.9 * len(gaps)
    if is_even or not is_sound or (end - first) * tick_s >= _LONGEST_S:
        return Timing(frames, fps)

    if end <= last:
        end = last + int(np.median(gaps[gaps > 0]))
    # The coarsest grid that every frame starts on, as if the held ones had been repeated.
    step = math.gcd(int(np.gcd.reduce(gaps)), end - last)
    fps = min(1 / (step * tick_s), max(_FINEST_FPS, measured))
    steps = max(round((end - first) * tick_s * fps), round((last - first) * tick_s * fps) + 1)
    return Timing(steps, fps, first * tick_s)
