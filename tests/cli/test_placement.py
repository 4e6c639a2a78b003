from collections import Counter

import pytest

from epd.errors import StartupError
from epd.memory import Footprint
from epd_cli.placement import DeviceMemory, place
from epd_cli.settings import ServeSettings

GIB = 1 << 30

# Qwen2.5-VL-7B in bfloat16.
SEVEN_B = Footprint(
    vision_bytes=1_350_000_000,
    language_bytes=15_230_000_000,
    kv_bytes_per_token=57_344,
    runtime_bytes=2 * GIB,
)


def cards(*gibibytes):
    return [
        DeviceMemory(f"cuda:{i}", size * GIB, int(size * GIB * 0.9))
        for i, size in enumerate(gibibytes)
    ]


def placed(on, footprint=SEVEN_B, max_len=32768, may_shorten=False, **layout):
    return place(ServeSettings(**layout), footprint, on, max_len, may_shorten=may_shorten)


def test_workers_on_one_large_card_divide_its_share_and_decode_gets_most():
    placement = placed(cards(80))
    shares = {worker.roles.initials: worker.memory_share for worker in placement.workers}
    assert placement.note is None
    assert shares["d"] > shares["p"] > shares["e"]
    assert sum(shares.values()) == pytest.approx(0.9)


def test_workers_spread_over_the_cards():
    workers = placed(cards(80, 80, 80, 80), decodes=2).workers
    assert sorted(worker.device for worker in workers) == [f"cuda:{index}" for index in range(4)]
    workers = placed(cards(24, 24)).workers
    assert len({worker.device for worker in workers if worker.roles.initials != "e"}) == 2


@pytest.mark.parametrize(("size", "topology"), [(24, "e/pd"), (22, "epd")])
def test_a_card_that_cannot_hold_two_language_models_gets_one(size, topology):
    placement = placed(cards(size))
    assert sorted(worker.roles.initials for worker in placement.workers) == topology.split("/")
    assert placement.note.startswith("e/p/d needs about 39.13 GiB and does not fit")
    assert placement.note.endswith(f"using --topology {topology}")


def test_the_context_is_shortened_only_if_the_user_left_it_open():
    placement = placed(cards(24), max_len=128_000, may_shorten=True)
    assert placement.max_len == 65536
    assert placement.note.endswith("--topology epd --max-model-len 65536")
    with pytest.raises(StartupError, match="nor does any other topology"):
        placed(cards(24), max_len=128_000)


def test_a_named_topology_is_tried_even_if_it_seems_too_large():
    placement = placed(cards(24), topology="e/p/d")
    assert len(placement.workers) == 3
    assert placement.note.endswith("trying anyway")


@pytest.mark.parametrize(
    ("topology", "vision_bytes", "workers"),
    [
        ("e/p/d", 1, {"e": 3, "p": 1, "d": 2}),
        ("e/pd", 1, {"e": 3, "pd": 2}),
        ("ep/d", 1, {"ep": 3, "d": 2}),
        ("epd", 1, {"epd": 3}),
        ("ep/d", 0, {"p": 1, "d": 2}),
        ("e/pd", 0, {"pd": 2}),
    ],
)
def test_counts_follow_the_roles(topology, vision_bytes, workers):
    footprint = Footprint(vision_bytes, 1, 1, 1)
    placement = placed(cards(8), footprint, topology=topology, encoders=3, decodes=2)
    assert Counter(worker.roles.initials for worker in placement.workers) == workers
