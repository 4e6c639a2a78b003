"""Follows a reply through the text that its request predicts, and finds the place after an edit.

Decode proposes from it and the gateway counts with it. It is a function of the prediction and the
reply, so the counts are the same whatever was proposed, and on whichever workers.
"""

from collections.abc import Iterable

_REACH = {3: None, 2: 64, 1: 8}
"""How far past the edit the reply's last tokens may be found, by their number. None is anywhere."""


class Prediction:
    def __init__(self, tokens: Iterable[int]) -> None:
        # A character for each token, since `str.find` needs no index and runs in C.
        self._text = "".join(map(chr, tokens))
        self._appeared = bytearray(len(self._text))
        self.reply_len = 0
        self._latest = ""  # of the reply
        self._uncounted = 0  # the reply's tokens since the last one that was found
        self._place: int | None = 0  # of the token that should come next
        self._edit = 0  # the end of the last token that came as expected

    def __len__(self) -> int:
        return len(self._text)

    @property
    def accepted(self) -> int:
        """How many of its tokens have appeared in the reply."""
        return self._appeared.count(1)

    @property
    def is_in_step(self) -> bool:
        """False while the place is lost, or was found again and no token has yet confirmed it."""
        return self._place == self._edit

    def ahead(self, most: int) -> list[int]:
        """What should come next. Empty while the reply says something else."""
        if self._place is None:
            return []
        return list(map(ord, self._text[self._place : self._place + most]))

    def push(self, token: int) -> None:
        """The reply's next token."""
        self.reply_len += 1
        self._latest = self._latest[1 - max(_REACH) :] + chr(token)
        if self._place is not None and self._text.startswith(self._latest[-1], self._place):
            self._place = self._edit = self._place + 1
            found = 1
        else:
            self._place, found = self._find_place()
        self._uncounted += 1
        if self._place is not None:
            found, self._uncounted = min(found, self._uncounted), 0
            self._appeared[self._place - found : self._place] = b"\1" * found

    def _find_place(self) -> tuple[int | None, int]:
        """With the number of the reply's last tokens that lead up to it."""
        for count, reach in _REACH.items():
            if len(latest := self._latest[-count:]) < count:
                continue
            start = self._text.find(latest, self._edit, reach and self._edit + reach)
            if start < 0 and reach is None:
                start = self._text.rfind(latest)
            if start >= 0:
                return start + count, count
        return None, 0
