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


def options(vision, flag="{}"):
    return ProcessorOptions(vision, MediaSettings(mm_processor_kwargs=flag))


def test_a_request_overrides_the_flag_which_may_pass_the_checkpoints_values():
    server = options(BY_AREA, '{"max_pixels": 9000, "fps": 4}')
    assert server.resolve({"fps": None}, {}) == {"max_pixels": 9000, "fps": 4}
    asked = server.resolve({"size": {"longest_edge": 8000}}, {"video": {"fps": 1}})
    assert asked == {"max_pixels": 8000, "fps": 1}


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
