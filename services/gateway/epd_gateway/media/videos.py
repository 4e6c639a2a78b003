"""Decodes chosen frames of a video file, one at a time, as a viewer shows them."""

import contextlib
import errno
import io
import itertools
import math
import struct
from array import array
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial

import av
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

from epd.errors import InvalidRequest
from epd.models.layout import Clip
from epd_gateway.media import crops, yuv
from epd_gateway.media.containers import declared_samples
from epd_gateway.media.formats import identify
from epd_gateway.media.geometry import MOST_STRETCH, fitted, letterboxed
from epd_gateway.media.limits import check_frame
from epd_gateway.media.loans import Loan
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.timing import Timing, timing_of

# FFmpeg is never asked what a file is: it knows hundreds of formats, playlists among them.
_DEMUXERS = {
    "an MP4 or MOV video": "mov",
    "a WebM or Matroska video": "matroska",
    "an AVI video": "avi",
    "an MPEG transport stream": "mpegts",
    "GIF": "gif",
}
VIDEO_FORMATS = _DEMUXERS.keys()
_CODECS = (
    *("h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg1video", "mpeg2video", "mpeg4"),
    *("msmpeg4", "msmpeg4v2", "h263", "mjpeg", "prores", "ffv1", "rawvideo", "gif"),
)
# How many frames a decoder may keep to predict from, with the one that it works on.
_KEPT_FRAMES = {"h264": 18, "hevc": 18, "vp8": 6, "vp9": 10, "av1": 10, "libdav1d": 10}
_FEW_KEPT_FRAMES = 4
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
_SIDEWAYS = [turn for (a, *_), turn in _TURNS.items() if a == 0]
_LEAST_FRAME_PIXELS = 256 * 256  # what a frame costs at least, however small it is
_LONGEST_GAP_S = 10  # in a transport stream, as FFmpeg's own player has it
_LEAST_ROWS = 320  # the MPEG decoders hold a scratch buffer of 280 rows to the guard too
_DECODER_BYTES = 8 << 20
_INDEX_BYTES = 64  # for each packet, in the demuxer's index or in ours
_RGB_BYTES_PER_PIXEL = 15  # FFmpeg's picture, and three of Pillow's
_YCGCO_BYTES_PER_PIXEL = 24
_LEAST_BYTES_PER_PIXEL = 16


class StartOver(Exception):
    """The file has fewer or larger frames than it seemed to. `Video` and its `clip` now know."""


