"""What --quantization means for a checkpoint that is already in that format."""

import logging
from dataclasses import replace

from epd.models.family import Model
from epd.models.formats import quantization_config
from epd.settings import Compute

log = logging.getLogger(__name__)


def as_published(compute: Compute, model: Model) -> Compute:
    """Lines for vLLM say `--quantization fp8` of a checkpoint in FP8, and mean no more rounding."""
    declared = quantization_config(model.checkpoint.read_json("config.json")) or {}
    if compute.device.quantization != "fp8" or declared.get("quant_method") != "fp8":
        return compute
    log.info("--quantization has no effect: the checkpoint is in FP8 already")
    return replace(compute, device=replace(compute.device, quantization="none"))
