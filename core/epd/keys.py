"""Makes every content key: BLAKE3 over length-prefixed fields, behind a version tag.

A key is a digest of all that went into the bytes that it names, so asking for one gives the right
bytes or a miss.
"""

import struct
from collections.abc import Mapping, Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from epd.plan import Plan, Sampling, Span

KEY_BYTES = 32

_VERSION = b"epd/1/"
_NOISE_MESSAGE = struct.Struct("<Q11s4Q")

_RECENT_BLOCKS = 48
"""A chat's last turn ended within this many blocks of the new prompt's end, as a rule."""


def digest(kind: str, *fields: bytes | memoryview | str) -> bytes:
    hasher = blake3()
    for field in (_VERSION + kind.encode(), *fields):
        data = field.encode() if isinstance(field, str) else field
        hasher.update(len(data).to_bytes(8, "little")).update(data)
    return hasher.digest()


def _integers(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def fingerprint_digest(fields: Mapping[str, str]) -> bytes:
    return digest(
        "fingerprint", *(part for name in sorted(fields) for part in (name, fields[name]))
    )


def adapted_fingerprint(language: bytes, adapter: str) -> bytes:
    """A plan's fingerprint under the LoRA adapter with that digest, or under none if it is empty.

    The first block's key starts from it, so no two adapters share any KV.
    """
    return digest("adapted", language, adapter) if adapter else language


def unit_key(
    fingerprint: bytes, cache_salt: str, shape: Sequence[int], pixels: memoryview
) -> bytes:
    return digest("unit", fingerprint, cache_salt, _integers(shape), pixels)


def noise_keys(samplings: Sequence[Sampling], output_lens: Sequence[int]) -> NDArray[np.int64]:
    """For each, the key of the random noise that picks the token after that much output.

    It is the start of `digest("noise", seed + choice + output_len)`, spelt out for speed.
    """
    tag, pack, hasher, keys = _VERSION + b"noise", _NOISE_MESSAGE.pack, blake3(), bytearray()
    for s, length in zip(samplings, output_lens, strict=True):
        keys += hasher.update(pack(len(tag), tag, 24, s.seed, s.choice, length)).digest()
        hasher.reset()
    return np.frombuffer(keys, "<i8")[:: KEY_BYTES // 8].copy()


class PrefixKeys:
    """Names every prefix of a growing list of tokens that starts with a plan's.

    The key of a prefix names the KV block that holds its last token, filled up to that token.
    """

    def __init__(self, plan: Plan, tokens: Sequence[int], block_size: int) -> None:
        self._plan = plan
        self._tokens = tokens
        self.block_size = block_size
        self._chain = [digest("root", plan.fingerprint, plan.cache_salt)]
        self._span_digests = {span.start: _span_digest(span) for span in plan.spans}

    def at(self, length: int) -> bytes:
        full, rest = divmod(length, self.block_size)
        while len(self._chain) <= full:
            self._chain.append(self._block_key(len(self._chain) - 1, self.block_size))
        return self._block_key(full, rest) if rest else self._chain[full]

    def blocks(self, first: int, length: int) -> list[bytes]:
        """Keys of the blocks from number `first` on that hold the first `length` tokens."""
        starts = range(first * self.block_size, length, self.block_size)
        return [self.at(min(start + self.block_size, length)) for start in starts]

    def _block_key(self, block: int, rows: int) -> bytes:
        start = block * self.block_size
        end = start + rows
        plan, tokens = self._plan, _integers(self._tokens[start:end])
        if (generated := start - len(plan.tokens)) >= 0:
            positions = _text_positions(
                plan.next_position + generated, rows, plan.positions.shape[1]
            )
            return digest("block", self._chain[block], tokens, positions)
        positions = plan.positions_of(start, end).astype(np.dtype("<i4")).tobytes()
        media = (
            _integers([span.start - start]) + self._span_digests[span.start]
            for span in plan.spans_within(start, end)
        )
        return digest("block", self._chain[block], tokens, positions, *media)


def _text_positions(first: int, count: int, axes: int) -> bytes:
    """The bytes of `Plan.positions_of` for generated tokens, in a fifth of its time."""
    return struct.pack(f"<{count * axes}i", *sorted([*range(first, first + count)] * axes))


def _span_digest(span: Span) -> bytes:
    units = (unit.key for unit in span.units)
    return digest("span", _integers([span.length, *span.recipe]), *units)


def is_indexed(blocks: int) -> bool:
    """Whether a prefix of this many blocks is always indexed: eight lengths per doubling are."""
    return blocks > 0 and blocks % (1 << max(blocks.bit_length() - 4, 0)) == 0


def lookup_lengths(plan: Plan, block_size: int) -> list[int]:
    """The prefix lengths of `plan` that a worker may have indexed, in ascending order.

    Workers index the lengths of `is_indexed`, the ends of spans, and the last full block of a
    prompt and of an answer.
    """
    full = (len(plan.tokens) - 1) // block_size
    blocks = (n for n in range(1, full + 1) if n > full - _RECENT_BLOCKS or is_indexed(n))
    return sorted({n * block_size for n in blocks} | {span.end for span in plan.spans})
