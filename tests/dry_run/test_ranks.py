"""One rank of several on a simulated card. NCCL is a copy on the caller's stream."""

import asyncio
import contextlib
import socket
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
from torch import distributed

from epd.device.collectives import Collectives
from epd.device.cuda import CudaDevice
from epd.engine.build import build_engine
from epd.engine.loading import load_runner
from epd.engine.ranks.links import Link, Ranks
from epd.memory import Footprint
from epd.models.shards import Shard
from epd.pool_size import PoolNeeds
from epd.roles import Roles
from epd.settings import Compute
from epd.tasks import race
from epd.telemetry.counters import Counters
from tests.dry_run.card import H100
from tests.dry_run.stand_ins import simulated
from tests.dry_run.test_estimate import (
    MOST_EXCESS_BYTES,
    Measured,
    stop_at_the_pool,
    with_one_layer_of_each_kind,
)
from tests.dry_run.test_serving import FEW_STREAMS, Steps, generate


class Nccl:
    Options = SimpleNamespace

    def __init__(self, rendezvous, rank, size, options):
        self._size = size

    def _allgather_base(self, whole, own, options):
        assert not options.asyncOp
        whole.view(self._size, -1).copy_(own)


class Echo:
    """A rendezvous at which every rank says what this one does."""

    def set(self, key, value):
        self._value = value

    def get(self, key):
        return self._value


@contextlib.contextmanager
def rank_on_a_card(shard, compute):
    with (
        simulated(H100) as card,
        mock.patch.object(distributed, "is_nccl_available", lambda: True),
        mock.patch.object(distributed, "ProcessGroupNCCL", Nccl, create=True),
        mock.patch.dict("os.environ"),
    ):
        device = CudaDevice(0, compute.device)
        yield card, device, Collectives(shard, device, Echo())


@pytest.mark.parametrize(
    ("name", "initials", "size"),
    [("Qwen2.5-VL-7B", "p", 2), ("Qwen2.5-VL-7B", "d", 3), ("Qwen3.5-4B", "p", 4)],
)
def test_a_rank_takes_no_more_than_its_estimate_and_not_far_less(model_of, name, initials, size):
    model, roles = with_one_layer_of_each_kind(model_of(name)), Roles.from_initials(initials)
    with (
        rank_on_a_card(Shard(size - 1, size), Compute()) as (_, device, group),
        mock.patch.object(PoolNeeds, "fit", stop_at_the_pool),
        pytest.raises(Measured) as end,
    ):
        load_runner(model, roles, 32768, Compute(), device, group)
    estimate = Footprint.estimate(model, Compute(), on_gpu=True).device_bytes(roles, 32768, size)
    assert 0 < estimate - end.value.args[0] < max(MOST_EXCESS_BYTES, estimate / 4)


def test_gathers_are_in_the_graphs_and_rank_0_never_waits_for_its_card(model_of):
    model = with_one_layer_of_each_kind(model_of("Qwen3.5-4B"))
    ours, theirs = socket.socketpair()

    def discard_steps():
        while theirs.recv(1 << 20):
            pass

    threading.Thread(target=discard_steps, daemon=True).start()
    with ours, rank_on_a_card(Shard(0, 2), FEW_STREAMS) as (card, device, group):
        links = [Link(ours, 1)]
        what = model, Roles.LANGUAGE, 4096, FEW_STREAMS, device, Counters()
        engine = build_engine(*what, on_indexed=id, on_evicted=id, ranks=Ranks(group, links, links))

        async def serve():
            await generate(engine, 20)  # its thread waits once, as it starts
            steps, before = Steps(card, engine), group.gathers
            await generate(engine, 20)
            assert steps.replayed >= steps.count > 0
            assert group.gathers - before == 2 * steps.replayed, "the logits', and the barrier"
            assert {wait.thread for wait in steps.waits} == {"engine-wait_0"}

        asyncio.run(race(serve(), engine.run()))
