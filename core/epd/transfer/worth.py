"""Whether a prefix's KV is worth fetching, from a peer or from a tier."""

from epd.engine.loop import Engine
from epd.engine.sequence import Sequence


def prefix_bytes(engine: Engine, tokens: int) -> int:
    """Of that many tokens' blocks, and of the tail at their end."""
    store, tails = engine.store, engine.tail_store
    tail_blocks = min(tokens, engine.model.language.window) // store.block_size + 1
    tail_bytes = tail_blocks * tails.block_bytes if tails else 0
    return tokens * store.block_bytes // store.block_size + tail_bytes


def beats_computing(engine: Engine, sequence: Sequence, length: int, fetch_s: float) -> bool:
    """KV that covers media saves encoding it too, so that is always fetched."""
    if any(sequence.plan.spans_within(sequence.computed, length)):
        return True
    token_s = engine.seconds_per_token
    return token_s is None or fetch_s < (length - sequence.computed) * token_s
