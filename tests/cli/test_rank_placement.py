"""Which devices a worker's ranks get, and how much of each."""

from unittest import mock

import pytest
import torch

from epd.device.choose import devices_of_ranks
from epd.errors import StartupError
from epd.memory import Footprint
from epd.roles import Roles
from epd.settings import Compute, DeviceSettings
from epd_cli import machine
from epd_cli.placement import place
from epd_cli.settings import ServeSettings
from tests.cli.test_placement import GIB, cards, host
from tests.dry_run.workers import write_checkpoint
from tests.support import published


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    yield write_checkpoint(published.MODELS["Qwen2.5-VL-7B"], folder)
    (folder / "model.safetensors").unlink()  # lest anything copy its gigabytes of zeros


@pytest.fixture
def placed(seven_b):
    def make(on, ranks=1, **layout):
        footprint = Footprint.estimate(seven_b, Compute(), on_gpu=on[0].device != "cpu")
        return place(ServeSettings(**layout), footprint, on, 8192, may_shorten=False, ranks=ranks)

    return make


def devices_of(placement):
    return {worker.roles.initials: (worker.ranks, worker.device) for worker in placement.workers}


def test_a_model_that_no_card_holds_fits_on_several_and_the_refusal_says_so(placed):
    with pytest.raises(StartupError, match=r"weights alone.*--tensor-parallel-size 4"):
        placed(cards(14, 14, 14, 14))
    placement = placed(cards(14, 14, 14, 14), ranks=4)
    assert devices_of(placement) == {"epd": (4, "cuda:0,1,2,3")}
    assert placement.notes[0].startswith(
        "4 GPUs and --tensor-parallel-size 4: using --topology epd"
    )


def test_each_role_has_its_size_on_cards_of_its_own(placed):
    placement = placed(cards(*[80] * 7), ranks=2, decode_tensor_parallel_size=4)
    expected = {"d": (4, "cuda:0,1,2,3"), "p": (2, "cuda:4,5"), "e": (1, "cuda:6")}
    assert devices_of(placement) == expected and not placement.notes


def test_workers_that_share_a_card_take_no_more_than_it_has(placed):
    placement = placed(cards(80, 70, 80), ranks=2, topology="e/p/d", decodes=2)
    for card in "012":
        shares = [w.memory_share for w in placement.workers if card in w.device]
        assert 0.3 < sum(shares) <= 0.9001


def test_automatic_workers_have_the_size_too(placed):
    workers = placed(cards(80, 80, 80, 80), ranks=2, workers_auto=2).workers
    assert [(w.ranks, w.device) for w in workers] == [(2, "cuda:0,1"), (2, "cuda:2,3")]


def test_ranks_on_a_host_share_it_and_hold_the_layers_once(placed, seven_b):
    assert devices_of(placed(host(64), ranks=3, topology="epd")) == {"epd": (3, "cpu")}
    footprint = Footprint.estimate(seven_b, Compute(), on_gpu=False)
    one, three = (footprint.device_bytes(Roles.ALL, 8192, ranks) for ranks in (1, 3))
    assert 2 * footprint.table_bytes < three - one < 2 * footprint.table_bytes + 2 * GIB


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"prefill_tensor_parallel_size": 3}, "there are 2. Use a size from 1 to 2"),
        ({"decode_tensor_parallel_size": 2, "topology": "e/pd"}, "sizes 1 and 2. Use e/p/d"),
    ],
)
def test_sizes_that_cannot_work_are_refused(placed, layout, message):
    with pytest.raises(StartupError, match=message):
        placed(cards(80, 80), **layout)


def test_serve_keeps_to_the_cards_that_are_named():
    with mock.patch.object(machine, "_gpu_memory", lambda: [(GIB, GIB)] * 4):
        chosen = machine.devices(DeviceSettings(device="cuda:3,1"))
    assert [each.device for each in chosen] == ["cuda:3", "cuda:1"]


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cuda", ["cuda:0", "cuda:1"]),
        ("cuda:2,0", ["cuda:2", "cuda:0"]),
        ("cuda:1", "has 1. Use a size from 1 to 1"),
        ("cuda:1,1", "names a GPU twice"),
        ("cuda:1,3", "PyTorch sees 3 GPU"),
        ("cuda:1,", "must be cpu, cuda"),
    ],
)
def test_a_worker_gives_each_rank_a_card(device, expected):
    settings = DeviceSettings(device=device)
    with mock.patch.object(torch.cuda, "device_count", lambda: 3):
        if isinstance(expected, str):
            with pytest.raises(StartupError, match=expected):
                devices_of_ranks(settings, 2)
        else:
            assert [each.device for each in devices_of_ranks(settings, 2)] == expected


@pytest.mark.parametrize(("threads", "each"), [(7, 2), (2, 1)])
def test_ranks_on_a_cpu_divide_its_threads(threads, each):
    devices = devices_of_ranks(DeviceSettings(device="cpu", threads=threads), 3)
    assert [device.threads for device in devices] == [each] * 3
