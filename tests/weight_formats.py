"""Times a token, and weighs the layers, in each weight format and with experts.

Usage: python -m tests.weight_formats [--tiny]

The checkpoints are random and about 1 GB each. Each has a server of its own, and they take turns.
A model's memory is its worker's, less that of a worker whose model has next to no weights.
"""

import argparse
import contextlib
import io
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import transformers

from epd import host
from tests.support import families, quantised
from tests.support.requests import completion
from tests.support.stack import Fleet

FORMATS = ("fp8_block", "w4a16", "awq")
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}


def write_checkpoints(root, scale):
    """By name, a folder and the name of the one to compare it with."""

    def make(name, kind="qwen3", **sizes):
        (root / name).mkdir()
        return families.text_model(root / name, kind, **HEADS, **sizes)

    dense = {"hidden_size": 2048 // scale, "intermediate_size": 6144 // scale}
    wide = make("bfloat16", num_hidden_layers=max(12 // scale, 1), **dense)
    models = {"none": (make("none"), None), "bfloat16": (wide, None)}
    for name in FORMATS:
        copy = shutil.copytree(wide, root / name)
        models[name] = quantised.quantise(copy, name, twin=False), "bfloat16"

    shared = {"hidden_size": 1024 // scale, "num_hidden_layers": max(8 // scale, 1)}
    inner = 512 // scale
    experts = {"num_experts": 40, "num_experts_per_tok": 8, "moe_intermediate_size": inner}
    models["active"] = make("active", intermediate_size=8 * inner, **shared), None
    models["experts"] = make("experts", "qwen3_moe", **experts, **shared), "active"
    return models


def token_ms(fleet, seed, tokens):
    body = completion("The quick brown fox", max_tokens=tokens, temperature=1, seed=seed)
    times = [time.perf_counter() for _ in fleet.events(body | {"logprobs": None})]
    return 1e3 * (times[-1] - times[0]) / (tokens - 1)


def measure(models, rounds, tokens):
    """By name, the worker's private bytes and a token's median time."""
    with contextlib.ExitStack() as running:
        fleets = {
            name: running.enter_context(Fleet(folder).with_workers("pd", threads=host.cores()))
            for name, (folder, _) in models.items()
        }
        times = {name: [] for name in fleets}
        for seed in range(rounds):
            for name, fleet in fleets.items():
                times[name].append(token_ms(fleet, seed, tokens))
        workers = {name: psutil.Process(fleet.one("pd").pid) for name, fleet in fleets.items()}
        return {
            name: (worker.memory_full_info().uss, statistics.median(times[name]))
            for name, worker in workers.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    tiny = parser.parse_args().tiny
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        transformers.logging.disable_progress_bar()
        os.environ["XDG_CONFIG_HOME"] = folder
        os.environ["EPD_KV_CACHE_MEMORY_BYTES"] = str(16 << 20)
        os.environ["EPD_MAX_MODEL_LEN"] = "128"
        models = write_checkpoints(Path(folder), scale=16 if tiny else 1)
        results = measure(models, rounds=1 if tiny else 7, tokens=4 if tiny else 32)
    empty, _ = results.pop("none")
    for name, (size, ms) in results.items():
        line = f"{name:10} {(size - empty) / 1e6:6.0f} MB {ms:7.2f} ms a token"
        if other := models[name][1]:
            other_size, other_ms = results[other]
            share = (size - empty) / (other_size - empty)
            line += f": {share:.1%} of {other}'s memory, and {other_ms / ms:.2f}x its speed"
        print(line)


if __name__ == "__main__":
    main()
