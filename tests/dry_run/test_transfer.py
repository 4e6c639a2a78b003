"""A 7B model's KV goes from prefill to decode on the simulated card, by each way that it has."""

import asyncio
from contextlib import closing
from unittest import mock

import pytest
from torch import Tensor

from epd.device import cuda_ipc
from epd.fleet.channels import Channels, StreamCall
from epd.keys import fingerprint_digest
from epd.settings import Compute, DeviceSettings, EngineSettings, FleetSettings
from epd.v1.decode_pb2 import DecodeRequest
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd.v1.plan_pb2 import Plan
from epd.v1.prefill_pb2 import PrefillRequest
from epd.v1.prefill_pb2_grpc import PrefillServiceStub
from tests.dry_run import workers
from tests.dry_run.card import H100
from tests.dry_run.stand_ins import simulated
from tests.support import published

TOKENS, BLOCKS, BLOCK_BYTES = 1000, 63, 896 << 10
HALF_A_CARD = Compute(
    DeviceSettings(gpu_memory_utilization=0.45),
    EngineSettings(enforce_eager=True, max_num_seqs=1, max_num_batched_tokens=512),
)


class Driver:
    """In place of `CudaIpc`, which tests/transport runs. It sees that copies stay within bounds."""

    card, visible_cards = "card", ("card",)

    def __init__(self):
        self.allocations, self.written, self.mapped, self.opens = set(), {}, set(), True

    def data_ptr(self, tensor, of_host=Tensor.data_ptr):
        if (allocation := getattr(tensor.untyped_storage(), "allocation", None)) is None:
            return of_host(tensor)
        start = (id(allocation) << 40) + 512  # every process's addresses start alike
        self.allocations.add(range(start, start + tensor.untyped_storage().nbytes()))
        return start + tensor.storage_offset() * tensor.itemsize

    def export(self, address):
        return cuda_ipc.Export((address - 512).to_bytes(64), 512)

    def map(self, handle):
        if not self.opens:
            raise cuda_ipc.IpcError("cuIpcOpenMemHandle_v2 gave an error")
        self.mapped.add(base := int.from_bytes(handle))
        return base

    def unmap(self, base):
        self.mapped.remove(base)

    def copy(self, moves, size):
        for source, target in moves:
            assert source >> 40 << 40 in self.mapped
            for start in (source, target):
                assert any(start in each and start + size - 1 in each for each in self.allocations)
            self.written[target] = self.written.get(source)

    def read(self, address, size):
        return self.written[address]

    def write(self, address, data):
        self.written[address] = data


async def hand_over(prefill, decode, token):
    channels, fingerprint = Channels(FleetSettings()), fingerprint_digest(decode.engine.fingerprint)
    plan = Plan(fingerprint=fingerprint, tokens=[token] * (TOKENS + 1))

    def call(worker, method, start):
        return closing(StreamCall(worker.address, method, channels, start))

    prefills = PrefillServiceStub(channels.to(prefill.address)).Prefill
    decodes = DecodeServiceStub(channels.to(decode.address)).Decode
    start = DecodeRequest(start={"plan": plan, "sampling": {"max_tokens": 1}})
    with (
        call(prefill, prefills, PrefillRequest(start={"plan": plan})) as prefilling,
        call(decode, decodes, start) as decoding,
    ):
        while (await prefilling.receive()).finished_tokens < TOKENS:
            pass
        assert (await decoding.receive()).reserved.needs_prefill
        decoding.send(DecodeRequest(pull={"address": prefill.address, "tokens": TOKENS}))
        assert (await decoding.receive()).HasField("running")
        assert (await decoding.receive()).HasField("token")


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(cuda_ipc, "CudaIpc", lambda index: driver)
    monkeypatch.setattr(Tensor, "data_ptr", lambda tensor: driver.data_ptr(tensor))
    return driver


async def test_kv_goes_from_card_to_card_and_else_through_the_host(tmp_path, driver):
    model = workers.write_checkpoint(published.QWEN2_5_VL, tmp_path)
    with simulated(H100) as card:
        async with workers.started(model, "d", 4096, HALF_A_CARD) as decode:
            counters, store = decode.engine.counters, decode.engine.store
            card.new_process()
            async with workers.started(model, "p", 4096, HALF_A_CARD) as prefill:
                card.waits.clear()
                with mock.patch.object(store, "run_buffer", wraps=store.run_buffer) as on_host:
                    await hand_over(prefill, decode, token=5)
                    assert driver.mapped and not on_host.called
                    driver.opens = False  # for a peer that seems to be another
                    prefill.address = prefill.address.replace("127.0.0.1", "localhost")
                    await hand_over(prefill, decode, token=6)
                    assert on_host.called
                assert counters.ipc_bytes == counters.ipc_fallback_bytes == BLOCKS * BLOCK_BYTES
                on_the_loop = [wait for wait in card.waits if wait.thread == "MainThread"]
                copies = [wait for wait in card.waits if wait.thread.startswith("asyncio")]
                assert copies and all(wait.asked_for for wait in copies) and not on_the_loop
            async with asyncio.timeout(30):
                while driver.mapped:
                    await asyncio.sleep(0.01)
