"""One sequence in an engine, and the pieces of it that a step computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from epd.errors import RequestError
from epd.keys import PrefixKeys
from epd.plan import Plan, Sampling, Ticket


@dataclass(frozen=True)
class Sample:
    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Constraint(Protocol):
    def allowed(self, tokens: list[int], start: int) -> NDArray[np.uint8]:
        """A bit per token id, the lowest first, for what may follow the output `tokens[start:]`.

        The output only grows between calls. Asking twice gives the same answer.
        """


class Sequence:
    """`computed` chases `target`, but never passes `allowed`. Only the scheduler changes them.

    A sequence without `sampling` is being prefilled: it stops short of its last token.
    """

    def __init__(
        self,
        ticket: Ticket,
        plan: Plan,
        block_size: int,
        sampling: Sampling | None = None,
        generated: int = 0,
    ) -> None:
        self.ticket = ticket
        self.plan = plan
        self.sampling = sampling
        self.prompt_len = len(plan.tokens) - generated
        self.tokens = list(plan.tokens)
        self.keys = PrefixKeys(plan, self.tokens, block_size)
        self.embeddings: dict[bytes, Any] = {}  # by unit key; only the runner looks inside
        self.constraint: Constraint | None = None

        self.admitted = False
        self.blocks: list[int] = []
        self.computed = 0
        self.allowed = 0
        self.samples: list[Sample] = []
        self.ended = False
        self.error: RequestError | None = None
        self.on_change: Callable[[], None] = lambda: None

    @property
    def prefill_len(self) -> int:
        """Tokens whose KV may come from elsewhere. The last one is run for its logits."""
        return len(self.plan.tokens) - 1

    @property
    def target(self) -> int:
        return len(self.tokens) if self.sampling else self.prefill_len

    @property
    def runnable(self) -> int:
        return min(self.target, self.allowed) - self.computed

    @property
    def output_len(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def runs_alone(self) -> bool:
        return self.ticket.alone and not self.samples


@dataclass(frozen=True)
class Chunk:
    """The tokens `start` to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)
