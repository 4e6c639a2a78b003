"""A prompt's logprobs in replies: vLLM's `prompt_logprobs`, and where echoed tokens begin."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from epd_gateway.output import ScoredToken
from epd_gateway.text.tokenizer import Tokenizer

T = TypeVar("T")

_PIECE_TOKENS = 64


def pieces(tokens: Iterable[T]) -> Iterator[list[T]]:
    """For a stream, none of whose messages should grow with the prompt."""
    rest = iter(tokens)
    while piece := list(itertools.islice(rest, _PIECE_TOKENS)):
        yield piece


def entries(
    tokens: Iterable[ScoredToken], top: int, spell: Callable[[int], str]
) -> Iterator[dict[str, Any] | None]:
    """For each, by token id: itself, and then the `top` likeliest tokens in its place."""
    for scored in tokens:
        if scored.logprob is None:
            yield None
            continue
        ranked = [(scored.rank, (scored.token, scored.logprob))]
        ranked += enumerate(scored.top_logprobs[:top], start=1)
        yield {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": spell(token)}
            for rank, (token, logprob) in ranked
        }


def text_offsets(text: str, tokens: Iterable[int], tokenizer: Tokenizer) -> Iterator[int]:
    """In characters. A tokenizer may add what the text lacks: a special token, or a space."""
    data, start, offset = text.encode(), 0, 0
    for token in tokens:
        yield offset
        spelt = tokenizer.token_bytes(token)
        if not data.startswith(spelt, start):
            spelt = b"" if tokenizer.is_special(token) else spelt.removeprefix(b" ")
        offset += sum(byte & 0xC0 != 0x80 for byte in data[start : start + len(spelt)])
        start += len(spelt)
