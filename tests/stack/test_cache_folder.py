"""Embeddings that outlive an encoder."""

import shutil

from tests.support import checkpoints
from tests.support.client import eventually
from tests.support.requests import chat, picture

UNITS = 9


def files_in(folder, count):
    return eventually(
        lambda: len(files := sorted(folder.rglob("*.safetensors"))) == count and files
    )


def test_emptying_the_folder_never_brings_another_pictures_answer(new_fleet, cold, tmp_path):
    fleet = new_fleet(cache_dir=tmp_path / "cache", enable_prefix_caching=False)
    first, second = (chat(picture(seed), "What is in this picture?") for seed in (1, 2))
    for body in (first, second):
        assert fleet.ask(body).bits == cold(body).bits
    files_in(tmp_path, 2 * UNITS)
    shutil.rmtree(tmp_path / "cache")
    assert fleet.ask(second).bits == cold(second).bits
    fleet.admit(fleet.one("e").restart())
    reply = fleet.ask(second)
    assert (reply.bits, reply.encoded) == (cold(second).bits, UNITS)


def test_a_second_encoder_and_a_restarted_one_load_what_the_first_wrote(new_fleet, cold, tmp_path):
    fleet = new_fleet(cache_dir=tmp_path, enable_prefix_caching=False)
    body = chat(picture(1), "What is in this picture?")
    fleet.ask(body)
    files_in(tmp_path, UNITS)
    second = fleet.add("e")
    fleet.one("e").kill()

    for _ in ("second", "restarted"):
        assert fleet.ask(body).bits == cold(body).bits
        counters = fleet.counters("encoder")
        assert (counters["encoded_units"], counters["loaded_units"]) == (0, UNITS)
        fleet.admit(second.restart())


def test_damaged_files_are_misses_and_are_mended(new_fleet, cold, tmp_path):
    fleet = new_fleet(cache_dir=tmp_path, enable_prefix_caching=False)
    body = chat(picture(1), "What is in this picture?")
    fleet.ask(body)
    files = files_in(tmp_path, UNITS)
    originals = [path.read_bytes() for path in files]
    flipped = bytearray(originals[1])
    flipped[-100] ^= 1
    for path, damage in zip(files, (originals[0][:-50], flipped, b"", originals[4]), strict=False):
        path.write_bytes(damage)
    fleet.admit(fleet.one("e").restart())

    reply = fleet.ask(body)
    assert (reply.bits, reply.encoded) == (cold(body).bits, 4)
    eventually(lambda: [path.read_bytes() for path in files] == originals)


def test_a_folder_that_cannot_be_written_costs_one_warning(new_fleet, cold, tmp_path):
    (tmp_path / "file").touch()
    fleet = new_fleet(cache_dir=tmp_path / "file" / "cache")
    body = chat(picture(1), "What is in this picture?")
    assert fleet.ask(body).bits == cold(body).bits
    fleet.reset()
    assert fleet.one("e").log().count("Cannot write to --cache-dir") == 1


def test_new_weights_under_the_old_name_hit_nothing(new_fleet, tiny_vlm, cold, tmp_path):
    model = shutil.copytree(tiny_vlm, tmp_path / "model")
    fleet = new_fleet(model=model, cache_dir=tmp_path / "cache")
    body = chat(picture(1), "What is in this picture?")
    assert fleet.ask(body).bits == cold(body).bits
    files_in(tmp_path / "cache", UNITS)
    fleet.await_index()

    weights = model / "model.safetensors"
    retrained = checkpoints.idefics3(tmp_path / "retrained", seed=1) / weights.name
    shutil.copystat(weights, retrained)
    shutil.copy2(retrained, weights)  # the same name, size, inode and modification time
    fleet.admit(*(fleet.one(kind).restart() for kind in "epd"))

    reply = fleet.ask(body)
    assert (reply.cached, reply.encoded) == (0, UNITS)
    assert reply.bits == fleet.cold(body).bits != cold(body).bits
