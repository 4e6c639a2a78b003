"""Proposes what followed the sequence's last few tokens where they stood before."""

from epd.engine.sequence import Sequence
from epd.engine.speculation.proposer import Guess

_LONGEST_MATCH = 8
"""A longer one is hardly likelier to go on."""

_RESUMES_WITHIN = 16
"""After a correction, a copy goes on within this many tokens of where it left its source."""


class _Text:
    """A sequence's tokens as the characters of a string, which C searches and nothing indexes."""

    def __init__(self) -> None:
        self._text = ""
        self._source = 0  # where the earlier place of the last `_matched` tokens ends
        self._matched = 0
        self._left_at = 0  # where the last long match ended

    def guess(self, tokens: list[int], most: int) -> Guess | None:
        new = "".join(map(chr, tokens[len(self._text) :]))
        self._text = text = self._text + new
        if self._matched >= _LONGEST_MATCH and text.startswith(new, self._source):
            self._source += len(new)
        else:
            self._search()
        if self._matched >= _LONGEST_MATCH:
            self._left_at = self._source
        if not self._matched:
            return None
        following = tokens[self._source : self._source + most]
        # A source that runs into the end is a loop, which goes round again.
        return Guess(tuple(following * -(-most // len(following)))[:most], self._grade())

    def _search(self) -> None:
        """For the longest match. Of equals, the one that resumes a copy, or else the latest."""
        text, end = self._text, len(self._text) - 1
        self._matched = 0
        while self._matched < _LONGEST_MATCH:
            suffix = text[-self._matched - 1 :]
            if (start := text.rfind(suffix, 0, end)) < 0:
                break
            self._matched, self._source = len(suffix), start + len(suffix)
            end = self._source
        if self._matched and self._left_at:
            first = max(self._left_at - self._matched, 0)
            last = min(self._left_at + _RESUMES_WITHIN, len(text) - 1)
            if (start := text.find(text[-self._matched :], first, last)) >= 0:
                self._source = start + self._matched

    def _grade(self) -> int:
        """Matches of 1, 2 or 3, 4 to 7, and more tokens. Those that resume a copy are apart."""
        resumes = self._left_at > 0 and 0 <= self._source - self._left_at <= _RESUMES_WITHIN
        return 2 * self._matched.bit_length() + resumes


class Repeats:
    name = "ngram"
    costly = False

    def __init__(self) -> None:
        self._texts: dict[Sequence, _Text] = {}

    async def propose(self, sequences: list[Sequence], most: int) -> list[Guess | None]:
        for sequence in sequences:
            if sequence not in self._texts:
                self._texts[sequence] = _Text()
        return [self._texts[s].guess(s.tokens, most) for s in sequences]

    def release(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)
