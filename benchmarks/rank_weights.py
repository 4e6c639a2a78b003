"""Loads each rank's part of a language model, and counts the bytes of the tensors that it holds.

Usage: python benchmarks/rank_weights.py [--model NAME] [--size N] [--quantization int8]
"""

import argparse
import gc
from dataclasses import dataclass

import torch
from torch import Tensor

from epd.device.cpu import CpuDevice
from epd.models.family import Model
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd.models.shards import Shard
from epd.settings import DEFAULT_MODEL, DeviceSettings, Quantization


@dataclass(frozen=True)
class Unconnected:
    """A `Group` to load with, which takes no other rank."""

    shard: Shard

    def all_gather(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def live_bytes() -> int:
    gc.collect()
    storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def held_bytes(model: Model, shard: Shard, quantization: Quantization) -> tuple[int, int]:
    """In the layers, and with the token table and the output head."""
    kernels, before = CpuDevice(DeviceSettings()).kernels, live_bytes()
    weights = Weights(model.checkpoint.weight_files)
    load = Loader(weights, kernels, quantization, group=Unconnected(shard))
    decoder = model.load_decoder(load, max_model_len=2)
    del load, weights
    loaded = live_bytes()
    decoder._layers.clear()
    return loaded - live_bytes(), loaded - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--size", type=int, default=2)
    parser.add_argument("--quantization", choices=("none", "int8", "fp8"), default="none")
    flags = parser.parse_args()
    model = open_model(flags.model)
    model.language.check_ranks(flags.size)
    whole_layers, whole = held_bytes(model, Shard(), flags.quantization)
    print(f"one device: layers {whole_layers / 1e6:.1f} MB, in all {whole / 1e6:.1f} MB")
    for rank in range(flags.size):
        layers, in_all = held_bytes(model, Shard(rank, flags.size), flags.quantization)
        print(
            f"rank {rank} of {flags.size}: layers {layers / 1e6:.1f} MB "
            f"({layers / whole_layers:.1%}), in all {in_all / 1e6:.1f} MB ({in_all / whole:.1%})"
        )


if __name__ == "__main__":
    main()
