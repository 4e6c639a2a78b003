"""Puts an engine together around a runner: its caches, its scheduler and its executor."""

from collections.abc import Callable
from functools import partial

from epd.device.base import Device
from epd.device.executor import Executor
from epd.device.fingerprint import language_fingerprint
from epd.engine import warm_up
from epd.engine.loading import load_runner
from epd.engine.loop import Engine
from epd.engine.pacing import Pacer, announcing_pictures
from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.ranks.links import Ranks
from epd.engine.ranks.lockstep import Leader
from epd.engine.ranks.stores import spread
from epd.engine.scheduler import Scheduler
from epd.engine.snapshot_cache import SnapshotCache
from epd.engine.speculation.predicted import Predicted
from epd.engine.speculation.proposer import Proposer
from epd.engine.speculation.repeats import Repeats
from epd.engine.speculation.speculator import Speculator
from epd.engine.window_cache import WindowCache
from epd.models.family import Model
from epd.roles import Roles
from epd.settings import Compute
from epd.telemetry.counters import Counters


def build_engine(
    model: Model,
    roles: Roles,
    max_model_len: int,
    compute: Compute,
    device: Device,
    counters: Counters,
    *,
    on_indexed: Callable[[bytes], None],
    on_evicted: Callable[[bytes], None],
    ranks: Ranks | None = None,
    drafter: Proposer | None = None,
) -> Engine:
    """`roles` are all of the worker's, since its pool gets the memory that they leave."""
    settings, quantization = compute.engine, compute.device.quantization
    block_size, caching = settings.block_size, settings.enable_prefix_caching
    group, decodes = ranks.group if ranks else None, Roles.DECODE in roles
    runner, size, adapters = load_runner(model, roles, max_model_len, compute, device, group)
    stores, limits = runner.stores, runner.limits
    if ranks:
        stores = spread(stores, model.language, ranks, device)
        leader = Leader(runner, ranks, device, stores, model.vision)
        start, probe = leader.start, leader.probe
    else:
        start, probe = runner.start, partial(warm_up.run_smallest_step, runner)
    executor = Executor("engine", device, announcing_pictures(start, device), probe)

    copy = stores.kv.copy_later
    for_blocks = BlockPool(size.blocks, on_evicted), block_size, caching, copy, on_indexed
    cache, tails = PrefixCache(*for_blocks), BlockPool(size.tail_blocks)
    if stores.window:
        step_tokens = limits.max_num_batched_tokens + model.language.longest_two_way_span
        sizes = model.language.window, step_tokens // block_size + 1
        cache = WindowCache(*for_blocks, tails, *sizes, stores.window.copy_later)
    elif stores.states:
        cache = SnapshotCache(*for_blocks, tails)
    asked = settings.async_scheduling
    looks_ahead = device.tuning.async_scheduling if asked is None else asked
    scheduler = Scheduler(cache, limits)
    speculator = None
    if settings.speculation and decodes:
        proposers: list[Proposer] = [Predicted(), Repeats()]
        proposers += [drafter] if drafter else []
        speculator = Speculator(scheduler, proposers, model.language.vocab_size, counters)
    return Engine(
        model,
        language_fingerprint(model.checkpoint, device.kernels, block_size, quantization),
        scheduler,
        stores,
        executor,
        counters,
        prefault_blocks=device.tuning.prefault_tokens // block_size,
        steps_in_flight=2 if looks_ahead else 1,
        mask_timeout_s=settings.mask_timeout_s,
        adapters=adapters.digests if adapters else None,
        rest=Pacer(scheduler, device, settings.reading_pace, counters).rest,
        speculator=speculator,
    )
