"""Gemma 4's and MiniCPM-V's units, prompts and towers, against transformers and in any batch."""

import itertools
import platform
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from epd.errors import InvalidRequest, StartupError
from epd.models.layout import Clip, Preprocessing
from epd.models.networks.loader import Loader
from epd.models.networks.minicpm import exact_buckets, rounded_buckets
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd_gateway.request import ChatOptions, Message, Video
from epd_gateway.request import Image as ImagePart
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.tokenizer import Tokenizer
from epd_kernels import backends
from tests.support import minicpm, minicpm_oracle
from tests.support.checkpoints import edit_json
from tests.support.clips import Footage, footage
from tests.support.requests import picture
from tests.support.video_processors import metadata

NAMES = ["gemma4", "gemma4_moe", "minicpmv4_6", "minicpmv"]
CASES = [
    ("gemma4", {}),
    ("gemma4", {"max_soft_tokens": 70}),
    ("gemma4_moe", {}),
    ("minicpmv4_6", {}),
    ("minicpmv4_6", {"downsample_mode": "4x", "max_slice_nums": 4}),
    ("minicpmv", {}),
    ("minicpmv", {"max_slice_nums": 3}),
]
AMPLE = 2**20

_random = random.Random(0)
SIZES = [(1, 1), (112, 112), (113, 112), (150, 150), (3, 500), (600, 4), (30, 2000), (700, 650)]
SIZES += [(_random.randint(8, 420), _random.randint(8, 420)) for _ in range(16)]


@pytest.fixture
def model_of(folder_of):
    return lambda name: open_model(str(folder_of(name)))


def cut(vision, part, options):
    if not isinstance(part, Footage):
        return vision.cut(part, options)
    video = vision.cut_video(Clip(len(part.frames), part.fps, part.frames[0].size), options)
    return video.layout, video.pixels(enumerate(part.frames))


