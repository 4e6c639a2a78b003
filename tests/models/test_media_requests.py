"""Reuse, resolution control and limits, through the services."""

import json
import random
import shutil
from fractions import Fraction
from functools import partial

import pytest

from tests.support import minicpm
from tests.support.checkpoints import edit_json
from tests.support.client import eventually
from tests.support.clips import (
    Footage,
    body_of,
    footage,
    frame_list_url,
    recording,
    video_file,
    video_part,
)
from tests.support.oracle import Oracle
from tests.support.quantised import TWIN, quantise
from tests.support.requests import chat, file_of, image_part, letters, picture
from tests.support.stack import Fleet

MAX_PIXELS = 28 * 28 * 60


@pytest.fixture(scope="module")
def qwen(folder_of):
    flags = {
        "mm_processor_kwargs": json.dumps({"max_pixels": MAX_PIXELS}),
        "limit_mm_per_prompt": '{"video": 2}',
        "max_video_frames": 80,
    }
    fleet = Fleet(folder_of("qwen2_5_vl"))
    with fleet.with_workers("e/e/p/d", cache_dir=fleet.folder / "embeddings", **flags):
        yield fleet


@pytest.fixture(scope="module")
def onevision(folder_of):
    with Fleet(folder_of("llava_onevision")).with_workers("e/p/d") as fleet:
        yield fleet


def area(least, most):
    return {"size": {"shortest_edge": least, "longest_edge": most}}


def test_another_picture_of_the_same_size_never_gets_the_first_ones_answer(qwen):
    first, second = (chat(picture(seed), "What is in this picture?") for seed in (100, 101))
    expected = [qwen.cold(body).bits for body in (first, second)]
    assert expected[0] != expected[1]
    assert [qwen.ask(body).bits for body in (first, second)] == expected
    shutil.rmtree(qwen.folder / "embeddings")
    assert qwen.ask(second).bits == expected[1]
    qwen.reset()
    assert qwen.ask(second).bits == expected[1]


def test_one_picture_under_other_pixel_limits_matches_each_reference(qwen, oracle_of):
    parts, sizes = [picture(5, 400, 300), "Where?"], []
    for kwargs, reference in [
        ({}, area(3136, MAX_PIXELS)),
        ({"max_pixels": 10000}, area(3136, 10000)),
        (area(100, 2000), area(100, 2000)),
    ]:
        body = body_of(parts, mm_processor_kwargs=kwargs)
        reply = qwen.ask(body)
        oracle_of("qwen2_5_vl").assert_agrees(reply, parts, **reference)
        assert reply.bits == qwen.cold(body).bits
        sizes += [(size["width"], size["height"]) for size in reply.stats["media_sizes"]]
    assert sizes == [(224, 168), (112, 84), (28, 28)]


def test_one_video_at_other_frame_rates_matches_each_reference(qwen, oracle_of):
    parts, lengths = [footage(3, 24), "What happens?"], set()
    for options, sampling in [
        ({}, {"fps": 2}),
        ({"mm_processor_kwargs": {"fps": 0.7}}, {"fps": 0.7}),
        ({"media_io_kwargs": {"video": {"num_frames": 20}}}, {"num_frames": 20}),
        ({"mm_processor_kwargs": {"fps": 3, "max_frames": 6}}, {"fps": 3, "max_frames": 6}),
    ]:
        reply = qwen.ask(body_of(parts, **options))
        oracle_of("qwen2_5_vl").assert_agrees(reply, parts, sampling=sampling)
        assert reply.bits == qwen.cold(body_of(parts, **options)).bits
        lengths.add(reply.usage["prompt_tokens"])
    assert len(lengths) == 4


def test_positions_that_count_seconds_may_pass_the_context_length(qwen, oracle_of):
    parts = [footage(4, frames=4, fps=Fraction(1, 600)), "Forty minutes in four frames"]
    reply = qwen.ask(body_of(parts))
    assert reply.usage["prompt_tokens"] < 100
    oracle_of("qwen2_5_vl").assert_agrees(reply, parts)


