"""The named fields that a worker's bits depend on."""

from epd.models.checkpoint import Checkpoint
from epd.settings import Quantization, VisionQuantization
from epd_kernels.ops import Kernels


def vision_fingerprint(
    checkpoint: Checkpoint, kernels: Kernels, quantization: VisionQuantization
) -> dict[str, str]:
    # Absent when off, so that embeddings which were stored before the flag existed keep their keys.
    own = {} if quantization == "none" else {"vision_quantization": quantization}
    return _shared_fields(checkpoint, kernels) | own


def language_fingerprint(
    checkpoint: Checkpoint, kernels: Kernels, block_size: int, quantization: Quantization
) -> dict[str, str]:
    own = {"block_size": str(block_size), "quantization": quantization}
    return _shared_fields(checkpoint, kernels) | own


def _shared_fields(checkpoint: Checkpoint, kernels: Kernels) -> dict[str, str]:
    fields = {
        "weights": checkpoint.weights_digest,
        "config": checkpoint.config_digest,
        "dtype": str(kernels.dtype).removeprefix("torch."),
        "kernels": kernels.name,  # in any mode, since a block's layout is the backend's own
        "exact": str(kernels.exact),
    }
    if kernels.exact:
        fields |= {"numerics": str(kernels.numerics_version), "device_class": kernels.device_class}
    return fields
