"""Video files as people send them."""

import io
import struct
from concurrent.futures import CancelledError
from fractions import Fraction

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext
from PIL import Image

from epd.errors import InvalidRequest
from epd_gateway.media.loans import Loan
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.videos import StartOver, Video
from tests.gateway.media import boxes
from tests.support.clips import footage, video_file
from tests.support.requests import file_of, picture

COLOURS = [(20 * i, 200 - 15 * i, 90) for i in range(12)]
FLAT = [Image.new("RGB", (64, 48), colour) for colour in COLOURS]


def opened(data, **settings):
    return Video(data, MediaSettings(**settings), Loan())


def all_frames(video):
    return [np.asarray(frame) for _, frame in video.frames(range(video.clip.frames))]


def remuxed(data, container, edit):
    """`edit` maps the list of packets to the list to write."""
    buffer = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(buffer, "w", format=container) as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in edit([packet for packet in source.demux() if packet.size]):
            packet.stream = stream
            target.mux(packet)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *(("mp4", codec) for codec in ("libx264", "libx265", "mpeg4")),
        *(("webm", codec) for codec in ("libvpx", "libvpx-vp9", "libsvtav1")),
        ("mov", "libx264"),
        ("matroska", "ffv1"),
        *(("avi", codec) for codec in ("mjpeg", "rawvideo")),
        *(("mpegts", codec) for codec in ("libx264", "mpeg2video")),
    ],
)
def test_common_formats_give_the_chosen_frames(container, codec):
    frames = [frame.resize((352, 288)) for frame in FLAT]
    video = opened(video_file(frames, 25, container, codec))
    assert (video.clip.frames, video.clip.fps, video.clip.size) == (12, 25, (352, 288))
    chosen = dict(video.frames({0, 5, 11}))
    assert list(chosen) == [0, 5, 11]
    for number, frame in chosen.items():
        assert frame.getpixel((30, 20)) == pytest.approx(COLOURS[number], abs=8)


@pytest.mark.parametrize("codec", ["mpeg4", "mpeg2video", "libx264", "libvpx-vp9", "mjpeg", "ffv1"])
@pytest.mark.parametrize("size", [(2, 2), (16, 1000), (2000, 16)])
def test_frames_may_be_tiny_or_thin(codec, size):
    frames = all_frames(opened(video_file([f.resize(size) for f in FLAT], 25, "matroska", codec)))
    assert np.allclose([frame[0, 0] for frame in frames], COLOURS, atol=8)


