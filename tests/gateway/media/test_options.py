"""The flag --mm-processor-kwargs gives defaults and bounds."""

from types import SimpleNamespace

import pytest

from epd.errors import InvalidRequest, StartupError
from epd_gateway.media.options import ProcessorOptions
from epd_gateway.media.settings import MediaSettings

BY_AREA = SimpleNamespace(
    resolution={"min_pixels": 100, "max_pixels": 5000}, placeholders={"image": "", "video": ""}
)
TILED = SimpleNamespace(
    resolution={"longest_edge": 2048, "do_image_splitting": True}, placeholders={"image": ""}
)
BY_TOKENS = SimpleNamespace(resolution={"max_soft_tokens": 280}, placeholders={"image": ""})
SLICED = SimpleNamespace(resolution={"downsample_mode": "16x"}, placeholders={"image": ""})


def options(vision, flag="{}"):
    return ProcessorOptions(vision, MediaSettings(mm_processor_kwargs=flag))


def test_a_request_overrides_the_flag_which_may_pass_the_checkpoints_values():
    server = options(BY_AREA, '{"max_pixels": 9000, "fps": 4}')
    assert server.resolve({"fps": None}, {}) == {"max_pixels": 9000, "fps": 4}
    asked = server.resolve({"size": {"longest_edge": 8000}}, {"video": {"fps": 1}})
    assert asked == {"max_pixels": 8000, "fps": 1}


def test_a_choice_may_be_any_that_costs_no_more_than_the_servers():
    server = options(SLICED, '{"downsample_mode": "4x"}')
    assert server.resolve({"downsample_mode": "16x"}, {}) == {"downsample_mode": "16x"}
    assert options(BY_TOKENS).resolve({"max_soft_tokens": 70}, {}) == {"max_soft_tokens": 70}
    with pytest.raises(InvalidRequest, match='must be "16x" or "4x"'):
        server.resolve({"downsample_mode": "8x"}, {})


@pytest.mark.parametrize(
    ("vision", "flag", "asked"),
    [
        (BY_AREA, "{}", {"max_pixels": 5001}),
        (BY_AREA, '{"min_pixels": 200}', {"max_pixels": 199}),
        (BY_AREA, '{"fps": 2}', {"fps": 2.5}),
        (BY_AREA, '{"max_frames": 8}', {"num_frames": 9}),
        (BY_AREA, "{}", {"max_pixels": True}),
        (BY_AREA, "{}", {"fps": float("nan")}),
        (BY_AREA, "{}", {"size": 512}),
        (TILED, '{"do_image_splitting": false}', {"do_image_splitting": True}),
        (TILED, "{}", {"size": {"longest_edge": 4096}}),
        (TILED, "{}", {"fps": 1}),
        (TILED, "{}", {"do_image_splitting": 1}),
        (BY_TOKENS, "{}", {"max_soft_tokens": 100}),
        (BY_TOKENS, "{}", {"max_soft_tokens": 560}),
        (SLICED, "{}", {"downsample_mode": "4x"}),
        (SLICED, '{"downsample_mode": "4x"}', {"downsample_mode": ["4x"]}),
        (None, "{}", {"max_pixels": 100}),
    ],
)
def test_a_request_may_not_leave_the_bounds(vision, flag, asked):
    with pytest.raises(InvalidRequest) as refusal:
        options(vision, flag).resolve(asked, {})
    assert refusal.value.param.startswith(f"mm_processor_kwargs.{next(iter(asked))}")


@pytest.mark.parametrize("flag", ["max_pixels=1", "[]", '{"max_tiles": 4}', '{"num_frames": 769}'])
def test_a_bad_flag_stops_the_start(flag):
    with pytest.raises(StartupError, match="--mm-processor-kwargs"):
        options(BY_AREA, flag)


@pytest.mark.parametrize("vision", [BY_AREA, TILED])
def test_minus_one_sets_no_limit_but_the_servers(vision):
    unlimited = {"num_frames": -1, "fps": -1, "max_frames": -1}
    assert options(vision).resolve(unlimited, {"video": unlimited}) == {}
    assert options(BY_AREA, '{"num_frames": 8}').resolve(unlimited, {}) == {"num_frames": 8}
    assert options(BY_AREA, '{"num_frames": -1}').resolve({"num_frames": 9}, {}) == {
        "num_frames": 9
    }
    with pytest.raises(InvalidRequest, match="num_frames must be a positive integer"):
        options(BY_AREA).resolve({"num_frames": -2}, {})


def test_sampling_is_asked_for_as_qwens_examples_do():
    server = options(BY_AREA, '{"do_sample_frames": true}')
    asked = {"fps": 2, "do_sample_frames": False}
    assert server.resolve(asked, {}) == server.resolve({}, {"video": asked}) == asked
    assert server.resolve({"fps": [2.0], "do_sample_frames": False}, {}) == asked


def test_a_part_has_the_last_word_within_the_servers_bounds():
    server, request = options(BY_AREA), {"max_pixels": 900, "fps": 1}
    assert server.resolve_part(request, {"max_pixels": 400}, "part", "image") == {"max_pixels": 400}
    assert server.resolve_part(request, {"fps": 3}, "part", "video") == {
        "max_pixels": 900,
        "fps": 3,
    }
    for vision, own in ((BY_AREA, {"max_pixels": 5001}), (BY_AREA, {"fps": 1}), (TILED, request)):
        with pytest.raises(InvalidRequest) as refusal:
            options(vision).resolve_part({}, own, "part", "image")
        assert refusal.value.param == f"part.{next(iter(own))}"
