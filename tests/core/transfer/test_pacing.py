"""However many pulls run, one turn of the event loop does little for them."""

import asyncio
import threading
from collections import Counter

import torch

from epd.engine.kv_store import Store
from epd.transfer import buffers
from epd.transfer.pacing import MESSAGE_BYTES, Receiving, Sending


async def test_a_turn_of_the_loop_sends_one_small_message():
    sending, turn, sent = Sending(), 0, Counter()
    data = bytes(range(256)) * (3 * MESSAGE_BYTES // 256) + b"end"

    async def send():
        chunks = []
        async for chunk in sending.chunks(memoryview(data)):
            sent[turn] += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)

    senders = asyncio.gather(*(send() for _ in range(8)))
    while not senders.done():
        turn += 1
        await asyncio.sleep(0)
    assert senders.result() == [data] * 8
    assert max(sent.values()) == MESSAGE_BYTES


async def test_a_peer_that_does_not_answer_holds_up_only_its_own_reads():
    receiving, answer, reading = Receiving(), asyncio.Event(), Counter()

    async def read(address):
        async with receiving.turn(address):
            reading[address] += 1
            await answer.wait()

    reads = asyncio.gather(*(read("frozen") for _ in range(8)), read("other"))
    await asyncio.sleep(0)
    assert reading == {"frozen": 2, "other": 1}
    answer.set()
    await reads
    assert reading["frozen"] == 8


async def test_a_run_buffer_is_made_off_the_loop_used_again_and_freed(cpu, monkeypatch):
    store, makers = Store([(1 << 20,)], 0, torch.uint8, cpu), []

    def noting(blocks, make=store.run_buffer):
        makers.append(threading.current_thread())
        return make(blocks)

    async def rows(blocks):
        async with lender.lend(blocks) as buffer:
            return len(buffer)

    monkeypatch.setattr(store, "run_buffer", noting)
    monkeypatch.setattr(buffers, "_KEEP_S", 1000)
    lender = buffers.RunBuffers(store)
    assert [await rows(blocks) for blocks in (2, 9, 1, 9)] == [2, 4, 4, 4]
    assert len(makers) == 2 and threading.main_thread() not in makers

    monkeypatch.setattr(buffers, "_KEEP_S", 0)
    lender = buffers.RunBuffers(store)
    await rows(9)
    await asyncio.sleep(0.01)
    assert await rows(1) == 1
