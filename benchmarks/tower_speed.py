"""Times one tile of an Idefics3 vision tower in float and in int8, in turns with OpenVINO.

Usage: python benchmarks/tower_speed.py [--openvino PYTHON] [--model NAME] [--rounds N]

PYTHON is that of a venv with openvino, nncf, transformers and torch. Its first run exports the
tower, which takes minutes. An error is that of the tile's embedding, relative to epd's in float.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from epd.models.family import Model
from epd.models.networks.loader import Loader
from epd.models.networks.normaliser import Normaliser
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd.settings import DEFAULT_MODEL, VisionQuantization
from epd_cli.console import SAMPLE_PICTURE
from epd_kernels.cpu import CpuKernels

Encode = Callable[[], tuple[float, Tensor]]
"""Gives the seconds that the tile took, and its embedding."""

SETTLE_S = 0.1  # for the last engine's threads to stop spinning


def sample_tiles(side: int) -> Tensor:
    """Each sample photo, and its mirror image: uint8 [tiles, side, side, 3]."""
    paths = sorted(SAMPLE_PICTURE.parent.glob("*.jpg"))
    photos = torch.from_numpy(np.array([Image.open(path).resize((side, side)) for path in paths]))
    return torch.cat([photos, photos.flip(2)])


def ours(model: Model, kernels: CpuKernels, flag: VisionQuantization, tiles: Tensor) -> Encode:
    assert model.vision
    weights = Weights(model.checkpoint.weight_files)
    tower = model.vision.load_tower(Loader.for_tower(weights, kernels, flag))

    @torch.inference_mode()
    def encode() -> tuple[float, Tensor]:
        started = time.perf_counter()
        (embedding,) = tower([tiles[:1]])
        return time.perf_counter() - started, embedding

    return encode


@contextlib.contextmanager
def openvino(
    options: argparse.Namespace, model: Model, normalised: Tensor
) -> Iterator[dict[str, Encode]]:
    exports = options.exports / model.checkpoint.weights_digest[:16]
    exports.mkdir(parents=True, exist_ok=True)
    np.save(exports / "tiles.npy", normalised.movedim(3, 1).contiguous().numpy())
    command = [options.openvino, Path(__file__).with_name("openvino_tower.py")]
    command += [model.checkpoint.folder, exports, exports / "tiles.npy", str(options.threads)]
    # CI is how OpenVINO and NNCF are told to send no usage statistics.
    env, pipe = os.environ | {"CI": "true"}, subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as peer:

        def answer() -> str:
            assert peer.stdout
            if not (line := peer.stdout.readline()):
                raise SystemExit("OpenVINO's process ended")
            return line

        def encode(name: str) -> tuple[float, Tensor]:
            print(name, file=peer.stdin, flush=True)
            return float(answer()), torch.from_numpy(np.load(exports / "embedding.npy"))

        yield {f"OpenVINO {name}": partial(encode, name) for name in json.loads(answer())}


def compare(engines: dict[str, Encode], rounds: int) -> None:
    embeddings = {name: encode()[1] for name, encode in engines.items()}
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, encode in engines.items():
            time.sleep(SETTLE_S)
            seconds[name].append(encode()[0])
    exact, base_s = embeddings["epd float32"], statistics.median(seconds["epd float32"])
    print(f"{'':28}{'median':>10}{'best':>10}{'speed':>8}{'error':>8}")
    for name, times in seconds.items():
        median_s, error = statistics.median(times), (embeddings[name] - exact).norm() / exact.norm()
        print(
            f"{name:28}{median_s * 1e3:7.0f} ms{min(times) * 1e3:7.0f} ms"
            f"{base_s / median_s:7.2f}x{error:8.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--openvino", metavar="PYTHON")
    parser.add_argument("--exports", type=Path, default=Path.home() / ".cache/epd/openvino")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--instruction-set", help="for epd's kernels")
    options = parser.parse_args()
    model, kernels = open_model(options.model), CpuKernels(options.threads, options.instruction_set)
    torch.set_num_threads(1)  # as in a worker
    tiles = sample_tiles(model.checkpoint.config["vision_config"]["image_size"])
    engines = {
        "epd float32": ours(model, kernels, "none", tiles),
        "epd int8": ours(model, kernels, "int8", tiles),
    }
    print(f"{kernels.instruction_set}, {options.threads} threads")
    with contextlib.ExitStack() as stack:
        if options.openvino:
            normalised = Normaliser(model.checkpoint.image_processor, kernels)(tiles)
            engines |= stack.enter_context(openvino(options, model, normalised))
        compare(engines, options.rounds)


if __name__ == "__main__":
    main()
