"""Steps that belong to no sequence, and write only the scratch block."""

import numpy as np

from epd.engine.runner import Runner
from epd.engine.step import Chunk, History, NextToken, Step
from epd.plan import MAX_LOGPROBS, Sampling

_EVERY_KERNEL = Sampling(
    max_tokens=1, temperature=1, top_k=2, top_p=0.5, presence_penalty=1, logprobs=MAX_LOGPROBS
)


def run_smallest_step(runner: Runner) -> None:
    _run(runner, [(1, 1)])


def run_every_size(runner: Runner) -> None:
    """This compiles every kernel, and takes the most memory that any step will."""
    limits = runner.limits
    longest, most = limits.max_model_len - 1, runner.most_tokens
    for tokens in sorted({most, *(2**i for i in range(most.bit_length()))}):
        sequences, piece = min(tokens, limits.max_num_seqs), min(tokens, longest)
        _run(runner, [(1, longest)] + [(1, 1)] * (sequences - 1))
        _run(runner, [(piece, piece)])
        _run(runner, [(piece, longest)] * min(tokens // piece, sequences))


def _run(runner: Runner, shapes: list[tuple[int, int]]) -> None:
    """Each shape is a chunk's tokens, and its context with them."""
    store, next_token = runner.stores.kv, None
    if runner.sampler:
        row = runner.sampler.penalties.scratch_row
        next_token = NextToken(_EVERY_KERNEL, 0, None, row, History((0,), ()))

    def chunk(tokens: int, context: int) -> Chunk:
        positions = np.zeros((tokens, 1), np.int32)
        table = np.full(-(-context // store.block_size), store.scratch_block, np.int32)
        return Chunk(context - tokens, (0,) * tokens, positions, table, (), next_token)

    runner.start(Step(tuple(chunk(*shape) for shape in shapes)))()
