import asyncio
from collections import Counter
from types import SimpleNamespace

from epd.engine import loop
from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.scheduler import Limits, Scheduler


async def test_an_idle_engine_touches_each_next_unused_block_once(monkeypatch):
    monkeypatch.setattr(loop, "_IDLE_AFTER_S", 0)
    pool, touched = BlockPool(8), []
    scheduler = Scheduler(PrefixCache(pool, 16, True, None, None), Limits(64, 64, 4, 4))
    engine = loop.Engine(
        None, b"", scheduler, SimpleNamespace(touch=touched.append), None, Counter(), 3
    )

    async def rest():
        running = asyncio.create_task(engine.run())
        for _ in range(50):
            await asyncio.sleep(0)
        assert running.cancel()

    pool.allocate()
    await rest()
    assert touched == [1, 2, 3]
    pool.release([pool.allocate() for _ in range(5)])
    await rest()
    assert touched == [1, 2, 3, 6, 7]
