"""Times one read, on all cores, of as many bytes as a decode step's weights: the floor of a token.

Usage: python benchmarks/weights_read.py [--model NAME] [--rounds N]

It takes turns with one stream from `epd serve --no-speculation`, because the speed of a virtual
machine's memory drifts from second to second.
"""

import argparse
import asyncio
import statistics
import timeit

import torch

from epd import host
from epd.models.registry import open_model
from epd.settings import DEFAULT_MODEL
from epd_cli.bench.client import connect, user
from epd_cli.bench.quiet import until_quiet
from epd_cli.bench.settings import TargetSettings
from epd_cli.bench.stack import serving
from epd_kernels.cpu.memory import WeightArena

TOKENS = 64


async def in_turns(model: str, size: int, rounds: int) -> list[tuple[float, float]]:
    """For each round, the mean seconds of a read and of a token."""
    memory = WeightArena().allocate(size).view(torch.float32).fill_(1)  # on huge pages too
    settings, times_s = TargetSettings(model), []
    async with (
        serving("e/p/d", settings, ["--no-speculation"]) as stack,
        connect(stack.url, settings) as client,
    ):
        for _ in range(rounds):
            await until_quiet()
            read_s = timeit.timeit(memory.sum, number=TOKENS) / TOKENS
            await until_quiet()
            reply = await client.chat([user("Tell a story.")], TOKENS)
            times_s.append((read_s, reply.token_s))
    return times_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    language = open_model(options.model, weights=False).language
    # A step reads one row of the embedding table, and all of the rest, at 16 bits each.
    size = 2 * (language.parameters - language.vocab_size * language.hidden_size)
    torch.set_num_threads(host.cores())
    times_s = asyncio.run(in_turns(options.model, size, options.rounds))
    read_s, token_s = map(statistics.median, zip(*times_s, strict=True))
    reads = statistics.median(token / read for read, token in times_s)
    print(f"Reading {size / 1e6:.1f} MB: {read_s * 1e3:.2f} ms ({size / read_s / 1e9:.1f} GB/s)")
    print(f"A token: {token_s * 1e3:.2f} ms, and in the median round {reads:.2f} reads")


if __name__ == "__main__":
    main()
