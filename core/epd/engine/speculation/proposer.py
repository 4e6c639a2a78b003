"""What guesses a sequence's next tokens. A wrong guess costs time, and never changes a token."""

from typing import NamedTuple, Protocol

from epd.engine.sequence import Sequence

GRAMMAR = "grammar"
"""The name of a sequence's constraint as a proposer. It works where its masks are made."""


class Guess(NamedTuple):
    """What may follow `sequence.tokens`."""

    tokens: tuple[int, ...]
    grade: int = 0
    """One of a few kinds, such as short and long matches. Each kind's hits are counted apart."""


class Proposer(Protocol):
    """It is called on the event loop, and reads sequences without changing them."""

    name: str
    costly: bool
    """If so, it is asked only where no other has a good guess, and its time counts as a cost."""

    async def propose(self, sequences: list[Sequence], most: int) -> list[Guess | None]:
        """Up to `most` tokens for each. The next step waits for this.

        A sequence may have gained any number of tokens since the last call. It gains none during
        this one, but it may end and be released. A costly proposer is first asked for none, to read
        what it has missed, so that this does not count as the time of a token.
        """

    def release(self, sequence: Sequence) -> None:
        """It will not be asked about again, and may never have been."""