def test_frames_spread_over_encoders_and_a_still_scene_is_encoded_once(qwen):
    def work():
        return [worker["counters"].get("encoded_units", 0) for worker in qwen.workers("encoder")]

    before = work()
    assert qwen.ask(body_of([footage(5, 64, 2)])).encoded == 32
    assert all(now > then for now, then in zip(work(), before, strict=True))
    assert qwen.ask(body_of(["Again", footage(5, 64, 2)])).encoded == 0
    assert qwen.ask(body_of([Footage([picture(6)] * 40)])).encoded == 1


def count_cuts(log):
    from epd_gateway.media.units import UnitCutter

    cut = UnitCutter._cut

    def counted(*arguments):
        with log.open("a") as file:
            file.write(".")
        return cut(*arguments)

    UnitCutter._cut = counted


def test_clips_that_take_turns_past_the_pixel_cache_are_each_decoded_at_most_twice(
    new_fleet, folder_of, new_gate, background, tmp_path
):
    gate, cuts = new_gate().shut(), tmp_path / "cuts"
    hooks = {"e": gate, "gateway": partial(count_cuts, cuts)}
    flags = {"pixel_cache_bytes": 0, "max_batched_patches": 1}
    fleet = new_fleet("e/pd", folder_of("qwen2_5_vl"), hooks=hooks, **flags)
    replies = []
    for seed, frames in enumerate((40, 36)):  # the encoder alternates: the older, the smaller
        replies.append(background(fleet.ask, body_of([footage(seed, frames, 2)], max_tokens=2)))
        eventually(lambda n=20 + 18 * seed: fleet.load("queued_units") == n)
    gate.open()
    assert [reply.result().encoded for reply in replies] == [20, 18]
    assert len(cuts.read_text()) <= 2 * 2


def test_the_servers_frame_limit_also_holds_for_the_default(qwen):
    assert qwen.ask(body_of([footage(7, 100, 1, 32, 32)])).encoded == 80 // 2


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"max_pixels": MAX_PIXELS + 1}, "max_pixels", "--mm-processor-kwargs"),
        ({"min_pixels": MAX_PIXELS + 1}, "min_pixels", "--mm-processor-kwargs"),
        ({"min_pixels": 900, "max_pixels": 800}, "min_pixels", "more than max_pixels"),
        ({"size": {"longest_edge": 10**9}}, "size.longest_edge", "limit"),
        ({"max_pixels": "many"}, "max_pixels", "positive integer"),
        ({"fps": 0}, "fps", "positive number"),
        ({"num_frames": 81}, "num_frames", "--max-video-frames"),
        ({"do_image_splitting": False}, "do_image_splitting", "takes min_pixels, max_pixels"),
    ],
)
def test_a_bad_processor_option_is_refused_by_name(qwen, options, param, words):
    error = qwen.refusal(chat(picture(0), "?", mm_processor_kwargs=options))
    assert error["param"] == f"mm_processor_kwargs.{param}"
    assert words in error["message"]


def test_bad_videos_are_refused_by_name_and_harm_nobody(qwen):
    clip = footage(8, 80, 2, 32, 28)
    assert "--limit-mm-per-prompt" in qwen.refusal(body_of([footage(8)] * 3))["message"]
    dense = {"min_pixels": MAX_PIXELS, "num_frames": 80}
    error = qwen.refusal(body_of([clip], mm_processor_kwargs=dense))
    assert "80 frames are" in error["message"] and "--max-model-len" in error["message"]
    error = qwen.refusal(chat("?", video_part(video_file(clip.frames[:4])[:3000])))
    assert error["param"] == "messages[0].content[1].video_url"
    error = qwen.refusal(chat("?", media_io_kwargs={"video": {"backend": "opencv"}}))
    assert error["param"] == "media_io_kwargs.video.backend"
    assert qwen.ask(body_of([footage(8), "and", footage(9)])).encoded == 6
    qwen.assert_drains()


