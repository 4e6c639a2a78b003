"""Turns a stream of tokens into text, holding back what a stop string may yet claim."""

import codecs
from collections.abc import Sequence

from epd_gateway.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], drop_leading_space: bool) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._drop_space = drop_leading_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that is now certain. It ends before a stop string, which sets `stopped`."""
        if self._tokenizer.is_special(token):
            return ""
        new = self._utf8.decode(self._tokenizer.token_bytes(token))
        if new and self._drop_space:
            new, self._drop_space = new.removeprefix(" "), False
        text = self._held + new
        if matches := [index for stop in self._stop if (index := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        certain = next(
            (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop)),
            len(text),
        )
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back. The bytes of a character that was cut off are dropped."""
        return self._held
