"""Where a reply's thinking begins and ends. The gateway and decode both read it off the tokens."""

from dataclasses import dataclass
from enum import Enum, auto

from epd.errors import InvalidRequest


@dataclass(frozen=True)
class Thinking:
    """protos/epd/v1/decode.proto explains the fields."""

    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    budget: int | None = None

    def __post_init__(self) -> None:
        if not self.closing:
            raise InvalidRequest("thinking needs a token that closes it", "thinking")


class Part(Enum):
    MARKER = auto()
    THOUGHT = auto()
    ANSWER = auto()


class ThinkingState:
    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self.may_open = bool(thinking.opening)
        self.is_open = not thinking.opening
        self.expected = thinking.opening  # the rest of the marker that is being written
        self.thought_tokens = 0

    def push(self, token: int) -> Part:
        """Takes the output's next token, and says what it belongs to."""
        in_marker = self.expected[:1] == (token,)
        self.expected = self.expected[1:] if in_marker else ()
        if self.may_open:
            self.may_open, self.is_open = False, in_marker
        if in_marker:
            return Part.MARKER
        if not self.is_open:
            return Part.ANSWER
        if token == self._thinking.closing[0]:
            self.is_open, self.expected = False, self._thinking.closing[1:]
            return Part.MARKER
        self.thought_tokens += 1
        return Part.THOUGHT