def test_typed_media_markers_are_text(qwen):
    typed = "<|vision_start|><|image_pad|><|video_pad|>"
    body = chat(typed, picture(9), typed, return_token_ids=True)
    pad = json.loads((qwen.model / "config.json").read_text())["image_token_id"]
    assert qwen.post(body).json()["prompt_token_ids"].count(pad) == 7 * 3


def test_onevision_tiles_as_detail_and_max_tiles_say(onevision, folder_of, tmp_path):
    image = picture(10, 300, 280)
    shutil.copytree(folder_of("llava_onevision"), tmp_path, dirs_exist_ok=True)
    for name in ("config.json", "preprocessor_config.json"):
        grids = [[76, 76], [76, 152], [76, 228], [152, 76], [228, 76]]
        edit_json(tmp_path / name, lambda c, grids=grids: c.update(image_grid_pinpoints=grids))
    reply = onevision.ask(chat(image, "?", mm_processor_kwargs={"max_tiles": 3}))
    Oracle(tmp_path).assert_agrees(reply, [image, "?"])
    assert onevision.cold(chat(image_part(image, "low"), "?")).encoded == 1
    assert onevision.cold(chat(image, "?")).encoded == 17


def test_a_prefix_hit_spares_the_tiles_that_it_covers(onevision):
    """The overview comes first and shows every pixel, so one change is too faint to reach it."""
    image = picture(11, 76, 304)
    image.paste((90, 90, 90), (0, 270, 76, 304))
    edited = image.copy()
    edited.putpixel((40, 290), (91, 90, 90))
    assert edited.resize((76, 76)).tobytes() == image.resize((76, 76)).tobytes()
    onevision.ask(chat(image, "What is it?"))
    onevision.one("e").restart()
    onevision.admit(onevision.one("e"))

    for body, encoded in ((chat(image, letters(0, 100)), 0), (chat(edited, "What is it?"), 1)):
        reply = onevision.ask(body)
        assert (reply.encoded, reply.bits) == (encoded, onevision.cold(body).bits)


def test_500_requests_that_repeat_pictures_through_small_caches(onevision, new_fleet):
    fleet = new_fleet(
        model=onevision.model, embedding_cache_bytes=200_000, kv_cache_memory_bytes=1 << 20
    )
    choose, seeds = random.Random(0), [0]
    for fresh in range(1, 500):
        seeds.append(choose.choice(seeds[-40:]) if choose.random() < 0.3 else fresh)
    bodies = [
        chat(picture(seed, 60 + (seed % 5 == 0) * 60, 50), letters(index % 4, 5), max_tokens=2)
        for index, seed in enumerate(seeds)
    ]
    bodies[250] = body_of([footage(12, 5)], max_tokens=2)
    replies = [r for i in range(0, 500, 20) for r in fleet.ask_together(bodies[i : i + 20])]
    repeats = [index for index, seed in enumerate(seeds) if seed != index or index == 250]
    cold = onevision.ask_together([{**bodies[i], "cache_salt": str(i)} for i in repeats])
    assert [replies[index].bits for index in repeats] == [reply.bits for reply in cold]
    assert 0 < sum(replies[index].encoded for index in repeats) < sum(r.encoded for r in cold)
    fleet.assert_drains()


def test_smolvlm_tiles_as_the_request_says_and_takes_no_video(new_fleet, oracle_of, folder_of):
    fleet, parts = new_fleet("epd", folder_of("idefics3")), [picture(13, 200, 150), "?"]
    for kwargs in ({"size": {"longest_edge": 96}}, {"do_image_splitting": False}, {}):
        reply = fleet.ask(chat(*parts, mm_processor_kwargs=kwargs))
        oracle_of("idefics3").assert_agrees(reply, parts, **kwargs)
    assert "takes no video" in fleet.refusal(body_of([footage(0)]))["message"]


