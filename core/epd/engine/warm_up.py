"""Steps that belong to no sequence, and write only the scratch block."""

import numpy as np
from numpy.typing import NDArray

from epd.engine.kv_store import KvStore
from epd.engine.runner import Runner
from epd.engine.step import Chunk, FirstToken, Scored, Step
from epd.plan import MAX_LOGPROBS, Sampling

_GREEDY = Sampling(max_tokens=1)
_EVERY_KERNEL = Sampling(
    max_tokens=1,
    temperature=1,
    top_k=2,
    top_p=0.5,
    presence_penalty=1,
    logprobs=MAX_LOGPROBS,
    logit_bias={0: 1},
)


def run_smallest_step(runner: Runner) -> None:
    _run(runner, [(1, 1)])


def run_every_size(runner: Runner) -> None:
    """This compiles every kernel, and takes the most memory that any step will.

    The largest comes first, since its memory can serve the smaller ones but not the reverse.
    """
    limits = runner.limits
    longest, most = limits.max_model_len - 1, runner.most_tokens
    for tokens in sorted({most, *(2**i for i in range(most.bit_length()))}, reverse=True):
        sequences, piece = min(tokens, limits.max_num_seqs), min(tokens, longest)
        _run(runner, [(1, longest)] + [(1, 1)] * (sequences - 1))
        _run(runner, [(piece, piece)])
        _run(runner, [(piece, longest)] * min(tokens // piece, sequences))
        _score(runner, piece)
    _verify(runner, min(limits.most_sampled_rows, longest))


def _run(runner: Runner, shapes: list[tuple[int, int]]) -> None:
    """Each shape is a chunk's tokens, and its context with them."""
    sampler = runner.sampler
    mask = np.full(-(-sampler.vocabulary // 8), 255, np.uint8) if sampler else None

    def chunk(tokens: int, context: int, sampling: Sampling) -> Chunk:
        first_token = FirstToken(sampling, sampler.scratch_seat, (0,), 0, mask) if sampler else None
        return _chunk(runner, tokens, context)._replace(first_token=first_token)

    chunks = chunk(*shapes[0], _EVERY_KERNEL), *(chunk(*shape, _GREEDY) for shape in shapes[1:])
    runner.start(Step(chunks=chunks))()


def _verify(runner: Runner, rows: int) -> None:
    if sampler := runner.sampler:
        first = FirstToken(_EVERY_KERNEL, sampler.scratch_seat, (0,), proposed=(0,) * (rows - 1))
        runner.start(Step(chunks=(_chunk(runner, rows, rows)._replace(first_token=first),)))()


def _score(runner: Runner, tokens: int) -> None:
    indexes = np.arange(1, tokens + 1, dtype=np.int32)
    scored = Scored(indexes, np.zeros_like(indexes), MAX_LOGPROBS)
    runner.start(Step(chunks=(_chunk(runner, tokens, tokens)._replace(scored=scored),)))()


def _chunk(runner: Runner, tokens: int, context: int) -> Chunk:
    positions = np.zeros((tokens, 1), np.int32)
    table, window = _scratch_table(runner.stores.kv, context), runner.stores.window
    window_table = _scratch_table(window, context) if window else None
    chunk = Chunk(context - tokens, (0,) * tokens, positions, table, window_table=window_table)
    return chunk._replace(adapter=int(runner.has_adapters))  # any one runs the kernels of all


def _scratch_table(store: KvStore, context: int) -> NDArray[np.int32]:
    return np.full(-(-context // store.block_size), store.scratch_block, np.int32)