def test_an_animated_gif_is_a_video():
    data = file_of(FLAT[0], "GIF", save_all=True, append_images=FLAT[1:], duration=100)
    video = opened(data)
    assert video.clip.fps == pytest.approx(10)
    assert [tuple(frame[0, 0]) for frame in all_frames(video)] == COLOURS


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_rotation_tag_is_obeyed(degrees, mirrored):
    stored = picture(0, 64, 48)
    data = video_file([stored], prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    shown = stored.rotate(degrees, expand=True)
    shown = shown.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else shown
    video = opened(data)
    assert video.clip.size == shown.size
    assert np.array_equal(all_frames(video), [shown])


def test_wide_pixels_are_stretched():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert opened(video_file(FLAT, prepare=widen)).clip.size == (96, 48)


def cropped_mp4(data, size, *crop):
    path = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1")
    return boxes.appended(data, path, boxes.clean_aperture(size, *crop))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_containers_crop_is_obeyed_before_the_rotation(container):
    stored = picture(0, 64, 48)
    data = video_file([stored], prepare=lambda stream: stream.set_display_rotation(90))
    data = cropped_mp4(data, stored.size, 4, 8, 44, 46)
    video = opened(data if container == "mp4" else remuxed(data, container, list))
    assert np.array_equal(all_frames(video), [stored.crop((4, 8, 44, 46)).rotate(90, expand=True)])


def test_a_crop_comes_before_the_stretch_and_one_that_cannot_be_is_ignored():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    data = video_file(FLAT, prepare=widen)
    assert all_frames(opened(cropped_mp4(data, (64, 48), 0, 0, 40, 30)))[0].shape == (30, 60, 3)
    for crop in ((0, 0, 0, 0), (0, 0, 65, 48), (-8, 0, 40, 48)):
        assert opened(cropped_mp4(data, (64, 48), *crop)).clip.size == (96, 48)


def test_frames_that_change_their_shape_are_fitted_and_not_squashed():
    def part(size, sample_aspect_ratio=1):
        def prepare(stream):
            stream.codec_context.sample_aspect_ratio = sample_aspect_ratio

        return video_file([Image.new("RGB", size, "white")] * 2, 4, "mpegts", prepare=prepare)

    frames = all_frames(
        opened(part((64, 48)) + part((48, 64)) + part((32, 48), 2) + part((96, 72)))
    )
    lit = [Image.fromarray(frame).getbbox() for frame in frames[::2]]
    assert lit == [(0, 0, 64, 48), (14, 0, 50, 48), (0, 0, 64, 48), (0, 0, 64, 48)]


def tagged(planes, pixels="yuv444p", **tags):
    """One lossless frame of flat planes."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        stream = file.add_stream("libx264", 1, {"qp": "0"}, width=64, height=48, pix_fmt=pixels)
        flat = np.broadcast_to(np.array(planes, "uint8")[:, None, None], (3, 48, 64))
        frame = av.VideoFrame.from_ndarray(flat.copy(), "yuv444p").reformat(format=pixels)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        file.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


@pytest.mark.parametrize("pixels", ["yuv444p", "yuv420p", "yuv420p10le"])
@pytest.mark.parametrize(("color_range", "planes"), [(2, (110, 118, 208)), (1, (110, 119, 197))])
def test_ycgco_has_its_true_colours(pixels, color_range, planes):
    data = tagged(planes, pixels, colorspace=8, color_range=color_range)
    assert all_frames(opened(data))[0][9, 9] == pytest.approx([200, 100, 40], abs=2)


@pytest.mark.parametrize(
    ("tags", "nearest"),
    [
        *(({"colorspace": matrix}, 9) for matrix in (10, 11, 14)),
        ({"colorspace": 3}, 2),
        ({"colorspace": 12, "color_primaries": 9}, 9),
        ({"colorspace": 13, "color_primaries": 1}, 1),
    ],
)
def test_a_matrix_that_ffmpeg_lacks_is_read_as_the_nearest(tags, nearest):
    odd, plain = (tagged((110, 90, 190), **each) for each in (tags, {"colorspace": nearest}))
    assert np.array_equal(all_frames(opened(odd)), all_frames(opened(plain)))


@pytest.mark.parametrize(
    ("field", "stop"),
    [("matrix_coefficients", 20), ("colour_primaries", 24), ("transfer_characteristics", 20)],
)
def test_grey_is_grey_under_every_colour_tag(field, stop):
    data = tagged((126, 128, 128), "yuv420p")
    for value in (*range(stop), 255):
        with (
            av.open(io.BytesIO(data)) as source,
            av.open(buffer := io.BytesIO(), "w", "mp4") as file,
        ):
            stream = file.add_stream_from_template(source.streams.video[0])
            retag = BitStreamFilterContext(
                f"h264_metadata={field}={value}", source.streams[0], stream
            )
            for packet in retag.filter(next(source.demux())):
                packet.stream = stream
                file.mux(packet)
        assert all_frames(opened(buffer.getvalue()))[0][9, 9] == pytest.approx([128] * 3, abs=3), (
            value
        )


def test_the_colour_matrix_and_range_of_hd_video_are_obeyed():
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate=1, width=64, height=48, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2  # BT.709, full
        red = np.broadcast_to(np.array([54, 99, 255], "uint8")[:, None, None], (3, 48, 64))
        frame = av.VideoFrame.from_ndarray(red.copy(), "yuv444p")
        frame.colorspace, frame.color_range = 1, 2
        file.mux([*stream.encode(frame), *stream.encode()])
    assert all_frames(opened(buffer.getvalue()))[0][0, 0] == pytest.approx([255, 0, 0], abs=3)


@pytest.mark.parametrize("claimed", [0, 3, 5000])
def test_a_wrong_frame_count_in_the_header_is_ignored(claimed):
    data = bytearray(video_file(FLAT, 25, "avi", "mjpeg"))
    struct.pack_into("<I", data, data.index(b"avih") + 24, claimed)
    struct.pack_into("<I", data, data.index(b"strh") + 40, claimed)
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video[0].frames == claimed
    assert len(all_frames(opened(bytes(data)))) == 12


def test_frames_that_an_editor_trimmed_off_are_not_shown():
    def trim(packets):
        shift = packets[4].pts
        for packet in packets:
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    frames = footage(0, 10).frames
    assert np.array_equal(all_frames(opened(remuxed(video_file(frames), "mp4", trim))), frames[4:])


def test_packets_that_give_no_frame_correct_the_count():
    def short_groups(stream):
        stream.gop_size = 4

    frames = footage(0, 12).frames
    data = video_file(frames, container="matroska", prepare=short_groups)
    video = opened(remuxed(data, "matroska", lambda packets: packets[1:]))
    with pytest.raises(StartOver):
        all_frames(video)
    assert np.array_equal(all_frames(video), frames[4:])


def test_a_recording_that_was_cut_short_plays_as_far_as_it_goes():
    frames = footage(0, 12).frames
    data = video_file(frames, container="matroska", live="1")
    shown = all_frames(opened(data[: len(data) // 2]))
    assert len(shown) > 3 and np.array_equal(shown, frames[: len(shown)])


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nclip.ts\n", "is plain text"),
        (b"ffconcat version 1.0\nfile clip.mp4\n", "is plain text"),
        (file_of(FLAT[0]), "is PNG"),
        (video_file(FLAT)[:200], "truncated or damaged"),
        (video_file(FLAT, container="mov", codec="png"), "codec, png"),
    ],
    ids=["empty", "playlist", "script", "picture", "no index", "rare codec"],
)
def test_what_is_no_video_is_refused_by_name(data, reason):
    with pytest.raises(InvalidRequest, match=reason):
        opened(data)


def test_decoding_stops_when_nobody_waits_for_it():
    loan = Loan()
    frames = Video(video_file(FLAT), MediaSettings(), loan).frames({0, 11})
    next(frames)
    loan.abandoned.set()
    with pytest.raises(CancelledError):
        next(frames)


@pytest.mark.parametrize("container", ["mp4", "mpegts"])
def test_limits_name_their_flags(container):
    data = video_file([FLAT[0].resize((640, 480))] * 4, 25, container, "libx264")
    assert opened(data, max_frame_pixels=640 * 480, max_video_pixels=4 * 640 * 480).clip.frames == 4
    for pixels in (640 * 480 - 1, 100):
        with pytest.raises(InvalidRequest, match="--max-frame-pixels"):
            opened(data, max_frame_pixels=pixels)
    with pytest.raises(InvalidRequest, match="--max-video-pixels"):
        opened(data, max_video_pixels=4 * 640 * 480 - 1)