def test_the_same_pixels_at_two_token_sizes_are_two_units(new_fleet, folder_of, oracle_of):
    flag = '{"downsample_mode": "4x"}'
    fleet = new_fleet("epd", folder_of("minicpmv4_6"), mm_processor_kwargs=flag)
    parts = [picture(14, 112, 112), "?"]
    for mode in ("4x", "16x"):
        reply = fleet.ask(chat(*parts, mm_processor_kwargs={"downsample_mode": mode}))
        assert (reply.encoded, reply.stats["media_sizes"]) == (1, [{"width": 112, "height": 112}])
        oracle_of("minicpmv4_6").assert_agrees(reply, parts, downsample_mode=mode)


def test_bursts_of_sliced_pictures_in_fp8_give_the_cold_bits_and_leave_nothing(new_fleet, tmp_path):
    """Each burst is worth several times either cache, so whatever leaked would soon fill it."""
    folder = quantise(minicpm.minicpmv(tmp_path), "fp8_block")
    caches = {"embedding_cache_bytes": 24 * 24 * 256 * 4, "kv_cache_memory_bytes": 2 << 20}
    fleet = new_fleet(model=folder, max_model_len=512, **caches)
    images = [picture(seed, 70 + 6 * seed, 170 - 3 * seed) for seed in range(32)]
    bodies = [chat(image, "What is it?", max_tokens=4) for image in images]
    cold = [fleet.cold(body) for body in bodies]
    Oracle(folder / TWIN).assert_agrees(cold[-1], [images[-1], "What is it?"])
    assert len({str(reply.bits) for reply in cold}) == 32

    sizes = []
    for salt in "ab":
        burst = fleet.ask_together([{**body, "cache_salt": salt} for body in bodies])
        assert [(r.bits, r.encoded) for r in burst] == [(r.bits, r.encoded) for r in cold]
        fleet.assert_drains()
        sizes.append([service.rss() for service in fleet.services])
    assert fleet.counters()["largest_step_patches"] > 100  # which no one slice has
    assert max(last - first for first, last in zip(*sizes, strict=True)) < 24 << 20


def list_part(frames, **own):
    url = frame_list_url([file_of(frame) for frame in frames])
    return {"type": "video_url", "video_url": {"url": url}, **own}


def test_a_list_of_frames_is_a_clip_of_all_of_them(qwen):
    frames = footage(8, 6).frames
    for fps, options in ((1, {}), (4, {"media_io_kwargs": {"video": {"fps": 4}}})):
        whole = body_of([Footage(frames, fps)], mm_processor_kwargs={"num_frames": 6})
        assert qwen.ask(body_of([list_part(frames)], **options)).bits == qwen.cold(whole).bits
    filled = qwen.ask(body_of([list_part(frames[:5] + frames[4:5])]))
    assert qwen.ask(body_of([list_part(frames[:5])])).bits == filled.bits


def test_a_held_frame_is_seen_as_if_it_were_repeated(qwen):
    frames = footage(9, 11).frames
    held = video_part(recording(frames, [0.2] * 5 + [4] + [0.2] * 5))
    repeated = Footage(frames[:5] + frames[5:6] * 20 + frames[6:], 5)
    assert qwen.ask(body_of([held])).bits == qwen.cold(body_of([repeated])).bits


def test_vllms_words_for_the_default_sampling_change_nothing(qwen):
    parts = [footage(10, 24)]
    options = {
        "media_io_kwargs": {"video": {"num_frames": -1}},
        "mm_processor_kwargs": {"do_sample_frames": True},
    }
    assert qwen.ask(body_of(parts, **options)).bits == qwen.cold(body_of(parts)).bits


def test_max_pixels_on_a_part_sizes_that_picture_alone(qwen):
    image = picture(11, 400, 300)
    small = image_part(image) | {"max_pixels": 10000}
    sizes = qwen.ask(body_of([small, image])).stats["media_sizes"]
    assert [(size["width"], size["height"]) for size in sizes] == [(112, 84), (224, 168)]
    for_all = body_of([image], mm_processor_kwargs={"max_pixels": 10000})
    assert qwen.ask(body_of([small])).bits == qwen.cold(for_all).bits
    assert "total_pixels" in qwen.refusal(body_of([small | {"total_pixels": 9}]))["message"]
