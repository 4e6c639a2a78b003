"""Measures what LoRA adapters cost, through `epd serve`, as a ratio to a server that has none.

Usage: python benchmarks/lora.py [--model NAME] [--tiny]

Each adapter has random weights of rank 16 on every linear layer of the language model.
"""

import argparse
import asyncio
import json
import os
import secrets
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import httpx
import torch
from safetensors.torch import save_file

from epd.models.family import Model
from epd.models.registry import open_model
from epd.models.tensor_index import read_index
from epd.settings import DEFAULT_MODEL
from epd_cli.bench.settings import TargetSettings
from epd_cli.bench.stack import serving

RANK = 16
ADAPTERS = ("a", "b", "c")
BASE = ""
WITHOUT = {"none loaded": [BASE] * 4}
WITH = {"base model only": [BASE] * 4, "one adapter": ["a"] * 4}
WITH["base and 3 adapters"] = [BASE, *ADAPTERS]


def write_adapter(model: Model, folder: Path) -> str:
    tensors = {}
    for name, stored in read_index(model.checkpoint.weight_files).items():
        module = name.removesuffix(".weight")
        if len(stored.shape) == 2 and (model.within_language(module) or "").startswith("layers."):
            outputs, inputs = stored.shape
            tensors[f"{module}.lora_A.weight"] = 0.01 * torch.randn(RANK, inputs)
            tensors[f"{module}.lora_B.weight"] = 0.01 * torch.randn(outputs, RANK)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return f"{folder.name}={folder}"


async def seconds(
    http: httpx.AsyncClient, models: Sequence[str], prompt: int, answer: int
) -> float:
    async def ask(model: str) -> None:
        body: dict[str, object] = {"model": model, "prompt": [100] * prompt, "temperature": 0}
        body |= {"max_tokens": answer, "ignore_eos": True, "cache_salt": secrets.token_hex(8)}
        (await http.post("/v1/completions", json=body)).raise_for_status()

    started = time.perf_counter()
    await asyncio.gather(*map(ask, models))
    return time.perf_counter() - started


async def measure(
    name: str, adapters: list[str], mixes: dict[str, list[str]], tiny: bool
) -> dict[str, list[float]]:
    """For each mix, the median seconds of four long prompts, of one stream, and of four."""
    prompt, answer, repeats = (20, 4, 1) if tiny else (512, 128, 5)
    with mock.patch.dict(os.environ, EPD_LORA_MODULES=json.dumps(adapters)):
        async with (
            serving("epd", TargetSettings(model=name)) as stack,
            httpx.AsyncClient(base_url=stack.url, timeout=600, trust_env=False) as http,
        ):
            await seconds(http, [BASE], prompt, answer)
            results: dict[str, list[float]] = {}
            for mix, models in mixes.items():
                for load in (models, prompt, 1), (models[-1:], 1, answer), (models, 1, answer):
                    times = [await seconds(http, *load) for _ in range(repeats)]
                    results.setdefault(mix, []).append(statistics.median(times))
            return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    model = open_model(options.model)
    with tempfile.TemporaryDirectory() as folder:
        adapters = [write_adapter(model, Path(folder, name)) for name in ADAPTERS]
        results = asyncio.run(measure(options.model, [], WITHOUT, options.tiny))
        results |= asyncio.run(measure(options.model, adapters, WITH, options.tiny))
    print(f"{'':20}{'4 prompts':>18}{'1 stream':>18}{'4 streams':>18}")
    for mix, times in results.items():
        pairs = zip(times, results["none loaded"], strict=True)
        print(f"{mix:20}" + "".join(f"{own:10.2f} s {own / plain:5.2f}" for own, plain in pairs))


if __name__ == "__main__":
    main()
