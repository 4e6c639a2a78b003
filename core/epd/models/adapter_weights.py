"""Reads LoRA adapters' values, checks them, and names each adapter by its digest."""

import contextlib
import logging
import struct
from collections.abc import Mapping, Sequence

import torch

from epd import keys
from epd.errors import AdapterRefused, StartupError
from epd.models.adapters import Adapter, Update, open_adapters
from epd.models.family import Model
from epd.models.language import OUTPUT_HEAD
from epd.models.networks.lora import Adapters, Factors
from epd.models.networks.weights import Weights
from epd_kernels.ops import Kernels

log = logging.getLogger(__name__)

_DIGEST_KIND = "adapter/1"
"""Raised by any change that moves an adapter's bits and not the base model's."""


def load_adapters(values: Sequence[str], model: Model, kernels: Kernels) -> Adapters | None:
    """Those of --lora-modules, for a `Loader` to build into the layers."""
    read = {each.name: _read(each, model, kernels.dtype) for each in open_adapters(values, model)}
    digests = {name: _digest(factors) for name, factors in read.items()}
    for name, digest in digests.items():
        log.info("Adapter %r: %d projections, digest %.16s", name, len(read[name]), digest)
    return Adapters(read, digests, model.within_language, kernels) if read else None


def _read(adapter: Adapter, model: Model, dtype: torch.dtype) -> dict[str, Factors]:
    """By projection. They are copies, so that the digest holds if the file is then rewritten."""
    try:
        weights = Weights([adapter.file])
        with weights.kept_open():
            if adapter.saved_head:
                _check_head(weights, adapter.saved_head, model)
            read = [(each.projection, _factors(weights, each, dtype)) for each in adapter.updates]
        _check_untrained(adapter.name, [each for inside, each in read if not inside], model)
        return {projection: factors for projection, factors in read if projection}
    except StartupError as error:
        raise AdapterRefused(adapter.name, str(error)) from error


def _factors(weights: Weights, update: Update, dtype: torch.dtype) -> Factors:
    a, b = (weights.tensor(stored.key, *stored.shape) for stored in (update.a, update.b))
    a, b = a.float() * update.scale, b.clone()
    if not all(factor.to(dtype).isfinite().all() for factor in (a, b)):
        raise StartupError(f"{update.module} holds NaN, or a value too large for {dtype}")
    return Factors(update.module, a, b)


def _check_untrained(name: str, outside: Sequence[Factors], model: Model) -> None:
    """A target such as "q_proj" matches in the tower too, where training on text leaves B at 0."""
    if trained := next((each.module for each in outside if each.b.any()), None):
        raise StartupError(
            f"it changes {trained}, which is outside the language model "
            f"({' or '.join(model.language_prefixes)}). Adapters share the base model's vision "
            "tower and connector: merge this one, or train it without those"
        )
    if outside:
        log.info("Adapter %r: %d modules outside the language model are zero", name, len(outside))


def _check_head(weights: Weights, name: str, model: Model) -> None:
    """PEFT saves the head itself beside a LoRA of it, in case its vocabulary was changed."""
    base, saved = Weights(model.checkpoint.weight_files), weights.raw(name)
    prefixes = model.language_prefixes
    heads = [OUTPUT_HEAD, *(f"{prefix.partition('.')[0]}.{OUTPUT_HEAD}" for prefix in prefixes)]
    head = base.prefix([*heads, *(f"{prefix}.embed_tokens" for prefix in prefixes)], "weight")
    with contextlib.suppress(StartupError):  # it has another shape, or is quantised
        if torch.equal(saved, base.tensor(f"{head}.weight", *saved.shape).to(saved.dtype)):
            return
    raise StartupError(f"{name} differs from this model's output head")


def _digest(factors: Mapping[str, Factors]) -> str:
    """Of the numbers that are computed with, however the files spell and store them."""
    parts = (
        keys.digest(name, struct.pack("<2q", *each.shape), each.float().numpy().tobytes())
        for name, (_, a, b) in sorted(factors.items())
        for each in (a, b)
    )
    return keys.digest(_DIGEST_KIND, *parts).hex()
