"""Nothing is computed twice, and reuse never shows in the output."""

import secrets

import numpy as np
import pytest
from PIL import Image

from tests.gateway.media.server import FileServer
from tests.support.client import eventually
from tests.support.requests import chat, completion, file_of, image_part, letters, picture

UNITS = 9  # of a `picture`
TILE = 48


@pytest.fixture
def checked(fleet, cold):
    """Asks, compares with the reference, and returns the reply and what the workers did."""

    def ask(body, through=None):
        client = through or fleet
        with client.counting() as work:
            reply = client.ask(body)
        assert reply.bits == cold(body).bits
        assert reply.encoded == work["encoded_units"]
        return reply, work

    return ask


def with_a_change(image, x, y):
    pixels = np.array(image)
    pixels[y : y + 8, x : x + 8] ^= 0xFF
    return Image.fromarray(pixels)


def test_a_new_prompt_crosses_processes_but_is_no_hit_until_it_is_sent_again(checked):
    body = chat(picture(1), "Describe the image.")
    first, work = checked(body)
    tokens = first.usage["prompt_tokens"]
    assert first.cached == 0
    assert work["encoded_units"] == work["served_units"] == work["pulled_units"] == UNITS
    assert work["pulled_blocks"] == work["served_blocks"] == -(-(tokens - 1) // 16)
    assert work["computed_tokens"] == tokens + 7

    second, work = checked(body)
    assert second.cached == tokens - 1
    assert (second.stats["units_encoded"], second.stats["units_reused"]) == (0, UNITS)
    assert work["computed_tokens"] == 8


def test_a_new_question_on_a_seen_picture_goes_straight_to_decode(fleet, checked):
    checked(chat(picture(1), "Describe the image."))
    with fleet.counting("prefill") as prefill, fleet.counting("encoder") as encoder:
        reply, work = checked(chat(picture(1), "And what colour is it?"))
    assert not prefill
    assert not encoder
    assert work["computed_tokens"] == reply.usage["prompt_tokens"] - reply.cached + 7 < 40


def test_a_seen_picture_behind_other_text_is_transferred_but_not_encoded(checked):
    checked(chat(picture(1), "Describe the image."))
    _, work = checked(chat("Look here:", picture(1), "Describe the image."))
    assert (work["encoded_units"], work["pulled_units"]) == (0, UNITS)


def test_only_the_changed_tile_and_the_overview_are_encoded(checked):
    checked(chat(picture(1), "What changed?"))
    _, work = checked(chat(with_a_change(picture(1), 2 * TILE + 20, TILE + 20), "What changed?"))
    assert work["encoded_units"] == 2
    assert work["pulled_units"] == 3  # KV covers the six tiles before the changed one


def test_equal_tiles_are_encoded_once(checked):
    tiled = Image.fromarray(np.tile(np.array(picture(1, TILE, TILE)), (2, 4, 1)))
    reply, work = checked(chat(tiled, "What is this?"))
    assert work["encoded_units"] == work["pulled_units"] == 2
    assert reply.stats["units_reused"] == UNITS - 2


def test_equal_pixels_in_another_file_are_not_encoded_again(checked):
    checked(chat("One", file_of(picture(1), "PNG"), "?"))
    assert checked(chat("Two", file_of(picture(1), "BMP"), "?"))[0].encoded == 0


def test_one_buffer_in_two_shapes_and_two_palettes_share_nothing(checked):
    buffer = picture(1, 40, 160).tobytes()
    indexed = picture(2).quantize(16)
    recoloured = indexed.copy()
    recoloured.putpalette(indexed.getpalette()[::-1])
    images = [Image.frombytes("RGB", size, buffer) for size in ((40, 160), (160, 40))]
    for image in (*images, indexed, recoloured):
        reply, _ = checked(chat(image, "What is this?"))
        assert reply.stats["units_reused"] == 0


def test_the_same_file_at_another_detail_has_its_own_answer(checked):
    replies = [checked(chat(image_part(picture(1, 150, 80), d), "?"))[0] for d in ("high", "low")]
    assert replies[1].usage["prompt_tokens"] < replies[0].usage["prompt_tokens"]


def test_a_url_means_its_current_content(fleet, cold):
    with FileServer() as server:
        for path, seed in (("/a.png", 1), ("/a.png", 2), ("/A.png", 3), ("/a.png", 1)):
            url = server.add(path, file_of(picture(seed)))
            assert fleet.ask(chat(image_part(url), "?")).bits == cold(chat(picture(seed), "?")).bits


def test_a_salt_separates_every_tier(new_fleet, checked, tmp_path):
    fleet = new_fleet(cache_dir=tmp_path)

    def ask(salt, *text):
        return checked(chat(*text, picture(1), "What is this?", cache_salt=salt), fleet)

    for salt in "AB":
        reply, _ = ask(salt)
        assert (reply.cached, reply.encoded) == (0, UNITS)
    reply, _ = ask("A")
    assert reply.cached == reply.usage["prompt_tokens"] - 1
    assert ask("A", "Behind text")[1]["memory_units"] == UNITS

    eventually(lambda: len(list(tmp_path.rglob("*.safetensors"))) == 2 * UNITS)
    fleet.admit(fleet.one("e").restart())
    assert ask("C")[0].encoded == UNITS
    assert ask("A", "Behind more text")[1]["loaded_units"] == UNITS


def test_a_picture_twice_in_a_request_is_encoded_once_though_the_cache_is_full(new_fleet, checked):
    fleet = new_fleet("p/d", max_num_batched_tokens=5)
    fleet.add("e", embedding_cache_bytes=2 * 9 * 72 * 4)
    checked(chat(picture(0), "Fill the cache"), fleet)
    reply, _ = checked(chat(picture(1), "then", picture(2), "then", picture(1), "?"), fleet)
    assert reply.encoded == 2 * UNITS


def test_a_picture_gives_the_reference_at_every_offset_in_a_chunk(new_fleet, checked):
    fleet = new_fleet(max_num_batched_tokens=16)
    image = image_part(picture(1), "low")
    lengths = {
        checked(chat("1" * n, image, "?"), fleet)[0].usage["prompt_tokens"] for n in range(18)
    }
    assert len(lengths) == 18


def test_a_prefix_hit_needs_only_the_units_past_it_after_embeddings_were_evicted(
    new_fleet, checked
):
    fleet = new_fleet("p/d")
    fleet.add("e", embedding_cache_bytes=9 * 72 * 4)
    checked(chat(picture(1), "Describe the image."), fleet)
    checked(chat(picture(2), "Evict it."), fleet)

    covered, _ = checked(chat(picture(1), letters(0, 200)), fleet)
    assert covered.encoded == 0
    inside, _ = checked(
        chat(with_a_change(picture(1), 20, TILE + 20), "Describe the image."), fleet
    )
    assert inside.encoded == UNITS - 4


def test_a_prefix_hit_may_end_inside_a_tile(new_fleet, new_gate, checked):
    gate = new_gate()
    fleet = new_fleet("p/d", hooks={"p": gate}, max_num_batched_tokens=16)
    fleet.add("e", embedding_cache_bytes=9 * 72 * 4)
    body = chat("1234", picture(1), "Describe the image.")
    gate.shut()
    with fleet.open_request(body):
        eventually(lambda: fleet.counters("prefill")["pulled_units"] == UNITS)
        gate.allow(2)  # the text before the first tile, and 16 tokens more
        eventually(gate.is_holding)
    eventually(lambda: fleet.load("running") == 0)
    gate.open()
    fleet.assert_drains()

    reply, work = checked(body, fleet)
    first_tile = 4 + fleet.ask(completion("<|im_start|>User: ")).usage["prompt_tokens"] + 2
    whole_tiles, rest = divmod(reply.cached - first_tile, 11)
    assert 0 < rest < 9
    assert work["pulled_units"] == UNITS - whole_tiles


def test_simultaneous_requests_through_two_gateways_share_one_encode(
    new_fleet, new_gate, background, cold
):
    gate = new_gate().shut()
    fleet = new_fleet("e/e/p/d", hooks={"e": gate})
    gateways = [fleet, fleet.add_gateway()]
    bodies = [chat(f"Question {i}", picture(1), "?") for i in range(6)]
    replies = [background(gateways[i % 2].ask, body) for i, body in enumerate(bodies)]
    eventually(lambda: fleet.load("queued_units") == 6 * UNITS)
    gate.open()
    assert [reply.result().bits for reply in replies] == [cold(body).bits for body in bodies]
    assert fleet.counters()["encoded_units"] == sum(r.result().encoded for r in replies) == UNITS


def test_three_choices_cost_one_encode_and_one_prefill(checked):
    reply, work = checked(chat(picture(1), "Describe.", n=3, temperature=1, seed=1))
    assert work["encoded_units"] == UNITS
    assert work["computed_tokens"] == reply.usage["prompt_tokens"] - 1 + 3 * 8
    assert reply.cached == 0


def test_a_reset_empties_every_tier(new_fleet, checked, tmp_path):
    fleet = new_fleet(cache_dir=tmp_path)
    (tmp_path / "notes.txt").write_text("not ours")
    body = chat(picture(1), secrets.token_hex(20))
    checked(body, fleet)
    eventually(lambda: fleet.redis.client.keys("epd:1:k:*"))

    fleet.reset()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    eventually(lambda: not fleet.redis.client.keys("epd:1:k:*"))
    reply, _ = checked(body, fleet)
    assert (reply.cached, reply.encoded) == (0, UNITS)


def test_a_reply_reports_its_time_in_each_stage(fleet):
    seconds = fleet.ask(chat(picture(1), "Describe the image.")).stats["seconds"]
    assert list(seconds) == ["plan", "queue", "encode", "prefill", "transfer", "decode"]
    assert all(time > 0 for time in seconds.values())
    again = fleet.ask(chat(picture(1), "Describe the image.")).stats["seconds"]
    assert again["encode"] == again["prefill"] == again["transfer"] == 0
