import asyncio
import os

import torch

from epd import keys
from epd_encoder.folder import EmbeddingFolder


async def store(folder, key, embedding):
    folder.store(key, embedding)
    async with asyncio.timeout(30):
        while (loaded := await folder.load(key)) is None:
            await asyncio.sleep(0.001)
    return loaded


async def test_every_type_comes_back_as_it_was(tmp_path):
    folder = EmbeddingFolder(tmp_path, 1 << 20)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        embedding = torch.randn(5, 7).to(dtype)
        loaded = await store(folder, keys.digest("test", str(dtype)), embedding)
        assert loaded.dtype == dtype
        assert torch.equal(loaded, embedding)


async def test_two_writers_stay_within_the_limit_and_keep_what_is_in_use(tmp_path):
    limit = 200_000
    folders = [EmbeddingFolder(tmp_path, limit) for _ in range(2)]
    favourite, *others = (keys.digest("test", str(number)) for number in range(200))
    await store(folders[0], favourite, torch.zeros(32, 32))
    crashed = next(tmp_path.rglob("*.safetensors")).with_name("left.partial")
    crashed.write_bytes(bytes(5000))
    os.utime(crashed, (0, 0))

    for number, key in enumerate(others):
        await store(folders[number % 2], key, torch.zeros(32, 32))
        assert await folders[1].load(favourite) is not None
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) <= limit
    assert await folders[0].load(others[0]) is None
    assert not crashed.exists()


async def test_a_load_that_is_cancelled_as_its_read_ends_stays_cancelled(tmp_path, monkeypatch):
    """Or the encoder would go on, and pin the embedding for a caller that has left."""
    loop = asyncio.get_running_loop()
    reading = loop.create_future()
    monkeypatch.setattr(loop, "run_in_executor", lambda *_: reading)
    load = asyncio.create_task(EmbeddingFolder(tmp_path, 1 << 20).load(b"key"))
    await asyncio.sleep(0)
    reading.set_result(torch.zeros(1))
    load.cancel()
    await asyncio.wait([load])
    monkeypatch.undo()
    assert load.cancelled()
