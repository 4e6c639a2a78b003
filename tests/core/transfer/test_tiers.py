"""The tiers below a pool, in one process. Each row of a block holds its position, from 1."""

import asyncio
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from blake3 import blake3

from epd.disk.folder import BoundedFolder
from epd.engine import kv_store
from epd.engine.kv_store import KvStore
from epd.engine.reservation import Reservation
from epd.errors import Miss
from epd.models.layers import CacheSpec
from epd.telemetry.counters import Counters
from epd.transfer.tiers import folder as folder_module
from epd.transfer.tiers import reader
from epd.transfer.tiers.folder import FolderTier, KvFolder
from epd.transfer.tiers.hierarchy import KvTiers
from epd.transfer.tiers.host import HostTier
from epd.transfer.tiers.layout import BlockLayout
from epd_kernels import backends
from tests.core.engine.bench import BLOCK, Bench
from tests.support.mounts import small_disk

LAYOUT = BlockLayout("kv", torch.float32, ((2, 1, BLOCK, 2),))
PROMPT = list(range(4 * BLOCK + 3))  # four blocks, and two rows of a fifth
LENGTH = len(PROMPT) - 1
SECRET = 777.0


class Side:
    """A worker with a pool of eight blocks, full of another request's values."""

    def __init__(self, cpu, folder=None, host_blocks=0, model=b"ours", layout=LAYOUT):
        self.bench, self.store = Bench(step_tokens=32), KvStore([CacheSpec(1, 2)], 8, BLOCK, cpu)
        self.store.layers[0][:] = SECRET
        self.counters = Counters()
        self.engine = SimpleNamespace(
            scheduler=self.bench.scheduler,
            store=self.store,
            tail_store=None,
            counters=self.counters,
            seconds_per_token=None,
            model=SimpleNamespace(language=SimpleNamespace(window=0)),
        )
        if folder:
            files = KvFolder(folder, 1 << 20, self.counters)
            self.name, tier = "folder", FolderTier(files, self.store, layout, model)
        else:
            self.name, tier = "host", HostTier(self.store, host_blocks)
        self.tiers = KvTiers(self.engine, [layout], {self.name: [tier]})

    def compute(self, tokens=PROMPT, **options):
        sequence = self.bench.add(tokens, **options)
        self.tiers.renew(sequence)
        self.bench.finish()
        for position in range(sequence.computed):
            block, row = divmod(position, BLOCK)
            self.store.layers[0][sequence.block_table[block], :, :, row] = position + 1
        self.bench.scheduler.end(sequence)
        return sequence.keys.blocks(0, sequence.computed)

    async def write(self, tokens=PROMPT, **options):
        keys = self.compute(tokens, **options)
        await self.tiers.flush()
        return keys

    async def read(self, tokens=PROMPT, **options):
        """How many tokens an empty pool gets, each with the right values."""
        self.bench.pool.forget_all()
        self.store.layers[0][:] = SECRET
        sequence = self.bench.add(tokens, **options)
        hits = await self.tiers.read(self.name, Reservation(sequence))
        assert sum(hit.tokens for hit in hits) == sequence.computed
        for position in range(sequence.computed):
            block, row = divmod(position, BLOCK)
            values = self.store.layers[0][sequence.block_table[block], :, :, row]
            assert values.unique().tolist() == [position + 1]
        self.bench.scheduler.end(sequence)
        assert self.bench.pool.free == 8
        return sequence.computed


@pytest.fixture(autouse=True)
def runs_of_two_blocks(monkeypatch):
    monkeypatch.setattr(kv_store, "RUN_BYTES", 2 * 2 * BLOCK * 2 * 4)


@pytest.fixture(params=["host", "folder"])
def side(request, cpu, tmp_path):
    return Side(cpu, tmp_path if request.param == "folder" else None, host_blocks=8)


def file_of(folder, key):
    return folder / "kv-v1" / key[:1].hex() / f"{key.hex()}-{b'ours'.hex()}.kv"


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


async def test_the_longest_prefix_comes_back_to_the_token(side):
    await side.write(media=[(1, BLOCK + 1)])
    assert await side.read(media=[(1, BLOCK + 1)]) == LENGTH
    assert await side.read([*PROMPT[: BLOCK + 2], 99, 99], media=[(1, BLOCK + 1)]) == BLOCK + 2
    assert await side.read([*PROMPT[: 3 * BLOCK + 1], 99, 99], media=[(1, BLOCK + 1)]) == 3 * BLOCK
    assert await side.read([99, *PROMPT]) == 0


