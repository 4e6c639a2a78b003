"""Proposes the tokens that a constraint forces, and gives the masks that follow any proposal."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from epd.engine.step import Mask
from epd.plan import Sampling

_NARROW_BYTES = 256
"""Under a mask with more bytes that allow a token, no text is forced that is worth a proposal."""


class LookingAhead(ABC):
    """The base of a `Constraint`. A copy looks ahead, so a proposal leaves no trace in its state.

    llguidance can roll back, but not in every grammar, nor once a token has passed its limits.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling

    @abstractmethod
    def allowed(self, tokens: Sequence[int], start: int) -> Mask | None: ...

    @abstractmethod
    def likely(self) -> int | None:
        """The token with which the text that must come next is usually begun, if any must."""

    @abstractmethod
    def copy(self) -> Self: ...

    def look_ahead(
        self, tokens: Sequence[int], start: int, guess: tuple[int, ...], most: int
    ) -> tuple[tuple[int, ...], tuple[Mask | None, ...]]:
        mask = self.allowed(tokens, start)
        if not guess and not _is_narrow(mask):
            return (), ()
        ahead, output = self.copy(), list(tokens[start:])
        proposed: list[int] = []
        masks: list[Mask | None] = []
        while len(proposed) < most:
            token = guess[0] if guess and _allows(mask, guess[0]) else ahead._forced(mask)
            if token is None or token in self._sampling.stop_token_ids:
                break
            guess = guess[1:] if guess[:1] == (token,) else ()
            output.append(token)
            proposed.append(token)
            masks.append(mask := ahead.allowed(output, 0))
        return tuple(proposed), tuple(masks)

    def _forced(self, mask: Mask | None) -> int | None:
        if mask is None or not _is_narrow(mask):
            return None
        byte = int(mask.argmax())
        if np.count_nonzero(mask) == 1 and (bits := int(mask[byte])).bit_count() == 1:
            return 8 * byte + bits.bit_length() - 1
        # Forced text may end inside a longer token, so the model still has a choice.
        token = self.likely()
        return token if token is not None and _allows(mask, token) else None


def _is_narrow(mask: Mask | None) -> bool:
    return mask is not None and int(np.count_nonzero(mask)) <= _NARROW_BYTES


def _allows(mask: Mask | None, token: int) -> bool:
    return mask is None or (token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1))
