"""Puts an encoder together: loads the vision tower, sizes its cache and warms the kernels."""

from collections import Counter

import torch
from torch import Tensor

from epd import host
from epd.engine.device import Device
from epd.engine.device_thread import DeviceThread
from epd.errors import StartupError
from epd.fleet.announcer import Holdings
from epd.models.family import Model
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.settings import EncoderSettings
from epd_encoder.cache import EmbeddingCache
from epd_encoder.encoder import Encoder
from epd_encoder.folder import EmbeddingFolder


def build_encoder(
    model: Model,
    cache_bytes: int,
    settings: EncoderSettings,
    device: Device,
    holdings: Holdings,
    counters: Counter[str],
) -> Encoder:
    vision = model.vision
    if vision is None:
        raise StartupError("this model reads text only, so it needs no encoder")
    host.return_large_buffers()
    tower = vision.load_tower(Loader(Weights(model.checkpoint.weight_files), device.kernels))

    @torch.inference_mode()
    def encode(units: list[Tensor]) -> list[Tensor]:
        embeddings = tower([device.upload(pixels) for pixels in units])
        return device.download(embeddings)

    # A CPU gains nothing from a batch of tiles, and the first of them would be ready later.
    step_patches = settings.max_batched_patches or (32768 if device.is_gpu else 1024)
    sample = torch.zeros(vision.sample_shape(), dtype=torch.uint8)
    if device.is_gpu:
        most = max(step_patches // vision.patches(vision.sample_shape()), 1)
        for count in sorted({most, *(2**i for i in range(most.bit_length()))}):
            encode([sample] * count)

    path = settings.cache_dir
    return Encoder(
        DeviceThread("encoder", encode, lambda: encode([sample]), device.bind_thread),
        EmbeddingCache(cache_bytes, holdings),
        EmbeddingFolder(path, settings.cache_dir_bytes) if path else None,
        step_patches,
        settings.max_queued_units,
        counters,
    )
