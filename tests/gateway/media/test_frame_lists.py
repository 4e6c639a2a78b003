"""A clip may come as a list of frames, as vLLM takes it."""

import base64

import numpy as np
import pytest
from PIL import Image

from epd.errors import InvalidRequest
from epd.models.layout import Clip
from epd_gateway.media.frame_lists import FrameList
from epd_gateway.media.loans import Loan
from epd_gateway.media.settings import MediaSettings
from tests.gateway.media.pictures import data_url, encode, half_jpeg, noise
from tests.support.clips import frame_list_url, video_file

FILES = tuple(encode(noise(seed=seed), "JPEG") for seed in range(3))


def shown(files, **settings):
    frames = FrameList(files, 2, MediaSettings(**settings), Loan())
    return frames.clip, [frame for _, frame in frames.frames(range(len(files)))]


async def test_a_list_is_split_at_its_commas(make_sources, account):
    read = make_sources().read_video
    assert await read(frame_list_url(FILES)) == FILES
    assert account.held == sum(map(len, FILES))
    assert await read(frame_list_url(FILES) + ",") == FILES
    assert await read(frame_list_url(FILES[:1])) == FILES[:1]
    wrapped = ", ".join(base64.encodebytes(file).decode() for file in FILES)
    assert await read(f"data:video/jpeg;base64,{wrapped}") == FILES


async def test_a_video_file_is_no_list_whatever_its_type_says(make_sources):
    data = video_file([noise()])
    assert await make_sources().read_video(data_url(data, "video/jpeg")) == data


async def test_the_limits_are_on_the_whole_list(make_sources):
    size, url = sum(map(len, FILES)), frame_list_url(FILES)
    assert await make_sources(max_media_bytes=size, max_video_frames=3).read_video(url) == FILES
    with pytest.raises(InvalidRequest, match="--max-media-bytes"):
        await make_sources(max_media_bytes=size - 1).read_video(url)
    with pytest.raises(InvalidRequest, match=r"2 frames \(--max-video-frames\)"):
        await make_sources(max_video_frames=2).read_video(url)


def test_the_first_frame_sets_the_size_and_others_are_fitted_into_it():
    white = [Image.new("RGB", size, "white") for size in ((48, 64), (128, 96))]
    clip, frames = shown([encode(image) for image in (noise(), *white)])
    assert clip == Clip(3, 2, (64, 48))
    assert np.array_equal(frames[0], noise())
    assert [frame.getbbox() for frame in frames[1:]] == [(14, 0, 50, 48), (0, 0, 64, 48)]


def test_a_bad_frame_is_named():
    with pytest.raises(InvalidRequest, match="Frame 2 of 2: The JPEG image cannot be decoded"):
        shown([FILES[0], half_jpeg()])
    with pytest.raises(InvalidRequest, match=r"Frame 1 of 3: .*64x48.*--max-frame-pixels"):
        shown(FILES, max_frame_pixels=1000)
