"""Times one read, on all cores, of as many bytes as a decode step's weights: the floor of a token.

Usage: python benchmarks/weights_read.py [--model NAME]
"""

import argparse
import statistics
import timeit

import torch

from epd import host
from epd.models.registry import open_model
from epd.settings import DEFAULT_MODEL
from epd_kernels.cpu.memory import WeightArena


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    language = open_model(parser.parse_args().model, weights=False).language
    # A step reads one row of the embedding table, and all of the rest.
    weights = language.parameters - language.vocab_size * language.hidden_size
    torch.set_num_threads(host.cores())
    for name, size in (("bfloat16", 2 * weights), ("int8", weights)):
        memory = WeightArena().allocate(size).view(torch.float32).fill_(1)  # on huge pages too
        times_s = timeit.repeat(memory.sum, number=1, repeat=100)
        median_s = statistics.median(times_s)
        print(
            f"{name}, {size / 1e6:.1f} MB, {host.cores()} threads: median {median_s * 1e3:.2f} ms "
            f"({size / median_s / 1e9:.1f} GB/s), best {min(times_s) * 1e3:.2f} ms"
        )


if __name__ == "__main__":
    main()
