"""How much an engine has to do at this moment, for prefill and for decode.

A request holds its decode blocks while it waits for the encoder and for prefill, so a slow stage
fills the queues of those behind it. Only work that could run now counts here.
"""

from epd.demand import Work
from epd.engine.scheduler import Scheduler
from epd.roles import Roles

_FULL_PREFILL_STEP, _FULL_DECODE_STEP = 9.0, 3.0
"""About how many times as long a full step takes as the smallest, which only reads the weights."""


def engine_demand(scheduler: Scheduler, seconds_per_token: float | None) -> dict[Roles, Work]:
    ready_tokens = running_tokens = streams = stream_blocks = reserved = 0
    for sequence in scheduler.admitted:
        reserved += sequence.sampling is not None
        if sequence.sampling and sequence.allowed > sequence.prefill_len:
            streams += 1
            stream_blocks += len(sequence.block_table)
        else:
            running_tokens += sequence.in_flight
            ready_tokens += max(sequence.runnable, 0)

    limits, pool = scheduler.limits, scheduler.cache.pool
    prefill = _share(running_tokens / limits.max_num_batched_tokens, _FULL_PREFILL_STEP)
    pinned = min(stream_blocks, pool.size - pool.free)  # streams may share a prefix
    decode = _share(max(streams / limits.max_num_seqs, pinned / pool.size), _FULL_DECODE_STEP)
    # Of those that wait, decode is to blame for the share that streams have of those inside.
    waiting = sum(sequence.sampling is not None for sequence in scheduler.waiting)
    return {
        Roles.PREFILL: Work(prefill, ready_tokens * (seconds_per_token or 0.0)),
        Roles.DECODE: Work(decode * (1 + waiting / max(reserved, 1))),
    }


def _share(fullness: float, full_step: float) -> float:
    """Of the tokens a second that full steps give, which is what adds up over workers.

    Busy time would not do, since small steps keep a device as busy as large ones. Nor would
    fullness: two workers' streams would seem to fit in one, where slower steps keep them longer.
    """
    fullness = min(fullness, 1.0)
    return fullness * full_step / (1 + fullness * (full_step - 1))
