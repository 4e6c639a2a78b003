"""Pixels, prompts and chosen frames are those of transformers' processors, at many sizes."""

import itertools
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from epd.memory import EmbeddingBudget
from epd.models.families.smolvlm import _in_words
from epd.models.layout import Clip, Preprocessing
from epd.models.registry import open_model
from epd.plan import Span
from tests.support import families
from tests.support.checkpoints import edit_json
from tests.support.clips import footage
from tests.support.requests import picture
from tests.support.video_processors import metadata

WITH_VIDEO = [make.__name__ for make in families.WITH_VIDEO]
WITH_PICTURES = ["idefics3", *WITH_VIDEO]
# test_slices_and_soft_tokens.py compares the others with their processors.
COMPARED = ["smolvlm", "llava_onevision", *(name for name in WITH_VIDEO if name.startswith("qwen"))]
AMPLE = Preprocessing(context_tokens=2**20)
MEAN, STD = (np.array(families.CLIP[name]) for name in ("image_mean", "image_std"))

_random = random.Random(0)
SIZES = [(1, 1), (48, 48), (76, 76), (192, 96), (304, 304), (3, 500), (600, 4), (700, 650)]
SIZES += [(_random.randint(8, 420), _random.randint(8, 420)) for _ in range(24)]


@pytest.fixture
def vision_of(folder_of):
    return lambda name: open_model(str(folder_of(name))).vision


def as_frames(name, values, grid=None):
    """The processor's normalised output as 8-bit [frames, height, width, 3]."""
    if name.startswith("qwen"):
        (groups, rows, columns), patch = grid[0].tolist(), 16 if name.startswith("qwen3") else 14
        values = values.view(groups, rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)
        values = values.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(
            -1, 3, rows * patch, columns * patch
        )
    return np.rint((values.flatten(0, -4).permute(0, 2, 3, 1).numpy() * STD + MEAN) * 255)


@pytest.mark.parametrize("name", ["idefics3", *COMPARED])
def test_a_picture_is_cut_as_the_processor_cuts_it(name, vision_of, oracle_of):
    vision, processor = vision_of(name), oracle_of(name).processor
    for size in SIZES:
        image = picture(0, *size)
        layout, units = vision.cut(image, AMPLE)
        expected = processor(
            text=vision.placeholders["image"], images=[[image]], return_tensors="pt"
        )
        frames = as_frames(name, expected["pixel_values"], expected.get("image_grid_thw"))
        assert np.array_equal(np.concatenate(units), frames[: len(units)]), size
        assert len(frames) == (2 if name.startswith("qwen") else len(units))
        tokens = processor.tokenizer.encode(layout.text)
        assert tokens == expected["input_ids"][0].tolist(), size
        assert tokens.count(layout.token_id) == layout.media_tokens


