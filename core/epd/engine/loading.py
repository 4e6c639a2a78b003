"""Loads a rank's part of the language model, sizes the pool and warms the kernels."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from epd.device.base import Device, Tuning, padded_batch_sizes
from epd.device.collectives import Collectives
from epd.engine import warm_up
from epd.engine.kv_store import Stores
from epd.engine.ranks.pools import fit_pools
from epd.engine.runner import Runner
from epd.engine.sampler import Sampler
from epd.engine.scheduler import Limits
from epd.errors import StartupError
from epd.memory import Footprint, gibibytes
from epd.models.adapter_weights import load_adapters
from epd.models.draft import STATES, Draft
from epd.models.family import Model
from epd.models.networks.decoder import Decoder
from epd.models.networks.loader import Loader
from epd.models.networks.lora import Adapters
from epd.models.networks.weights import Weights
from epd.pool_size import PoolNeeds, PoolSize
from epd.roles import Roles
from epd.settings import Compute, EngineSettings
from epd_kernels.ops import BLOCK_SIZES

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    runner: Runner
    size: PoolSize
    adapters: Adapters | None


def load_runner(
    model: Model,
    roles: Roles,
    max_model_len: int,
    compute: Compute,
    device: Device,
    group: Collectives | None = None,
) -> Loaded:
    """Every rank of a worker runs this, and so warms up with the same steps."""
    settings, decodes = compute.engine, Roles.DECODE in roles
    if settings.block_size not in BLOCK_SIZES:
        raise StartupError(f"--block-size must be one of {BLOCK_SIZES}, not {settings.block_size}")
    limits = _limits(settings, max_model_len, device.tuning, decodes)
    device.reserve_peak_memory()  # of an encoder in this process
    adapters = load_adapters(settings.lora_modules, model, device.kernels)
    if adapters and group:
        adapters.check_same(group.exchange("adapters", adapters.digests))
    weights = Weights(model.checkpoint.weight_files)
    quantization = compute.device.quantization
    load = Loader(weights, device.kernels, quantization, group=group, adapters=adapters)
    decoder = model.load_decoder(load, max_model_len)
    del load, weights  # which keep their last file mapped
    if adapters:
        adapters.check_all_used()
    device.forget_peak_memory()
    start = partial(_start_runner, model, decoder, adapters, settings, limits, device, decodes)

    # A run without a pool shows how much memory the steps and the graphs need.
    start(PoolSize(0, 0))
    device.reserve_peak_memory()
    footprint = Footprint.estimate(model, compute, on_gpu=not device.tuning.computes_on_host)
    footprint = footprint.of_rank(group.shard) if group else footprint
    memory = device.memory()
    memory = replace(memory, used=memory.used + footprint.working_bytes(roles, max_model_len))
    needs = PoolNeeds.of(
        decoder.config,
        device.kernels.dtype.itemsize,
        settings.block_size,
        max_model_len=max_model_len,
        step_tokens=limits.max_num_batched_tokens,
        max_num_seqs=limits.max_num_seqs,
    )
    fit = partial(fit_pools, needs, group, device) if group else needs.fit
    size = fit(memory, settings.kv_cache_memory_bytes)
    runner = start(size)
    log.info("KV pool: %s", _described(needs, size, runner.stores))
    return Loaded(runner, size, adapters)


def load_draft_runner(draft: Draft, max_model_len: int, device: Device) -> Runner:
    """Before the served model, whose pool gets the memory that this leaves."""
    model, settings = draft.model, draft.compute.engine
    limits = _limits(settings, draft.context_length(max_model_len), device.tuning, decodes=True)
    device.reserve_peak_memory()  # of an encoder in this process
    weights = Weights(model.checkpoint.weight_files)
    load = Loader(weights, device.kernels, draft.compute.device.quantization)
    decoder = model.load_decoder(load, limits.max_model_len)
    del load, weights
    device.forget_peak_memory()
    blocks = -(-limits.max_model_len // settings.block_size)
    size = PoolSize(blocks, blocks if decoder.config.window else STATES * limits.max_num_seqs)
    return _start_runner(model, decoder, None, settings, limits, device, True, size)


def _described(needs: PoolNeeds, size: PoolSize, stores: Stores) -> str:
    held, block_size = "", stores.kv.block_size
    if stores.window:
        held = f", {size.tail_blocks * block_size} in sliding layers"
    elif stores.states:
        held = f", {size.tail_blocks} recurrent states"
    total = size.blocks * needs.block_bytes + size.tail_blocks * needs.tail_block_bytes
    return f"{size.blocks * block_size} tokens{held}, {gibibytes(total)}"


def _start_runner(
    model: Model,
    decoder: Decoder,
    adapters: Adapters | None,
    settings: EngineSettings,
    limits: Limits,
    device: Device,
    decodes: bool,
    size: PoolSize,
) -> Runner:
    language = decoder.config
    stores = Stores.of(language, size.blocks, size.tail_blocks, settings.block_size, device)
    sampler = Sampler(limits.max_num_seqs, language.vocab_size, device) if decodes else None
    runner = Runner(decoder, model.vision, sampler, stores, limits, device, adapters)
    if not settings.enforce_eager:
        sizes = device.graph_sizes if settings.enforce_eager is None else padded_batch_sizes
        mixed_sizes = device.mixed_graph_sizes(
            min(limits.max_num_batched_tokens, limits.max_model_len)
        )
        runner.capture_graphs(sizes(limits.max_num_seqs) if decodes else [], mixed_sizes)
    # After the capture, which empties the allocator: the peak must hold graphs and a step.
    warm_up.run_smallest_step(runner)
    if device.tuning.profiles_steps:
        warm_up.run_every_size(runner)
    device.synchronize()
    return runner


def _limits(settings: EngineSettings, max_model_len: int, tuning: Tuning, decodes: bool) -> Limits:
    # A step that holds a long chunk is a pause in every stream, so decode takes smaller ones.
    default_tokens = tuning.max_num_batched_tokens // (4 if decodes else 1)
    sequences = settings.max_num_seqs or tuning.max_num_seqs
    tokens = settings.max_num_batched_tokens or max(default_tokens, sequences)
    return Limits(max_model_len, tokens, min(sequences, tokens), settings.max_queued_requests)
