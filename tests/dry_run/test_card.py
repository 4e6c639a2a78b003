"""Each check of the simulated card fires on the mistake that it is for, and on no correct use."""

import contextlib

import pytest
import torch

from epd.device.cuda import CudaDevice
from epd.settings import DeviceSettings
from tests.dry_run.allocator import MIB
from tests.dry_run.card import RTX_4090, CardFault
from tests.dry_run.stand_ins import simulated


@pytest.fixture
def card():
    with simulated(RTX_4090) as card:
        yield card


@pytest.fixture
def device(card):
    return CudaDevice(0, DeviceSettings())


@contextlib.contextmanager
def objects(card, message):
    with pytest.raises(CardFault, match=message):
        yield
    card.faults.pop()


def captured(compute):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compute()
    return graph


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "waiting",
    [
        lambda x: x.tolist(),
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x.cpu(),
        lambda x: x[[0, 1]],
        lambda x: x.copy_(torch.zeros(4), non_blocking=True),  # which is not pinned
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.cuda.current_stream().synchronize(),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
    ],
)
def test_a_wait_is_noted_and_during_a_capture_it_is_a_fault(card, device, waiting, inference):
    x = torch.zeros(4, device=device.torch)
    with torch.inference_mode(inference):
        waiting(x)
        assert len(card.waits) == 1
        with objects(card, "makes the host wait during a graph's capture"):
            captured(lambda: waiting(x))


class Doubler:
    """A step in small: its input goes through pinned memory to a buffer that a graph reads."""

    def __init__(self, device, by_kernel):
        self.device = device
        self.host = device.host_buffer(4, 64, dtype=torch.bfloat16)
        self.x = torch.empty(4, 64, dtype=torch.bfloat16, device=device.torch)
        layer = device.kernels.linear(torch.zeros(64, 64)) if by_kernel else lambda x: 2 * x
        self.layer = layer
        self.fill()
        self.graph = captured(lambda: layer(self.x))

    def fill(self):
        self.x.copy_(self.host, non_blocking=True)

    def step(self):
        self.fill()
        self.graph.replay()
        self.device.synchronize()


@pytest.fixture(params=["an operation of PyTorch's", "a Triton kernel"])
def doubler(device, request):
    doubler = Doubler(device, by_kernel="Triton" in request.param)
    doubler.step()
    doubler.step()
    return doubler


def test_a_replay_fails_if_an_input_was_freed(card, doubler):
    doubler.x = doubler.x.clone()
    with objects(card, "an input of a graph was freed or moved: the 512 bytes"):
        doubler.step()


def test_a_replay_fails_if_an_input_has_grown(card, doubler):
    doubler.x.resize_(400, 64).resize_(4, 64)
    with objects(card, "an input of a graph was freed or moved"):
        doubler.step()


def test_a_replay_fails_if_its_input_went_to_another_address(card, doubler):
    doubler.old, doubler.x = doubler.x, doubler.x.clone()
    with objects(card, "an input of a graph has changed its address"):
        doubler.step()


def test_pinned_memory_must_not_change_under_an_upload(card, doubler):
    doubler.host.fill_(1)
    doubler.fill()
    doubler.host.fill_(2)
    with objects(card, "changed pinned memory before its upload was done"):
        doubler.step()


def test_a_download_lands_only_when_its_own_event_is_waited_for(card, device):
    x = torch.zeros(1, dtype=torch.int32, device=device.torch)
    first, done = x.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
    second = x.to("cpu", non_blocking=True)
    assert first.item() != 0
    done.synchronize()
    assert first.item() == 0 != second.item()
    assert [wait.work_behind for wait in card.waits] == [True]


def test_a_kernel_takes_no_tensor_of_the_hosts(card, device):
    with objects(card, "not on the card"):
        device.kernels.activate(torch.zeros(1, 1, 8, dtype=torch.bfloat16), "silu")


def test_freed_memory_serves_its_own_stream_and_goes_back_in_whole_segments(card, device):
    def taken(size):
        return torch.empty(size * MIB, dtype=torch.uint8, device=device.torch)

    taken(100)
    kept = taken(30)
    assert torch.cuda.memory_reserved() == 100 * MIB
    with torch.cuda.stream(torch.cuda.Stream()):
        taken(30)
    assert torch.cuda.memory_reserved() == 130 * MIB
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (kept.nbytes, 100 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        taken(24_000)


def test_a_graph_keeps_its_memory_for_as_long_as_it_lives(card, device):
    graph = captured(lambda: torch.zeros(100 * MIB, dtype=torch.uint8, device=device.torch))
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 100 * MIB
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