def test_onevision_unpads_and_pools_as_transformers_does(vision_of, oracle_of):
    vision, model = vision_of("llava_onevision"), oracle_of("llava_onevision").model.model
    newline = torch.randn(1, vision.width)
    for width, height in SIZES:
        layout, units = vision.cut(picture(0, width, height), AMPLE)
        tiles = torch.randn(len(units), 25, vision.width)
        ours = [
            vision.assemble(
                Span(0, span.length, (), span.recipe),
                [torch.cat([tiles[index], newline]) for index in span.units],
            )
            for span in layout.spans
        ]
        (theirs,), _ = model.pack_image_features(
            [tiles], [[height, width]], newline[0], "anyres_max_6"
        )
        torch.testing.assert_close(torch.cat(ours), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", WITH_PICTURES)
@pytest.mark.parametrize("size", [(1, 3000), (200_000, 1)], ids=str)
@pytest.mark.parametrize("detail", ["high", "low"])
def test_a_very_thin_picture_becomes_units_that_the_tower_takes(name, size, detail, vision_of):
    vision = vision_of(name)
    layout, units = vision.cut(picture(0, *size), Preprocessing(2048, detail))
    assert all(vision.rows(unit.shape) > 0 for unit in units)
    assert 0 < layout.media_tokens < 2048


@pytest.mark.parametrize("name", COMPARED)
def test_frames_are_resized_as_the_processor_resizes_them(name, vision_of, oracle_of):
    for seed, (width, height) in enumerate([(90, 62), (20, 130), (400, 300)]):
        clip = footage(seed, 11, 4, width, height)
        cut = vision_of(name).cut_video(Clip(11, 4, (width, height)), AMPLE)
        ours = [cut.resize(clip.frames[number]) for unit in cut.units for number in unit]
        expected = oracle_of(name).video_inputs(clip, {})
        frames = as_frames(name, expected["pixel_values_videos"], expected.get("video_grid_thw"))
        assert np.array_equal(np.stack(ours), frames)


@pytest.mark.parametrize("name", COMPARED)
def test_frames_are_chosen_by_the_processors_rule(name, vision_of, oracle_of):
    vision, processor = vision_of(name), oracle_of(name).video_processor()
    rates = [{"fps": 0.5}, {"fps": 2}, {"fps": 3.7}, {"num_frames": 6}]
    for total, fps, asked in itertools.product([7, 30, 241, 1800], [24, 30000 / 1001], rates):
        # transformers gives LLaVA-OneVision no limit.
        limit = {"max_frames": 768} if name == "llava_onevision" else {}
        cut = vision.cut_video(Clip(total, fps, (64, 64)), Preprocessing(2**20, **asked, **limit))
        ours = sorted({number for unit in cut.units for number in unit})
        assert ours == processor.sample_frames(metadata(total, fps), **asked).tolist(), (
            total,
            asked,
        )


@pytest.mark.parametrize("name", WITH_VIDEO)
@pytest.mark.parametrize("total", [1, 2, 3])
def test_a_clip_may_have_fewer_frames_than_are_asked_for(name, total, vision_of):
    cut = vision_of(name).cut_video(Clip(total, 30, (64, 48)), Preprocessing(2048, num_frames=16))
    assert cut.units
    assert {number for unit in cut.units for number in unit} <= set(range(total))


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("context", [4096, 32768])
def test_a_photo_or_a_long_video_fits_the_context_by_default(name, context, folder_of, tmp_path):
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*preprocessor_config.json"):
        edit_json(path, lambda config: config.update(max_pixels=12845056))
    vision, options = open_model(str(tmp_path)).vision, Preprocessing(context)
    assert (
        context / 4
        < vision.cut(picture(0, 4, 3).resize((4032, 3024)), options)[0].media_tokens
        < context
    )
    for seconds in (60, 3600):
        cut = vision.cut_video(Clip(30 * seconds, 30, (1920, 1080)), options)
        timestamps = 12 * cut.layout.text.count("seconds>")
        assert cut.layout.media_tokens + timestamps < context - 256


def test_smolvlm_spells_the_frame_count_as_num2words_does():
    assert [_in_words(n) for n in (1, 13, 20, 64, 100, 101, 768, 1000, 1001, 1234)] == [
        *("one", "thirteen", "twenty", "sixty-four", "one hundred", "one hundred and one"),
        *("seven hundred and sixty-eight", "one thousand", "one thousand and one"),
        "one thousand, two hundred and thirty-four",
    ]


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava_onevision"])
def test_a_photo_and_a_minute_fit_a_full_size_models_defaults(family, tmp_path):
    """transformers' default configs have the published towers' sizes and contexts."""
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(tmp_path)
    families.write(tmp_path, "preprocessor_config.json", {"max_pixels": 12845056})
    model = open_model(str(tmp_path), weights=False)
    vision, context = model.vision, model.context_length(None)
    budget = EmbeddingBudget.of(None, model.embedding_bytes(context)).capacity_bytes

    photo, units = vision.cut(Image.new("RGB", (4032, 3024)), Preprocessing(context))
    minute = vision.cut_video(Clip(1800, 30, (1920, 1080)), Preprocessing(context))
    width, height = minute.layout.size
    for layout, shapes in (
        (photo, [unit.shape for unit in units]),
        (minute.layout, [(len(unit), height, width, 3) for unit in minute.units]),
    ):
        assert 4000 < layout.media_tokens < 0.8 * context
        assert model.embedding_bytes(sum(map(vision.rows, shapes))) <= budget


@pytest.mark.parametrize("name", WITH_VIDEO)
def test_without_sampling_every_frame_is_taken_up_to_the_limit(vision_of, name):
    def frames(**options):
        asked = Preprocessing(2**20, do_sample_frames=False, **options)
        cut = vision_of(name).cut_video(Clip(7, 30, (64, 48)), asked)
        return sorted({frame for unit in cut.units for frame in unit})

    assert frames(max_frames=9) == frames(max_frames=9, fps=1) == list(range(7))
    assert frames(max_frames=4) == [0, 1, 3, 5]
