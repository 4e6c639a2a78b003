"""Puts an encoder together: loads the vision tower, sizes its cache and warms the kernels."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from epd import host
from epd.device.base import Device
from epd.device.executor import Executor
from epd.errors import StartupError
from epd.fleet.announcer import HeldKeys
from epd.memory import EmbeddingBudget
from epd.models.family import Model, Vision
from epd.models.layout import UnitShape
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.settings import EncoderSettings
from epd.telemetry.counters import Counters
from epd_encoder.cache import EmbeddingCache
from epd_encoder.encoder import Encoder, EncoderStep
from epd_encoder.folder import EmbeddingFolder


def build_encoder(
    model: Model,
    budget: EmbeddingBudget,
    settings: EncoderSettings,
    device: Device,
    held: HeldKeys,
    counters: Counters,
    max_model_len: int,
) -> Encoder:
    vision = model.vision
    if vision is None:
        raise StartupError("this model reads text only, so it needs no encoder")
    host.return_large_buffers()
    files, quantization = model.checkpoint.weight_files, settings.vision_quantization
    tower = vision.load_tower(Loader.for_tower(Weights(files), device.kernels, quantization))

    @torch.inference_mode()
    def encode(step: EncoderStep) -> list[Tensor]:
        with device.computing_picture():
            return device.download(tower([device.upload(pixels) for pixels in step.units]))

    step_patches = settings.max_batched_patches or device.tuning.max_batched_patches
    sample = torch.zeros(vision.sample_shape(), dtype=torch.uint8)
    largest_patches = math.inf
    if device.tuning.profiles_steps:
        largest = vision.largest_shape(max_model_len)
        largest_patches = max(vision.patches(largest), step_patches)
        device.forget_peak_memory()
        for step in _warm_up_steps(vision, sample, largest, step_patches):
            encode(step)

    path, probe = settings.cache_dir, partial(encode, EncoderStep((sample,)))
    return Encoder(
        Executor("encoder", device, lambda step: partial(encode, step), probe),
        EmbeddingCache(budget.capacity_bytes, held),
        budget,
        EmbeddingFolder(path, settings.cache_dir_bytes) if path else None,
        step_patches,
        largest_patches,
        settings.max_queued_units,
        counters,
    )


def _warm_up_steps(
    vision: Vision, sample: Tensor, largest: UnitShape, step_patches: int
) -> Iterator[EncoderStep]:
    """These compile every kernel, and take the most memory that any step will.

    The largest comes first, so that the others reuse its memory and do not add to the peak.
    """
    sample_patches, largest_patches = map(vision.patches, (vision.sample_shape(), largest))
    count = max(step_patches // largest_patches, 1)
    fillers = max(-(-(step_patches - count * largest_patches) // sample_patches), 0)
    yield EncoderStep((torch.zeros(largest, dtype=torch.uint8),) * count + (sample,) * fillers)
    most = max(step_patches // sample_patches, 1)
    for count in sorted({most, *(2**i for i in range(most.bit_length()))}, reverse=True):
        yield EncoderStep((sample,) * count)
