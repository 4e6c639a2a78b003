"""How much an engine has to do at this moment, for prefill and for decode.

A request holds its decode blocks while it waits for the encoder and for prefill, so a slow stage
fills the queues of those behind it. Only work that could run now counts here.
"""

from epd.demand import Work
from epd.engine.scheduler import Scheduler
from epd.roles import Roles


def engine_demand(scheduler: Scheduler, seconds_per_token: float | None) -> dict[Roles, Work]:
    prompt_tokens = streams = stream_blocks = reserved = 0
    for sequence in scheduler.admitted:
        reserved += sequence.sampling is not None
        if sequence.sampling and sequence.allowed > sequence.prefill_len:
            streams += 1
            stream_blocks += len(sequence.block_table)
        else:
            prompt_tokens += max(min(sequence.allowed, sequence.target) - sequence.computed, 0)

    # One stream keeps a device as busy as many do, so decode is measured by how full it is.
    pool = scheduler.cache.pool
    pinned = min(stream_blocks, pool.size - pool.free)  # streams may share a prefix
    fullness = max(streams / scheduler.limits.max_num_seqs, pinned / pool.size)
    # Of those that wait, decode is to blame for the share that streams have of those inside.
    waiting = sum(sequence.sampling is not None for sequence in scheduler.waiting)
    return {
        Roles.PREFILL: Work(prompt_tokens > 0, prompt_tokens * (seconds_per_token or 0.0)),
        Roles.DECODE: Work(fullness * (1 + waiting / max(reserved, 1))),
    }