async def test_a_block_that_is_given_away_while_it_is_copied_is_dropped(side):
    side.compute()
    read, copying, proceed = side.store.read, threading.Event(), threading.Event()
    side.store.read = lambda *arguments: (copying.set(), proceed.wait(60), read(*arguments))
    flushing = asyncio.create_task(side.tiers.flush())
    assert await asyncio.to_thread(copying.wait, 60)
    thief = side.bench.add([9] * (7 * BLOCK + 1))  # takes all but the first
    for block in thief.block_table:
        side.store.layers[0][block] = SECRET
    proceed.set()
    await flushing
    side.bench.scheduler.end(thief)
    assert await side.read() == BLOCK
    assert getattr(side.counters, f"{side.name}_dropped_blocks") == 4


@pytest.mark.parametrize(("cost", "units"), [("per_byte", 64), ("per_search", 1)])
async def test_text_is_read_only_if_that_is_quicker_and_media_always(
    side, monkeypatch, cost, units
):
    await side.write()
    await side.write(PROMPT[: BLOCK + 1], media=True)
    getattr(side.tiers.readers[side.name], cost).add(units, 1e6)
    side.engine.seconds_per_token = 1
    assert await side.read() == 0
    assert await side.read(PROMPT[: BLOCK + 1], media=True) == BLOCK
    side.engine.seconds_per_token = 1e6
    assert await side.read() == LENGTH
    side.engine.seconds_per_token = 1e-12
    monkeypatch.setattr(reader, "COST_LASTS_S", 0)
    assert await side.read() == LENGTH, "a slow tier gets another try in the end"


async def test_a_reset_also_drops_what_was_waiting_to_be_written(side):
    await side.write()
    side.compute(other := [5] * 9)
    await side.tiers.reset()
    await side.tiers.flush()
    assert (await side.read(), await side.read(other)) == (0, 0)


async def test_the_host_keeps_a_prefix_that_the_pool_goes_on_serving(cpu):
    side, (favourite, *others) = Side(cpu, host_blocks=3), ([n] * (BLOCK + 1) for n in range(6))
    for other in others:
        await side.write(favourite)
        await side.write(other)
    assert [await side.read(tokens) for tokens in (favourite, others[0])] == [BLOCK, 0]


