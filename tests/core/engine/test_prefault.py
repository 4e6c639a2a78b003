import asyncio

from epd.engine import prefault
from tests.core.engine.bench import Bench


async def test_an_idle_engine_touches_each_next_unused_block_once(monkeypatch):
    monkeypatch.setattr(prefault, "_IDLE_AFTER_S", 0)
    bench, touched = Bench(blocks=8), []
    prefaulter, pool = prefault.Prefaulter(bench.scheduler, touched.append, 3), bench.pool

    async def rest():
        running = asyncio.create_task(prefaulter.run_until(asyncio.Event()))
        for _ in range(50):
            await asyncio.sleep(0)
        assert running.cancel()

    pool.allocate()
    await rest()
    assert touched == [1, 2, 3]
    pool.release([pool.allocate() for _ in range(5)])
    await rest()
    assert touched == [1, 2, 3, 6, 7]
