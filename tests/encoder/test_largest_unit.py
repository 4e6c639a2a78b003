"""`largest_shape` is what an encoder on a card keeps memory for, so no usual unit may pass it."""

import itertools

import pytest
from PIL import Image

from epd.models.layout import CHOICES, Clip, Preprocessing
from epd.models.registry import open_model
from tests.support import hollow, published

SIZES = [(1, 1), (640, 480), (4100, 4100), (3, 590), (7000, 35), (30000, 2), (33, 4500)]
MODELS = ["Qwen2.5-VL-7B", "Qwen3.5-4B", "gemma-4-E2B", "MiniCPM-V-4.6", "MiniCPM-V-2.6"]


def costliest_options(vision):
    yield {}
    if "max_pixels" in vision.resolution:
        yield {"min_pixels": vision.resolution["max_pixels"]}
    for name in CHOICES.keys() & vision.resolution.keys():
        yield {name: CHOICES[name][-1]}


@pytest.mark.parametrize("name", MODELS)
def test_no_unit_has_more_patches_than_the_largest_shape(name, tmp_path, monkeypatch):
    folder = hollow.write_description(published.MODELS[name], tmp_path)
    vision, context = open_model(str(folder), weights=False).vision, 2**20
    # Only the sizes matter here, and resampling 16 million pixels is slow.
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, *_: Image.new("RGB", size))
    patches = []
    for size, options in itertools.product(SIZES, list(costliest_options(vision))):
        asked, image = Preprocessing(context, **options), Image.new("RGB", size)
        units = vision.cut(image, asked)[1]
        if size in SIZES[:3]:
            units += vision.cut_video(Clip(1, 1, size), asked).pixels([(0, image)])
        patches += [vision.patches(unit.shape) for unit in units]
    assert max(patches) <= vision.patches(vision.largest_shape(context)) <= 2 * max(patches)