class Video:
    """Its methods block. They raise `InvalidRequest` for a bad file or one past a limit.

    At a variable rate, the frames of `clip` are steps in time, and several may show one picture.
    """

    def __init__(self, data: bytes, settings: MediaSettings, loan: Loan) -> None:
        """Counts the frames, since headers lie or are silent, and decodes only the first."""
        kind = identify(data)
        if kind not in _DEMUXERS:
            raise InvalidRequest(
                f"The file is {kind}. Videos must be MP4, MOV, WebM, Matroska, AVI, MPEG-TS or GIF."
            )
        self._data, self._demuxer, self._settings = data, _DEMUXERS[kind], settings
        self._loan = loan
        # A packet may be the whole file, and is copied once more on its way to the decoder.
        self._own_bytes = _DECODER_BYTES + 2 * len(data)
        if self._demuxer == "mov":
            self._own_bytes += _INDEX_BYTES * declared_samples(data)
        self._other_bytes = self._own_bytes  # all but the frames
        # No decoder makes a larger frame, whatever the headers say. It rises as the file asks.
        self._guard_pixels = 0
        while True:
            with contextlib.suppress(StartOver):
                self.clip = self._survey()
                return

    def _survey(self) -> Clip:
        with self._open() as (container, stream):
            self._timing = self._time(container, stream)
        with self._open() as (container, stream):
            first = next(self._decode(container, stream), None)
            if first is None:
                raise _damaged()
            self._coded_size = first.width, first.height
            self._coded_stretch = _stretch(stream.codec_context.sample_aspect_ratio)
            self._stretch = _stretch(stream.sample_aspect_ratio)
            self._crop = self._declared_crop(stream.index)
            self._turn = _turn_to_upright(first)
        left, top, right, bottom = self._crop or (0, 0, *self._coded_size)
        self._screen = max(round((right - left) * self._stretch), 1), bottom - top
        size = self._screen[::-1] if self._turn in _SIDEWAYS else self._screen
        return Clip(self._timing.steps, self._timing.fps, size)

    def frames(
        self, numbers: Collection[int], other_bytes: int = 0
    ) -> Iterator[tuple[int, Image.Image]]:
        """Yields each of those frames once, in order, or raises `StartOver`.

        The caller's `other_bytes` come out of the same loan.
        """
        self._other_bytes = self._own_bytes + self._index_bytes + other_bytes
        wanted, step = deque(sorted(numbers)), -1
        with self._open() as (container, stream):
            on_screen = None
            for frame in self._decode(container, stream):
                step = self._step_of(frame, step)
                while on_screen and wanted and wanted[0] < step:
                    yield wanted.popleft(), on_screen()
                if not wanted:
                    return
                stretch = _stretch(stream.codec_context.sample_aspect_ratio)
                on_screen = partial(self._picture, frame, stretch)
            if on_screen and (self._timing.origin_s is not None or wanted[-1] <= step):
                yield from ((number, on_screen()) for number in wanted)
                return
        if step < 0:
            raise _damaged()
        self.clip = replace(self.clip, frames=step + 1)
        raise StartOver

    def _step_of(self, frame: av.VideoFrame, previous: int) -> int:
        if self._timing.origin_s is None or frame.pts is None:
            return previous + 1
        return self._timing.step_at(frame.pts * self._tick_s)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        self._loan.need(self._other_bytes + self._guard_pixels * _LEAST_BYTES_PER_PIXEL)
        # These also hold for the frames that FFmpeg decodes while it opens the file.
        guards = {"codec_whitelist": ",".join(_CODECS), "max_pixels": str(self._guard_pixels)}
        if not self._guard_pixels:  # the first look is at the headers alone
            guards = {"codec_whitelist": "none"}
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
        except (av.FFmpegError, OSError, ValueError, OverflowError):
            raise _damaged() from None

    def _raise_guard(self, pixels: int) -> None:
        """A decoder counts its padded rows, so the exact limit is checked apart."""
        pixels = min(pixels, 2 * self._settings.max_frame_pixels + 2**16, 2**31 - 1)
        if pixels > self._guard_pixels:
            self._guard_pixels = pixels
            raise StartOver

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
        self._admit(stream)
        return stream

    def _admit(self, stream: av.VideoStream) -> None:
        """Checks the frames that the decoder now makes against the limit and the loan."""
        codec = stream.codec_context
        width, height = codec.width, codec.height
        check_frame(width, height, self._settings.max_frame_pixels)
        # The side tables, such as motion vectors, take about a quarter of a byte a pixel.
        frame_bytes = (codec.format.padded_bits_per_pixel if codec.format else 12) / 8 + 0.25
        kept = _KEPT_FRAMES.get(codec.name, _FEW_KEPT_FRAMES) * frame_bytes
        rgb = _YCGCO_BYTES_PER_PIXEL if codec.colorspace == yuv.YCGCO else _RGB_BYTES_PER_PIXEL
        rgb_bytes = rgb * max(_stretch(stream.sample_aspect_ratio), 1)
        rows = max(height + 64, codec.coded_height + 64, _LEAST_ROWS)
        padded = (max(width, codec.coded_width) + 256) * rows
        self._loan.need(self._other_bytes + int(padded * (kept + rgb_bytes)))
        if padded > self._guard_pixels:  # with room, so that growing frames restart us seldom
            self._raise_guard(padded * 5 // 4)

    def _declared_crop(self, track: int) -> crops.Box | None:
        read = {"mov": crops.of_mp4, "matroska": crops.of_matroska}.get(self._demuxer)
        return read(self._data, track, self._coded_size) if read else None

    def _time(self, container: InputContainer, stream: av.VideoStream) -> Timing:
        frames, starts, latest, end = 0, array("q"), -math.inf, 0
        cost = max(stream.width * stream.height, _LEAST_FRAME_PIXELS)
        for number, packet in enumerate(_packets(container, stream), start=1):
            self._check_total(number * cost)
            if number.bit_count() == 1:
                self._loan.need(self._own_bytes + 4 * number * _INDEX_BYTES)
            if not packet.is_discard:  # as those are that an editor has trimmed off
                frames += 1
                if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                    starts.append(time)
                    if time > latest:
                        latest, end = time, time + (packet.duration or 0)
        self._index_bytes = frames * _INDEX_BYTES
        self._tick_s = float(stream.time_base or 0)
        return timing_of(frames, starts, end, self._tick_s, float(stream.average_rate or 0))

    def _decode(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        """Passes over damaged packets, as players do."""
        pixels, codec = 0, stream.codec_context
        for packet in itertools.chain(_packets(container, stream), [None]):  # None flushes
            self._loan.need(0)
            try:
                frames = codec.decode(packet)
            except av.FFmpegError as error:
                # The guard's refusal is no damage. Some decoders do not tell the frame's size.
                if error.errno == errno.ERANGE or (error.errno == errno.EINVAL and not codec.width):
                    self._raise_guard(2 * self._guard_pixels)
                frames = []
            self._admit(stream)  # their size may change at any packet
            for frame in frames:
                pixels += frame.width * frame.height
                self._check_total(pixels)
                yield frame

    def _picture(self, frame: av.VideoFrame, stretch: float) -> Image.Image:
        """`stretch` is what the bitstream says by now, which matters if the size has changed."""
        if (frame.width, frame.height) != self._coded_size:
            stretch *= self._stretch / self._coded_stretch
            size = fitted((frame.width * stretch, frame.height), self._screen)
            image = letterboxed(yuv.to_rgb(frame, size), self._screen)
        elif self._crop:
            image = yuv.to_rgb(frame, self._coded_size).crop(self._crop)
            image = image.resize(self._screen, Image.Resampling.BILINEAR)
        else:
            image = yuv.to_rgb(frame, self._screen)
        return image if self._turn is None else image.transpose(self._turn)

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
    packets = (packet for packet in container.demux(stream) if packet.size)
    with contextlib.suppress(av.FFmpegError):
        yield from _rejoined(packets) if container.format.name == "mpegts" else packets


def _rejoined(
    packets: "Iterator[av.Packet[av.VideoStream]]",
) -> "Iterator[av.Packet[av.VideoStream]]":
    """Transport streams are joined end to end, and the clock of each part starts anywhere."""
    offset, previous, gap = 0, None, 0
    for packet in packets:
        if packet.dts is not None and packet.pts is not None:
            if previous is not None:
                jump = packet.dts + offset - previous
                if 0 <= jump * packet.time_base <= _LONGEST_GAP_S:
                    gap = jump
                offset += gap - jump
            previous = packet.dts + offset
            packet.dts, packet.pts = previous, packet.pts + offset
        yield packet


def _stretch(sample_aspect_ratio: Fraction | None) -> float:
    return min(max(float(sample_aspect_ratio or 1), 1 / MOST_STRETCH), MOST_STRETCH)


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
