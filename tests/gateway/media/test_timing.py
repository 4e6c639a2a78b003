"""A video's frames are those on screen at equal steps of time."""

from fractions import Fraction

import numpy as np
import pytest

from epd.models.layout import Clip
from tests.gateway.media.test_videos import COLOURS, FLAT, all_frames, opened, remuxed
from tests.support.clips import footage, recording, video_file
from tests.support.requests import file_of

# Frame 5 is on screen for four seconds of six.
HELD_MIDWAY = [0.2] * 5 + [4.0] + [0.2] * 5


def on_screen(video):
    """Which of `FLAT` each step shows."""
    colours = np.array([frame[24, 32] for frame in all_frames(video)], int)
    return np.abs(colours[:, None] - COLOURS).sum(axis=2).argmin(axis=1).tolist()


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mp4", "libx264rgb"),
        ("mov", "libx265"),
        ("matroska", "libx264"),
        ("webm", "libvpx-vp9"),
        ("mpegts", "libx264"),
        ("avi", "mjpeg"),
    ],
)
@pytest.mark.parametrize("held", [0, 5, 9])
def test_a_frame_is_seen_for_as_long_as_it_stays(container, codec, held):
    durations = np.roll(HELD_MIDWAY, held - 5)
    video = opened(recording(FLAT[:11], durations, container, codec))
    assert video.clip == Clip(30, pytest.approx(5), (64, 48))
    assert on_screen(video) == [*range(held), *[held] * 20, *range(held + 1, 11)]


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("matroska", "libx264")])
def test_the_last_frame_stays_for_its_duration(container, codec):
    video = opened(recording(FLAT[:11], np.roll(HELD_MIDWAY, 5), container, codec))
    assert on_screen(video) == [*range(10), *[10] * 20]


def test_a_gif_keeps_its_pauses():
    data = file_of(FLAT[0], "GIF", save_all=True, append_images=FLAT[1:3], duration=[100, 500, 300])
    video = opened(data)
    assert (video.clip.fps, on_screen(video)) == (pytest.approx(10), [0, 1, 1, 1, 1, 1, 2, 2, 2])


def test_times_on_no_grid_are_followed_to_a_sixtieth_of_a_second():
    video = opened(recording(FLAT[:4], [0.033, 2.001, 0.467, 0.5], "matroska", rate=1000))
    assert video.clip.fps == 60
    assert np.bincount(on_screen(video)).tolist() == [2, 120, 28, 30]


def test_a_recording_that_starts_without_a_key_frame_keeps_its_times():
    def short_groups(stream):
        stream.gop_size = 4

    data = recording(FLAT[:11], HELD_MIDWAY, "matroska", prepare=short_groups)
    video = opened(remuxed(data, "matroska", lambda packets: packets[1:]))
    assert on_screen(video) == [4] * 4 + [5] * 20 + [6, 7, 8, 9, 10]


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "avi"])
@pytest.mark.parametrize("fps", [Fraction(1, 3), 1, Fraction(30000, 1001), 60, 240])
def test_at_a_constant_rate_each_frame_is_one_step(container, fps):
    video = opened(video_file(FLAT, fps, container, "libx264"))
    assert video.clip.fps == pytest.approx(float(fps), rel=0.01)
    assert on_screen(video) == list(range(12))


def test_a_phones_jitter_is_a_constant_rate():
    frames = footage(0, 12).frames
    video = opened(recording(frames, [0.031, 0.036, 0.033] * 4, "mp4", rate=1000))
    assert np.array_equal(all_frames(video), frames)


def test_transport_streams_that_were_joined_play_one_after_the_other():
    def an_hour_later(packets):
        for packet in packets:
            packet.pts, packet.dts = packet.pts + 3600 * 90_000, packet.dts + 3600 * 90_000
        return packets

    first, second, third = (video_file(FLAT[i : i + 4], 4, "mpegts", "libx264") for i in (0, 4, 8))
    video = opened(first + second + remuxed(third, "mpegts", an_hour_later))
    assert (video.clip.fps, on_screen(video)) == (4, list(range(12)))
