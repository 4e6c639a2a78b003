"""Turns a stream of tokens into text, holding back what a stop string may yet claim."""

import codecs
from collections.abc import Collection

from epd_gateway.request import Options
from epd_gateway.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        options: Options,
        drop_leading_space: bool = False,
        kept: Collection[int | None] = (),
    ) -> None:
        """The special tokens in `kept` are never skipped."""
        self._token_bytes = tokenizer.token_bytes
        self._options = options
        self._stop = [stop for stop in options.stop if stop]
        self._drop_space = drop_leading_space
        self._skipped = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        self._kept = kept
        self._partial = b""  # of a character
        self._held = ""
        self._tokens = 0
        self.stopped_by: str | None = None

    def push(self, token: int) -> str:
        """The text that is now certain. It ends at a stop string, which sets `stopped_by`."""
        self._tokens += 1
        if token in self._skipped and token not in self._kept:
            return ""
        data = self._partial + self._token_bytes(token)
        new, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if new and self._drop_space:
            new, self._drop_space = new.removeprefix(" "), False
        return self._until_stop(self._held + new) if self._stop else new

    def skip(self) -> None:
        """Counts a token that is no part of this text towards `min_tokens`."""
        self._tokens += 1

    def finish(self) -> str:
        """What was held back. The bytes of a character that was cut off are dropped."""
        return self._held

    def _until_stop(self, text: str) -> str:
        if self._tokens > self._options.min_tokens and (match := self._first_stop(text)):
            start, self.stopped_by = match
            self._held = ""
            return text[:start] + self.stopped_by * self._options.include_stop_str_in_output
        certain = next(
            (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop)),
            len(text),
        )
        self._held = text[certain:]
        return text[:certain]

    def _first_stop(self, text: str) -> tuple[int, str] | None:
        """Of those that end in the new text: an earlier one came before `min_tokens`."""
        starts = ((text.find(s, max(len(self._held) - len(s) + 1, 0)), s) for s in self._stop)
        return min(((start, stop) for start, stop in starts if start >= 0), default=None)
