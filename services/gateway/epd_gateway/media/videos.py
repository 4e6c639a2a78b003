"""Decodes chosen frames of a video file, one at a time, as a viewer shows them."""

import contextlib
import io
import itertools
import struct
from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from threading import Event

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import Interpolation
from PIL import Image

from epd.errors import InvalidRequest
from epd.models.layout import Clip
from epd_gateway.media.formats import identify
from epd_gateway.media.settings import MediaSettings

# FFmpeg is never asked what a file is: it knows hundreds of formats, playlists among them.
_DEMUXERS = {
    "an MP4 or MOV video": "mov",
    "a WebM or Matroska video": "matroska",
    "an AVI video": "avi",
    "an MPEG transport stream": "mpegts",
    "GIF": "gif",
}
_CODECS = (
    *("h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg1video", "mpeg2video", "mpeg4"),
    *("msmpeg4", "msmpeg4v2", "h263", "mjpeg", "prores", "ffv1", "rawvideo", "gif"),
)
# Without these, the conversion to RGB rounds differently from one kind of CPU to the next.
_EXACT = (
    Interpolation.BILINEAR
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.ACCURATE_RND
    | Interpolation.BITEXACT
)
# By the signs of the display matrix's upper left four entries.
_TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_LEAST_FRAME_PIXELS = 256 * 256  # what a frame costs at least, however small it is
_UNKNOWN_FPS = 24.0


class FewerFrames(Exception):
    """Some of the file's packets gave no frame. `Video.clip` now has the true count."""


class Video:
    """Its methods block. They raise `InvalidRequest` for a bad file or one past a limit."""

    def __init__(self, data: bytes, settings: MediaSettings, abandoned: Event) -> None:
        """Counts the frames, since headers lie or are silent, and decodes only the first.

        Once `abandoned` is set, decoding ends with `CancelledError`.
        """
        kind = identify(data)
        if kind not in _DEMUXERS:
            raise InvalidRequest(
                f"The file is {kind}. Videos must be MP4, MOV, WebM, Matroska, AVI, MPEG-TS or GIF."
            )
        self._data, self._demuxer, self._settings = data, _DEMUXERS[kind], settings
        self._abandoned = abandoned
        with self._open() as (container, stream):
            frames, fps = self._count(container, stream)
        with self._open() as (container, stream):
            first = next(self._decode(container, stream), None)
            if first is None:
                raise _damaged()
            stretch = min(max(float(stream.sample_aspect_ratio or 1), 0.25), 4)
            self._size = max(round(first.width * stretch), 1), first.height
            self._turn = _turn_to_upright(first)
        self.clip = Clip(max(frames, 1), fps, self._picture(first).size)

    def frames(self, numbers: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        """Yields each of those frames once, in order, or raises `FewerFrames`."""
        last, number = max(numbers), 0
        with self._open() as (container, stream):
            for number, frame in enumerate(self._decode(container, stream)):
                if number in numbers:
                    yield number, self._picture(frame)
                if number == last:
                    return
        self.clip = replace(self.clip, frames=number + 1)
        raise FewerFrames

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        # These also hold for the frames that FFmpeg decodes while it opens the file. A decoder
        # counts its padded rows, so the exact limit is checked apart.
        guards = {
            "codec_whitelist": ",".join(_CODECS),
            "max_pixels": str(min(2 * self._settings.max_frame_pixels + 2**16, 2**31 - 1)),
        }
        try:
            with av.open(
                io.BytesIO(self._data),
                "r",
                format=self._demuxer,
                options=guards,
                container_options={"protocol_whitelist": "none"},
                metadata_errors="ignore",
            ) as container:
                stream = self._main_stream(container)
                stream.codec_context.options = guards
                stream.codec_context.thread_count = 1  # so that damage has one outcome
                yield container, stream
        except (av.FFmpegError, OSError, ValueError):
            raise _damaged() from None

    def _main_stream(self, container: InputContainer) -> av.VideoStream:
        streams = [
            s for s in container.streams.video if not s.disposition & Disposition.attached_pic
        ]
        if not streams:
            raise InvalidRequest("The file has no video stream.")
        stream = streams[0]
        if stream.codec_context is None or stream.codec_context.name not in _CODECS:
            codec = stream.codec_context.name if stream.codec_context else "unknown"
            raise InvalidRequest(
                f"The video's codec, {codec}, is not supported. Use H.264, HEVC, VP9 or AV1."
            )
        self._check_size(stream.width, stream.height)
        return stream

    def _count(self, container: InputContainer, stream: av.VideoStream) -> tuple[int, float]:
        frames, first, last = 0, float("inf"), float("-inf")
        cost = max(stream.width * stream.height, _LEAST_FRAME_PIXELS)
        for number, packet in enumerate(_packets(container, stream), start=1):
            self._check_total(number * cost)
            if not packet.is_discard:  # as those are that an editor has trimmed off
                frames += 1
                if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                    first, last = min(first, time), max(last, time)
        declared = float(stream.average_rate or 0)
        if last <= first or not stream.time_base:
            return frames, declared or _UNKNOWN_FPS
        # The declared rate is exact where timestamps are rounded, but may be far off.
        measured = (frames - 1) / ((last - first) * float(stream.time_base))
        return frames, declared if abs(declared - measured) < 0.02 * measured else measured

    def _decode(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        """Passes over damaged packets, as players do."""
        pixels = 0
        for packet in itertools.chain(_packets(container, stream), [None]):  # None flushes
            if self._abandoned.is_set():
                raise CancelledError
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError:
                continue
            for frame in frames:
                self._check_size(frame.width, frame.height)  # it may change at any frame
                pixels += frame.width * frame.height
                self._check_total(pixels)
                yield frame

    def _picture(self, frame: av.VideoFrame) -> Image.Image:
        rgb = frame.reformat(*self._size, "rgb24", interpolation=_EXACT, threads=1)
        image = Image.fromarray(rgb.to_ndarray())
        return image if self._turn is None else image.transpose(self._turn)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > (limit := self._settings.max_frame_pixels):
            raise InvalidRequest(
                f"The video's {width}x{height} frames are larger than the limit of {limit} pixels "
                "(--max-frame-pixels)."
            )

    def _check_total(self, pixels: int) -> None:
        if pixels > (limit := self._settings.max_video_pixels):
            raise InvalidRequest(
                f"The video is too long for its resolution: its frames have more than the limit "
                f"of {limit} pixels in all (--max-video-pixels)."
            )


def _packets(
    container: InputContainer, stream: av.VideoStream
) -> "Iterator[av.Packet[av.VideoStream]]":
    """A file that was cut short ends where it can no longer be read."""
    with contextlib.suppress(av.FFmpegError):
        yield from (packet for packet in container.demux(stream) if packet.size)


def _turn_to_upright(frame: av.VideoFrame) -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    scale = max(abs(a), abs(b), abs(c), abs(d), 1)
    return _TURNS.get((round(a / scale), round(b / scale), round(c / scale), round(d / scale)))


def _damaged() -> InvalidRequest:
    return InvalidRequest(
        "The video cannot be decoded: it is truncated or damaged, or its frames are larger than "
        "--max-frame-pixels."
    )
