"""Copies run beside the event loop, so blocks may change hands during one."""

import asyncio
import threading

import pytest

from epd.engine import kv_store
from epd.engine.kv_store import KvStore
from epd.engine.reservation import Reservation
from epd.errors import Miss, Preempted
from epd.models.layers import CacheSpec
from epd.transfer.pool import Importer, PoolSource
from tests.core.engine.bench import BLOCK, Bench

PROMPT = list(range(5 * BLOCK + 1))


class Side:
    """A pool of eight blocks, whose copies a test can hold up."""

    def __init__(self, cpu):
        self.bench, self.store = Bench(step_tokens=32), KvStore([CacheSpec(1, 2)], 8, BLOCK, cpu)
        self.source = PoolSource(self.bench.pool, self.store)
        self.importer = Importer(self.bench.scheduler, self.store)
        self.copying, self.proceed = threading.Event(), threading.Event()
        self.proceed.set()
        for name in ("read", "write"):
            setattr(self.store, name, self._held_up(getattr(self.store, name)))

    def _held_up(self, copy):
        def held(*arguments):
            assert threading.current_thread() is not threading.main_thread()
            self.copying.set()
            assert self.proceed.wait(60)
            copy(*arguments)

        return held

    def values(self, sequence, blocks):
        return [
            self.store.layers[0][block].unique().item() for block in sequence.block_table[:blocks]
        ]


@pytest.fixture
def sides(cpu, monkeypatch):
    """The holder has the prompt's five blocks cached, filled with 1 to 5. A run is two blocks."""
    holder, puller = Side(cpu), Side(cpu)
    monkeypatch.setattr(kv_store, "RUN_BYTES", 2 * holder.store.block_bytes)
    prefilled = holder.bench.add(PROMPT)
    holder.bench.finish()
    for value, block in enumerate(prefilled.block_table, start=1):
        holder.store.layers[0][block] = value
    holder.bench.scheduler.end(prefilled)
    return holder, puller, puller.bench.add(PROMPT)


async def pull(holder, puller, sequence, held_up=None):
    if held_up:
        held_up.proceed.clear()
    pulling = puller.importer.import_prefix(Reservation(sequence), holder.source, 5 * BLOCK)
    task = asyncio.create_task(pulling)
    assert not held_up or await asyncio.to_thread(held_up.copying.wait, 60)
    return task


async def test_blocks_move_in_runs_and_are_cached_where_they_arrive(sides):
    holder, puller, sequence = sides
    keys = sequence.keys.blocks(0, 5 * BLOCK)
    assert [len(run) async for run in holder.source.runs(keys)] == [2, 2, 1]
    await (await pull(*sides))
    assert puller.values(sequence, 5) == [1, 2, 3, 4, 5]
    assert [puller.bench.pool.find(key) for key in keys] == list(sequence.block_table)


async def test_a_block_that_is_given_away_while_it_is_read_is_a_miss(sides):
    holder, puller, sequence = sides
    pulling = await pull(*sides, held_up=holder)
    for block in holder.bench.add([9] * (7 * BLOCK + 1)).block_table:  # all but the first
        holder.store.layers[0][block] = -1
    holder.proceed.set()
    with pytest.raises(Miss):
        await pulling
    assert (sequence.computed, puller.values(sequence, 1)) == (BLOCK, [1])


@pytest.mark.parametrize("cancelled", [False, True])
async def test_blocks_that_are_being_written_go_to_nobody_else(sides, cancelled):
    _, puller, sequence = sides
    pulling = await pull(*sides, held_up=puller)
    if cancelled:
        pulling.cancel()
        await asyncio.sleep(0.01)
    puller.bench.scheduler.end(sequence, Preempted("the KV pool is full"))
    newcomer = puller.bench.add([9] * (7 * BLOCK + 1))
    assert (puller.bench.pool.free, newcomer.admitted) == (6, False)
    puller.proceed.set()
    with pytest.raises(asyncio.CancelledError if cancelled else Preempted):
        await pulling
    assert newcomer.admitted


def test_noted_copies_are_made_in_order_and_before_a_read_or_a_write(cpu):
    store = KvStore([CacheSpec(1, 2)], 4, BLOCK, cpu)
    (blocks,), run = store.layers, store.run_buffer(1)
    for block in range(4):
        blocks[block] = block
    store.copy_later(0, 1)
    store.copy_later(1, 2)
    assert blocks[2].unique().item() == 2
    store.read([2], run)
    store.copy_later(3, 0)
    store.write([3], run)
    assert [block.unique().item() for block in blocks[:4]] == [3, 0, 0, 0]
    assert store.settled
