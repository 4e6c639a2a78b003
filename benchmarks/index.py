"""Times a cache lookup in a real Redis that 1,000 simulated workers have filled.

Every worker announces one popular prompt and prompts of its own. Then each evicts its own and
announces new ones, to show that the index follows what is cached and does not grow.
"""

import argparse
import asyncio
import statistics
import subprocess
import tempfile
import time

import redis

from epd import keys
from epd.fleet.directory import Directory
from epd.plan import Plan, Span, Unit, text_positions
from epd.v1.worker_pb2 import Worker

BLOCK_SIZE = 16


def prompt_keys(name: str, tokens: int) -> list[bytes]:
    """What a gateway looks up for a prompt with a 13-tile picture: more than a worker announces."""
    units = [Unit(keys.digest("unit", name, str(tile)), 64) for tile in range(13)]
    spans = tuple(Span(5 + 66 * tile, 64, (unit,)) for tile, unit in enumerate(units))
    plan = Plan(b"", name, (0,) * tokens, text_positions(tokens), spans)
    prefixes = keys.PrefixKeys(plan, plan.tokens, BLOCK_SIZE)
    return [*map(prefixes.at, keys.lookup_lengths(plan, BLOCK_SIZE)), *(u.key for u in units)]


async def measure(url: str, workers: int, tokens: int) -> None:
    directory, server = Directory(url, "benchmark", "token"), redis.Redis.from_url(url)
    popular = prompt_keys("popular", tokens)
    for turn in range(3):
        for number in range(workers):
            worker = f"decode-{number:08x}"
            await directory.heartbeat(Worker(id=worker))
            evicted = dict.fromkeys(prompt_keys(f"{number} {turn - 1}", 1000), False)
            held = dict.fromkeys([*popular, *prompt_keys(f"{number} {turn}", 1000)], True)
            await directory.update(worker, evicted | held)
        megabytes = server.info("memory")["used_memory"] / 1e6
        print(f"after turnover {turn}: {server.dbsize()} entries, {megabytes:.1f} MB")

    times_ms = []
    for _ in range(2000):
        started = time.perf_counter()
        found = await directory.holders(popular)
        times_ms.append((time.perf_counter() - started) * 1000)
        assert len(found) == len(popular)
    median, p99 = (statistics.quantiles(times_ms, n=100)[index] for index in (49, 98))
    print(f"lookup of {tokens} tokens, {len(popular)} keys: {median:.2f} ms, p99 {p99:.2f} ms")
    await directory.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=8192)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/redis.sock"
        command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", ""]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert any("ready to accept" in line.lower() for line in server.stdout or ())
                asyncio.run(measure(f"unix://{path}", options.workers, options.tokens))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
