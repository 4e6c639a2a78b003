from collections import Counter
from dataclasses import replace

import pytest

from epd.errors import StartupError
from epd.host import memory_bytes
from epd.memory import Footprint
from epd.roles import Roles
from epd.settings import EngineSettings
from epd_cli.machine import check_host_caches
from epd_cli.placement import DeviceMemory, fitting_length, place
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


def host(gibibytes):
    return [replace(*cards(gibibytes), device="cpu")]


def placed(on, footprint=SEVEN_B, max_len=32768, may_shorten=False, **layout):
    return place(ServeSettings(**layout), footprint, on, max_len, may_shorten=may_shorten)


@pytest.mark.parametrize(("vision_bytes", "roles"), [(1, "epd"), (0, "pd")])
def test_one_card_gets_one_process_and_the_user_is_told_why(vision_bytes, roles):
    placement = placed(cards(80), replace(SEVEN_B, vision_bytes=vision_bytes))
    ((worker,), (note,)) = placement.workers, placement.notes
    assert (worker.roles.initials, worker.memory_share) == (roles, pytest.approx(0.9))
    assert note.startswith("One GPU: using --topology epd") and "take turns on the card" in note


@pytest.mark.parametrize(
    ("devices", "layout", "workers"),
    [(cards(80), {"encoders": 2}, "deep"), (cards(80, 80), {}, "dep"), (host(80), {}, "dep")],
)
def test_roles_keep_their_own_processes_on_a_cpu_on_two_cards_or_if_counted(
    devices, layout, workers
):
    placement = placed(devices, **layout)
    assert sorted(worker.roles.initials for worker in placement.workers) == list(workers)
    assert not placement.notes


def test_workers_on_one_large_card_divide_its_share_and_decode_gets_most():
    placement = placed(cards(80), topology="e/p/d")
    shares = {worker.roles.initials: worker.memory_share for worker in placement.workers}
    assert not placement.notes
    assert shares["d"] > shares["p"] > shares["e"]
    assert sum(shares.values()) == pytest.approx(0.9)


def test_workers_spread_over_the_cards():
    workers = placed(cards(80, 80, 80, 80), decodes=2).workers
    assert sorted(worker.device for worker in workers) == [f"cuda:{index}" for index in range(4)]
    workers = placed(cards(24, 24)).workers
    assert len({worker.device for worker in workers if worker.roles.initials != "e"}) == 2


@pytest.mark.parametrize(("size", "topology"), [(24, "e/pd"), (22, "epd")])
def test_a_machine_that_cannot_hold_two_language_models_gets_one(size, topology):
    placement = placed(host(size))
    assert sorted(worker.roles.initials for worker in placement.workers) == topology.split("/")
    assert placement.notes[0].startswith("e/p/d needs about 39.13 GiB and does not fit")
    assert placement.notes[0].endswith(f"using --topology {topology}")


def test_the_context_is_shortened_only_if_the_user_left_it_open():
    placement = placed(cards(24), max_len=128_000, may_shorten=True)
    assert placement.max_len == 65536
    assert placement.notes[1].endswith("does not fit in 21.60 GiB: using --max-model-len 65536")
    with pytest.raises(StartupError, match="nor does any other topology"):
        placed(cards(24), max_len=128_000)


@pytest.mark.parametrize(("gibibytes", "length"), [(30, 128_000), (21, 65536), (10, 4096)])
def test_a_lone_worker_gets_the_longest_context_that_fits(gibibytes, length):
    assert fitting_length(SEVEN_B, Roles.DECODE, gibibytes * GIB, 128_000) == length


def test_weights_that_no_card_holds_are_named_as_the_cause():
    with pytest.raises(StartupError, match=r"weights alone take 14\.18 GiB.*--quantization"):
        placed(cards(12, 12), may_shorten=True)


def test_a_named_topology_is_tried_even_if_it_seems_too_large():
    placement = placed(cards(24), topology="e/p/d")
    assert len(placement.workers) == 3
    assert placement.notes[0].endswith("trying anyway")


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


def test_host_caches_that_together_exceed_the_memory_are_refused_by_their_flag():
    settings = EngineSettings(kv_host_cache_bytes=memory_bytes() // 2)
    check_host_caches(settings, pools=2)
    with pytest.raises(StartupError, match=r"--kv-host-cache-bytes .* 3 x"):
        check_host_caches(settings, pools=3)


def test_each_automatic_worker_is_given_room_for_every_role():
    workers = placed(cards(24, 24, 24), workers_auto=3).workers
    assert {(w.roles, w.switches) for w in workers} == {(Roles.ALL, True)}
    assert len({worker.device for worker in workers}) == 3
    with pytest.raises(StartupError, match=r"--workers-auto 4 needs about 19\.\d+ GiB for each"):
        placed(cards(24, 24, 24), workers_auto=4)


@pytest.mark.parametrize(
    "flag", [{"topology": "epd"}, {"encoders": 2}, {"decode_tensor_parallel_size": 2}], ids=str
)
def test_a_flag_that_fixes_roles_is_refused_beside_automatic_ones(flag):
    ServeSettings(**flag).check()
    with pytest.raises(
        StartupError, match=f"cannot go with --{next(iter(flag)).replace('_', '.')}$"
    ):
        ServeSettings(workers_auto=4, **flag).check()