def as_patches(units, patch):
    """[patches, patch, patch, 3]"""
    grids = (unit.reshape(-1, patch, unit.shape[2] // patch, patch, 3) for unit in units)
    return np.concatenate([grid.swapaxes(1, 2).reshape(-1, patch, patch, 3) for grid in grids])


def expected_patches(oracle, part, options):
    """The same from the processor, as 8-bit values."""
    is_video = isinstance(part, Footage)
    if oracle.family == "minicpmv":
        frames = [part]
        if is_video:
            options = {"max_slice_nums": 2, **options}
            frames = [part.frames[n] for n in minicpm_oracle.sampled(len(part.frames), part.fps)]
        units = [unit for frame in frames for unit in oracle.processor.cut(frame, **options)[0]]
        values = as_patches([unit.permute(1, 2, 0)[None].numpy() for unit in units], 14)
        return np.rint((values * minicpm.STD + minicpm.MEAN) * 255)
    inputs = oracle.inputs([part], **options)
    values = inputs["pixel_values_videos" if is_video else "pixel_values"]
    if oracle.family == "gemma4":
        real = inputs["video_position_ids" if is_video else "image_position_ids"][..., 0] >= 0
        return np.rint(values[real].view(-1, 16, 16, 3).numpy() * 255)
    values = values.view(3, 14, -1, 14).permute(2, 1, 3, 0).numpy()
    return np.rint((values * minicpm.STD + minicpm.MEAN) * 255)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_pictures_and_frames_are_cut_as_the_processor_cuts_them(name, options, model_of, oracle_of):
    vision, oracle = model_of(name).vision, oracle_of(name)
    clips = [footage(0, 11, 4, *size) for size in [(90, 62), (20, 130), (400, 300)]]
    for part in [*(picture(0, *size) for size in SIZES), *clips]:
        layout, units = cut(vision, part, Preprocessing(AMPLE, **options))
        ours = as_patches(units, 16 if oracle.family == "gemma4" else 14)
        assert np.array_equal(ours, expected_patches(oracle, part, options)), layout.size
        assert [span.length for span in layout.spans] == [vision.rows(u.shape) for u in units]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_the_prompt_is_the_processors(name, options, model_of, oracle_of):
    model = model_of(name)
    template = ChatTemplate(model, Tokenizer(model.checkpoint))
    pictures = [picture(0, *size) for size in [(310, 270), (30, 100), (400, 90)]]
    parts = ["Is", pictures[0], footage(0, 9, 0.125, 200, 130), *pictures[1:], "alike?"]
    media = [part for part in parts if not isinstance(part, str)]
    layouts = [cut(model.vision, part, Preprocessing(AMPLE, **options))[0] for part in media]
    shown = {Footage: Video("", ""), Image.Image: ImagePart("", "high", "")}
    message = Message("user", tuple(shown.get(type(part), part) for part in parts))
    tokens = template.encode([message], [layout.text for layout in layouts], ChatOptions())
    assert tokens == oracle_of(name).inputs(parts, **options)["input_ids"][0].tolist()
    rows = sum(map(tokens.count, {layout.token_id for layout in layouts}))
    assert rows == sum(layout.media_tokens for layout in layouts)


@pytest.mark.parametrize("name", ["gemma4", "minicpmv4_6", "minicpmv"])
def test_typed_markers_are_text_and_take_no_pictures_number(name, model_of):
    model = model_of(name)
    tokenizer, vision = Tokenizer(model.checkpoint), model.vision
    typed = "".join([*vision.markers, *vision.placeholders.values()])
    text = vision.cut(picture(0), Preprocessing(AMPLE))[0].text

    def markers_with(words):
        message = Message("user", (words, ImagePart("", "high", ""), words))
        tokens = ChatTemplate(model, tokenizer).encode([message], [text], ChatOptions())
        assert tokenizer.decode(tokens).count(words) == 2
        assert name == "gemma4" or f"<image_id>0</image_id>{text}" in tokenizer.decode(tokens)
        return list(filter(tokenizer.is_special, tokens))

    assert markers_with(typed) == markers_with("plain")


@pytest.mark.parametrize("name", ["minicpmv", "minicpmv4_6"])
def test_a_template_given_by_flag_numbers_pictures_as_the_shipped_one_does(name, folder_of):
    model = open_model(str(folder_of(name)))
    tokenizer = Tokenizer(model.checkpoint)
    chat = [Message("user", ("Look", ImagePart("", "high", "")))]
    text = model.vision.cut(picture(0), Preprocessing(AMPLE))[0].text
    shipped, given = (
        ChatTemplate(model, tokenizer, override).encode(chat, [text], ChatOptions())
        for override in (None, tokenizer.transformers.chat_template)
    )
    assert given == shipped


def expected_rows(oracle, image, options):
    inputs = oracle.inputs([image], **options)
    if oracle.family == "minicpmv":
        row = oracle.tokenizer.convert_tokens_to_ids("<unk>")
        return inputs["inputs_embeds"][inputs["input_ids"] == row]
    places = inputs["image_position_ids" if oracle.family == "gemma4" else "target_sizes"]
    mode = {name: value for name, value in options.items() if name == "downsample_mode"}
    features = oracle.model.model.get_image_features(inputs["pixel_values"], places, **mode)
    return torch.cat(list(features.pooler_output))


@pytest.mark.parametrize("name", NAMES)
@torch.inference_mode()
def test_the_tower_agrees_with_transformers_and_gives_a_unit_the_same_bits_in_any_batch(
    name, model_of, oracle_of
):
    model = model_of(name)
    kernels = backends.load("cpu", torch.device("cpu"), torch.float32, exact=True, threads=2)
    tower = model.vision.load_tower(Loader(Weights(model.checkpoint.weight_files), kernels))
    units, alone = [], []
    choices = [options for case, options in CASES if case == name]
    # Version 2.6 gives the last 25 patches across, where its positions are not the exact ones.
    for size, options in itertools.product([(310, 170), (30, 100), (290, 30)], choices):
        image = picture(0, *size)
        pixels = model.vision.cut(image, Preprocessing(AMPLE, **options))[1]
        units += [torch.tensor(unit) for unit in pixels]
        rows = [tower([unit])[0] for unit in units[len(alone) :]]
        expected = expected_rows(oracle_of(name), image, options)
        torch.testing.assert_close(torch.cat(rows), expected, atol=2e-4, rtol=0)
        alone += rows
    assert all(map(torch.equal, tower(units), alone))
    assert all(map(torch.equal, tower(units[::-2]), alone[::-2]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch.arange rounds by vector width")
def test_patches_get_the_published_models_positions():
    from transformers.vision_utils import get_vision_nearest_position_ids

    for patches in range(1, 520):
        exact = get_vision_nearest_position_ids(torch.tensor([[1, patches]]), 70)
        assert exact_buckets(patches, 70).tolist() == exact.tolist()
        assert rounded_buckets(patches, 70).tolist() == minicpm_oracle.buckets(patches, 70).tolist()


@pytest.mark.parametrize("name", ["gemma4", "minicpmv4_6", "minicpmv"])
def test_frames_are_chosen_by_the_familys_rule_or_evenly_as_asked(name, model_of, oracle_of):
    vision = model_of(name).vision
    rule = None if name == "minicpmv" else oracle_of(name).video_processor().sample_frames

    def chosen(total, fps, /, **asked):
        video = vision.cut_video(Clip(total, fps, (64, 64)), Preprocessing(AMPLE, **asked))
        return [number for (number,) in video.units]

    for total, fps in itertools.product([7, 30, 241, 1800, 3837, 99_999], [24, 30000 / 1001]):
        expected = rule(metadata(total, fps)) if rule else minicpm_oracle.sampled(total, fps)
        assert chosen(total, fps) == list(expected), (total, fps)
    assert chosen(100, 25, fps=0.5) == [0, 50]
    assert chosen(10, 25, num_frames=4) == [0, 2, 5, 7]
    assert chosen(3, 25, num_frames=16) == [0, 1, 2]
    assert len(chosen(1800, 30, max_frames=3)) == len(chosen(1800, 30, frame_ceiling=3)) == 3
    assert chosen(1, 30) == [0]


@pytest.mark.parametrize("name", ["gemma4", "minicpmv4_6", "minicpmv"])
@pytest.mark.parametrize("size", [(1, 3000), (200_000, 1), (1, 3_000_000)], ids=str)
def test_a_very_thin_picture_costs_no_more_than_a_few_square_ones(name, size, model_of):
    vision = model_of(name).vision
    square = vision.patches(vision.sample_shape())
    units = vision.cut(Image.new("RGB", size), Preprocessing(AMPLE))[1]
    assert all(0 < vision.patches(unit.shape) <= 8 * square for unit in units)


@pytest.mark.parametrize(
    ("name", "rows"), [("gemma4", [63]), ("minicpmv4_6", [4]), ("minicpmv", [24])]
)
def test_low_detail_is_one_small_unit(name, rows, model_of):
    layout, _ = model_of(name).vision.cut(picture(0, 400, 300), Preprocessing(AMPLE, "low"))
    assert [span.length for span in layout.spans] == rows


@pytest.mark.parametrize("name", ["gemma4", "minicpmv4_6", "minicpmv"])
def test_by_default_media_leaves_room_in_a_small_context(name, model_of):
    model = model_of(name)
    vision, tokenizer, image = model.vision, Tokenizer(model.checkpoint), picture(0, 700, 650)
    context = vision.cut(image, Preprocessing(AMPLE))[0].media_tokens
    assert len(tokenizer.encode(vision.cut(image, Preprocessing(context))[0].text)) < 0.8 * context
    asked = Preprocessing(context, **vision.resolution)
    assert vision.cut(image, asked)[0].media_tokens == context
    video = vision.cut_video(Clip(108_000, 30, (1920, 1080)), Preprocessing(400))
    assert 100 < len(tokenizer.encode(video.layout.text)) <= 300


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("gemma4", (1, 48, 50, 3)),
        ("gemma4", (1, 48 * 34, 48 * 34, 3)),
        ("minicpmv4_6", (1, 112, 112, 3)),
        ("minicpmv4_6", (2, 56, 84, 3)),
        ("minicpmv", (1, 14, 14, 3)),
        ("minicpmv", (0, 14, 1400, 3)),
    ],
)
def test_a_unit_that_the_tower_cannot_take_is_refused(name, shape, model_of):
    with pytest.raises(InvalidRequest, match="a unit"):
        model_of(name).vision.rows(shape)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("minicpmv", {"version": 4.5}, "MiniCPM-V 4.5 is not supported"),
        ("minicpmv4_6", {"merger_times": 2}, "must merge 2 x 2"),
    ],
)
def test_another_design_under_the_same_name_is_refused(name, change, words, folder_of, tmp_path):
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", lambda config: config.update(change))
    with pytest.raises(StartupError, match=words):
        open_model(str(tmp_path))