async def test_a_file_is_as_documented_and_holds_no_other_requests_values(cpu, tmp_path):
    keys = await Side(cpu, tmp_path).write()
    assert len(list(tmp_path.glob("kv-v1/*/*"))) == 5
    block = torch.zeros(2, 1, BLOCK, 2)
    block[:, :, 0], block[:, :, 1] = LENGTH - 1, LENGTH
    fields = b"epd/1/kv-file", keys[-1], b"kv float32 1 2x1x4x2", block.numpy().tobytes()
    checksum = blake3(b"".join(len(field).to_bytes(8, "little") + field for field in fields))
    expected = b"EPDKV\0\0\1" + checksum.digest() + fields[-1]
    assert file_of(tmp_path, keys[-1]).read_bytes() == expected


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("rows", [1, 15, 16, 17, 31, 32])
def test_blanking_leaves_what_a_backend_stored_and_nothing_else(backend, rows):
    kernels = backends.load(backend, torch.device("cpu"), torch.float32, exact=True, threads=1)
    shapes, values = ((2, 2, 32, 16), (2, 1, 32, 32)), torch.Generator().manual_seed(0)
    used, clean = [], []
    for shape in shapes:
        q, k, v = (torch.randn(rows, shape[1], shape[3], generator=values) for _ in range(3))
        cos, slots = torch.ones(rows, shape[3] // 2), torch.arange(rows, dtype=torch.int32)
        for blocks, before in ((used, SECRET), (clean, 0.0)):
            blocks.append(pool := torch.full((1, *shape), before))
            kernels.rope_write_kv(q.clone(), k.clone(), v, cos, cos / 2, pool, slots)
    used, clean = (torch.cat([pool.flatten() for pool in blocks]) for blocks in (used, clean))
    BlockLayout("kv", torch.float32, shapes, kernels.key_lanes).blank(used.view(torch.uint8), rows)
    assert torch.equal(used, clean)


DAMAGE = {
    "emptied": lambda data, other: b"",
    "cut short": lambda data, other: data[:-1],
    "one bit": lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
    "another version": lambda data, other: data[:7] + b"\2" + data[8:],
    "another key's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_a_miss_and_is_mended(cpu, tmp_path, caplog, damage):
    paths = [file_of(tmp_path, key) for key in await Side(cpu, tmp_path).write()]
    side, whole = Side(cpu, tmp_path), paths[3].read_bytes()
    for _ in range(2):
        paths[3].write_bytes(DAMAGE[damage](whole, paths[0].read_bytes()))
        assert await side.read() == 3 * BLOCK
        await side.write()
        assert paths[3].read_bytes() == whole
    assert side.counters.folder_damaged_faults == 2
    assert [str(paths[3]) in warning for warning in warnings(caplog)] == [True]


async def test_a_file_of_another_layout_is_a_miss(cpu, tmp_path):
    await Side(cpu, tmp_path).write()
    other = BlockLayout("kv", torch.float32, LAYOUT.shapes, key_lanes=2)
    assert await Side(cpu, tmp_path, layout=other).read() == 0


async def test_a_reset_leaves_another_models_files(cpu, tmp_path):
    ours, theirs = Side(cpu, tmp_path), Side(cpu, tmp_path, model=b"them")
    await ours.write()
    await theirs.write()
    await ours.tiers.reset()
    assert (await ours.read(), await theirs.read()) == (0, LENGTH)


async def test_a_full_disk_costs_blocks_until_there_is_room_again(cpu, tmp_path, caplog):
    with small_disk(tmp_path, 3 * os.sysconf("SC_PAGE_SIZE")) as disk:
        side = Side(cpu, disk.path)
        for _ in range(2):
            await side.write()
            assert await side.read() == 3 * BLOCK
        assert side.counters.folder_error_faults == 2
        assert side.counters.folder_dropped_blocks >= 4
        assert not list(disk.path.rglob("*.partial"))
        assert ["No space left" in warning for warning in warnings(caplog)] == [True]
        disk.remount("size=1m")
        await side.write()
        assert await side.read() == LENGTH


async def test_a_read_only_folder_still_gives_hits_and_says_that_it_cannot_be_reset(
    cpu, tmp_path, caplog
):
    with small_disk(tmp_path, 1 << 20) as disk:
        await Side(cpu, disk.path).write()
        disk.remount("ro")
        side = Side(cpu, disk.path)
        await side.write(other := [5] * 9)
        assert (await side.read(), await side.read(other)) == (LENGTH, 0)
        with pytest.raises(Miss, match="Read-only"):
            await side.tiers.reset()
        assert ["Read-only" in warning for warning in warnings(caplog)] == [True]


async def test_a_damaged_file_that_cannot_be_deleted_costs_no_block_before_it(cpu, tmp_path):
    with small_disk(tmp_path, 1 << 20) as disk:
        keys = await Side(cpu, disk.path).write()
        file_of(disk.path, keys[3]).write_bytes(b"")
        disk.remount("ro")
        assert await Side(cpu, disk.path).read() == 3 * BLOCK


async def test_a_folder_that_vanishes_is_a_miss_and_is_made_again(cpu, tmp_path, caplog):
    side = Side(cpu, tmp_path / "cache")
    await side.write()
    shutil.rmtree(tmp_path / "cache")
    assert await side.read() == 0
    await side.write()
    assert await side.read() == LENGTH
    assert side.counters.folder_error_faults == 1
    assert ["vanished" in warning for warning in warnings(caplog)] == [True]


async def test_a_read_that_hangs_is_a_miss_and_its_late_bytes_reach_nobody(
    cpu, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(folder_module, "READ_TIMEOUT_S", 2)
    fifo = file_of(tmp_path, (await Side(cpu, tmp_path).write())[0])
    fifo.unlink()
    os.mkfifo(fifo)
    side, lent = Side(cpu, tmp_path), []
    new_buffer = side.store.run_buffer
    side.store.run_buffer = lambda rows: lent.append(new_buffer(rows)) or lent[-1]
    assert [await side.read() for _ in range(3)] == [0, 0, 0]
    assert side.counters.folder_timeout_faults == 3
    assert ["does not answer" in warning for warning in warnings(caplog)] == [True]

    await asyncio.to_thread(fifo.write_bytes, b"\xff" * 200)
    async with asyncio.timeout(60):
        while fifo.exists():  # until the reader has found it damaged
            await asyncio.sleep(0.01)
        await side.write()
        while await side.read() < LENGTH:
            await asyncio.sleep(0.01)
    assert (lent[0][0] == 0xFF).all(), "the buffer that the thread kept was not used again"


async def test_a_write_that_hangs_pins_nothing_and_piles_nothing_up(cpu, tmp_path, monkeypatch):
    os.mkfifo(fifo := tmp_path / "fifo")
    monkeypatch.setattr(folder_module, "WRITE_TIMEOUT_S", 2)
    monkeypatch.setattr(BoundedFolder, "write", lambda *_: fifo.read_bytes())
    side, before = Side(cpu, tmp_path), set(threading.enumerate())
    for number in range(40):
        side.compute([number] * (7 * BLOCK + 1))
    assert side.counters.folder_dropped_blocks == 40 * 7 - 4 * 8
    for number in range(40):
        await side.write([number] * (7 * BLOCK + 1))
        assert side.bench.pool.free == 8
    assert side.counters.folder_timeout_faults == 40
    assert [thread.name for thread in set(threading.enumerate()) - before].count("disk") == 1
    fifo.write_bytes(b"")
