"""Makes video files."""

import base64
import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np

from tests.support.requests import chat, picture


def video_file(
    frames, fps=4, container="mp4", codec="libx264rgb", prepare=None, ticks=None, **options
):
    """By default lossless, so that a test knows the pixels. `prepare` is given the stream.

    Each frame lasts its `ticks` of 1 / `fps` seconds, or one.
    """
    ticks = ticks or [1] * len(frames)
    durations = dict(zip(itertools.accumulate([0, *ticks]), ticks, strict=False))
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate=Fraction(fps))
        stream.width, stream.height = frames[0].size
        formats = {"libx264rgb": "rgb24", "gif": "rgb8", "mjpeg": "yuvj420p", "png": "rgb24"}
        stream.pix_fmt = formats.get(codec, "yuv420p")
        stream.codec_context.thread_count = 1
        if codec == "libx264rgb":
            stream.options = {"crf": "0", "preset": "ultrafast"}
        if prepare:
            prepare(stream)
        # Under root, SVT-AV1 gives the thread that opens it real-time priority for good. Every
        # process that later tests start from there would inherit it, and starve the others.
        with ThreadPoolExecutor(1) as thread:
            packets = thread.submit(_encoded, stream, frames, durations).result()
        for packet in packets:
            packet.duration = durations[packet.pts]
            file.mux(packet)
    return buffer.getvalue()


def _encoded(stream, frames, starts):
    packets = []
    for frame, start in zip(frames, starts, strict=True):
        frame = av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")
        frame.pts = start
        packets += stream.encode(frame)
    return packets + stream.encode()


def recording(frames, durations_s, container="mp4", codec="libx264rgb", rate=5, prepare=None):
    """A video of variable rate."""
    ticks = [round(duration_s * rate) for duration_s in durations_s]
    return video_file(frames, rate, container, codec, prepare, ticks)


def video_part(data):
    url = "data:video/mp4;base64," + base64.b64encode(data).decode()
    return {"type": "video_url", "video_url": {"url": url}}


def frame_list_url(files):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)


@dataclass
class Footage:
    frames: list
    fps: float | Fraction = 4

    @property
    def part(self):
        return video_part(video_file(self.frames, self.fps))


def footage(seed, frames=13, fps=4, width=90, height=62):
    """Noise that differs in every frame."""
    return Footage([picture(1000 * seed + i, width, height) for i in range(frames)], fps)


def body_of(parts, **options):
    """A request of texts, pictures and `Footage`, for 32 tokens."""
    sent = (part.part if isinstance(part, Footage) else part for part in parts)
    return chat(*sent, **{"max_tokens": 32, **options})
