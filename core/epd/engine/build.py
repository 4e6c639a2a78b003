"""Puts an engine together: loads the language model, sizes the pool and warms the kernels."""

import itertools
import logging
from collections import Counter
from functools import partial

from epd.engine.device import Device
from epd.engine.device_thread import DeviceThread
from epd.engine.head_start import HeadStart
from epd.engine.kv_store import KvStore
from epd.engine.loop import Engine
from epd.engine.memory import gibibytes, pool_blocks
from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.runner import Runner, graph_sizes
from epd.engine.scheduler import Limits, Scheduler
from epd.engine.sequence import Chunk, Sample, Sequence
from epd.errors import StartupError
from epd.fleet.announcer import Holdings
from epd.keys import fingerprint_digest
from epd.models.family import Model
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.plan import MAX_LOGPROBS, Plan, Sampling, Ticket, text_positions
from epd.settings import EngineSettings
from epd_kernels.ops import BLOCK_SIZES

log = logging.getLogger(__name__)

_CPU_GRAPHS = 8

_TOUCH_AHEAD_TOKENS = 1536
"""A host backs a pool as it is first written, which on a virtual machine can take 4 ms a MB."""

_WARM_SAMPLING = Sampling(
    max_tokens=1, temperature=1, top_k=2, top_p=0.5, presence_penalty=1, logprobs=MAX_LOGPROBS
)


def fingerprint(model: Model, device: Device, *, block_size: int | None = None) -> dict[str, str]:
    """The named fields that the vision tower's bits depend on, or with a `block_size` the KV's."""
    kernels = device.kernels
    fields = {
        "weights": model.checkpoint.weights_digest,
        "config": model.checkpoint.config_digest,
        "dtype": str(kernels.dtype).removeprefix("torch."),
        "kernels": kernels.name,  # in any mode, since a block's layout is the backend's own
        "exact": kernels.exact,
    }
    if block_size is not None:
        fields |= {"block_size": block_size, "quantization": device.quantization}
    if kernels.exact:
        fields |= {"numerics": kernels.numerics_version, "device_class": kernels.device_class}
    return {name: str(value) for name, value in fields.items()}


def build_engine(
    model: Model,
    max_len: int,
    settings: EngineSettings,
    device: Device,
    holdings: Holdings,
    counters: Counter[str],
    *,
    samples: bool,
) -> Engine:
    block_size = settings.block_size
    if block_size not in BLOCK_SIZES:
        raise StartupError(f"--block-size must be one of {BLOCK_SIZES}, not {block_size}")
    limits = _limits(settings, max_len, device, samples)
    device.keep_room_for_steps()  # of an encoder in this process
    weights = Weights(model.checkpoint.weight_files)
    decoder = model.load_decoder(
        Loader(weights, device.kernels, device.quantization), max_len, samples=samples
    )
    device.loaded()
    head_start = HeadStart()

    def start(blocks: int) -> Runner:
        store = KvStore(model.language, blocks, block_size, device)
        runner = Runner(decoder, model.vision, store, limits, device, head_start.end)
        if samples:
            runner.capture_graphs(_graph_sizes(settings.enforce_eager, limits, device))
        # After the capture, which empties the allocator: the peak must hold graphs and a step.
        _warm_up(runner, model, limits, samples, thorough=device.is_gpu)
        return runner

    # A rehearsal without a pool shows how much memory the steps and the graphs need.
    block_bytes = start(0).store.block_bytes
    device.keep_room_for_steps()
    least = -(-max_len // block_size)
    blocks = pool_blocks(device.memory(), settings.kv_cache_memory_bytes, block_bytes, least)
    runner = start(blocks)
    log.info("KV pool: %d tokens, %s", blocks * block_size, gibibytes(blocks * block_bytes))

    pool = BlockPool(blocks, on_forget=holdings.remove)
    caching = settings.enable_prefix_caching
    cache = PrefixCache(pool, block_size, caching, runner.store.copy, holdings.add)
    probe = partial(_warm_up, runner, model, limits, samples, thorough=False)
    step = partial(_step, runner, device)
    thread = DeviceThread("engine", step, probe, device.bind_thread, head_start)
    digest = fingerprint_digest(fingerprint(model, device, block_size=block_size))
    ahead = _TOUCH_AHEAD_TOKENS // block_size if samples and not device.is_gpu else 0
    return Engine(model, digest, Scheduler(cache, limits), runner.store, thread, counters, ahead)


def _step(runner: Runner, device: Device, chunks: list[Chunk]) -> list[Sample | None]:
    try:
        return runner.run(chunks)
    except Exception:
        # What it had launched still reads the staging buffers, and writes blocks soon to be freed.
        device.synchronize()
        raise


def _graph_sizes(enforce_eager: bool | None, limits: Limits, device: Device) -> list[int]:
    if enforce_eager is None and not device.is_gpu:
        # A CPU pays for each row of padding, and a large batch hides Python's share of a step.
        largest = min(limits.step_sequences, _CPU_GRAPHS) if device.kernels.name == "cpu" else 0
        return list(range(1, largest + 1))
    return [] if enforce_eager else graph_sizes(limits.step_sequences)


def _limits(settings: EngineSettings, max_len: int, device: Device, samples: bool) -> Limits:
    # A step that holds a long chunk is a pause in every stream, so decode takes smaller ones.
    default_tokens = (8192 if device.is_gpu else 512) // (4 if samples else 1)
    sequences = settings.max_num_seqs or (256 if device.is_gpu else 32)
    tokens = settings.max_num_batched_tokens or max(default_tokens, sequences)
    return Limits(max_len, tokens, min(sequences, tokens), settings.max_queued_requests)


def _warm_up(runner: Runner, model: Model, limits: Limits, samples: bool, thorough: bool) -> None:
    """Run steps in the scratch block. `thorough` ones compile every kernel and peak in memory."""
    store = runner.store

    def chunk(tokens: int, context: int) -> Chunk:
        length = context + (not samples)
        plan = Plan(b"", "", (0,) * length, text_positions(length, model.language.position_axes))
        sequence = Sequence(Ticket(), plan, store.block_size, _WARM_SAMPLING if samples else None)
        sequence.blocks = [store.scratch_block] * -(-context // store.block_size)
        return Chunk(sequence, context - tokens, context)

    runner.run([chunk(1, 1)])
    if not thorough:
        return
    longest = limits.max_len - 1
    doublings = itertools.takewhile(lambda n: n < limits.step_tokens, (2**i for i in range(32)))
    for tokens in (*doublings, limits.step_tokens):
        sequences = min(tokens, limits.step_sequences)
        piece = min(tokens, longest)
        runner.run([chunk(1, longest), *(chunk(1, 1) for _ in range(sequences - 1))])
        runner.run([chunk(piece, piece)])
        runner.run([chunk(piece, longest) for _ in range(min(tokens // piece, sequences))])
