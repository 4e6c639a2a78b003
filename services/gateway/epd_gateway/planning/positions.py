"""Finds the media's spans among a prompt's tokens, and gives every token its position."""

import contextlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from epd.errors import InvalidRequest
from epd.models.language import DecoderConfig
from epd.models.layout import Grid
from epd.plan import Span, text_positions
from epd_gateway.media.units import Item


def place_media(
    items: Sequence[Item], tokens: list[int], language: DecoderConfig
) -> tuple[tuple[Span, ...], NDArray[np.int32]]:
    placed: list[tuple[Span, Grid | None]] = []
    # By token id, since a template may put a message's pictures before its videos.
    ends: dict[int, int] = {}
    for item in items:
        token = item.layout.token_id
        for layout in item.layout.spans:
            start = _find_run(tokens, token, layout.length, ends.get(token, 0))
            units = tuple(item.units[index] for index in layout.units)
            placed.append((Span(start, layout.length, units, layout.recipe), layout.grid))
            ends[token] = start + layout.length
    placed.sort(key=lambda pair: pair[0].start)

    positions = _positions(len(tokens), language.position_axes, placed)
    if positions.max(initial=-1) >= len(tokens) + language.spare_positions:
        raise InvalidRequest("the video lasts longer than this model's positions can count")
    return tuple(span for span, _ in placed), positions.astype(np.int32)


def _find_run(tokens: list[int], token: int, length: int, after: int) -> int:
    with contextlib.suppress(ValueError):
        start = tokens.index(token, after)
        if tokens[start : start + length].count(token) == length:
            return start
    raise InvalidRequest("the prompt's media tokens do not match its media")


def _positions(
    length: int, axes: int, placed: Sequence[tuple[Span, Grid | None]]
) -> NDArray[np.int64]:
    """Grids that touch count from one origin, and text goes on after their largest position."""
    positions = text_positions(length, axes).astype(np.int64)
    end = following = origin = 0  # `following` is the position of a text token at `end`
    for span, grid in placed:
        if grid is None:
            continue
        if span.start > end:
            positions[end : span.start] += following - end
            origin = following = following + span.start - end
        positions[span.start : span.end] = grid.offsets().astype(np.int64) + origin
        end, following = span.end, max(following, int(positions[span.end - 1].max()) + 1)
    positions[end:] += following - end
    return positions
