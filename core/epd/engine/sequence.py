"""One sequence in an engine. Only the event loop touches it."""

import math
from array import array
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from epd.engine.step import NO_STATE, Sample
from epd.errors import RequestError
from epd.keys import PrefixKeys
from epd.plan import Plan, Sampling, Ticket


class Constraint(Protocol):
    def allowed(self, tokens: list[int], start: int) -> NDArray[np.uint8] | None:
        """A bit per token id, the lowest first, for what may follow the output `tokens[start:]`.

        None allows all. The output only grows between calls. Asking twice gives the same answer.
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
        two_way_spans: bool = False,
    ) -> None:
        self.ticket = ticket
        self.rank = ticket.rank
        self.plan = plan
        self.sampling = sampling
        self._two_way_spans = two_way_spans
        self.prompt_len = len(plan.tokens) - generated
        self.tokens = list(plan.tokens)
        self.keys = PrefixKeys(plan, self.tokens, block_size)
        self.embeddings: dict[bytes, Any] = {}  # by unit key; only the runner looks inside
        self.constraint: Constraint | None = None

        self.admitted = False
        self.too_few_blocks = -math.inf  # the most spare blocks with which it was found not to fit
        self.block_table = array("i")  # which a step copies in one piece
        self.window_table = array("i")  # the same for sliding layers, mostly NO_BLOCK
        self.state = NO_STATE  # the slot of its recurrent state after `computed` tokens
        self.next_states: dict[int, int] = {}  # the slots that a step is filling, by length
        self.computed = 0
        self.pulled = 0  # tokens whose blocks have come. Past `computed`, they await their tail
        self.allowed = 0
        self.imports = 0  # copies of KV from elsewhere into its blocks that are under way
        self.samples: list[Sample] = []  # made by this engine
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

    def chunk_end(self, budget: int) -> int:
        """How far a step takes it. Only a span whose tokens see each other passes the budget."""
        end = self.computed + min(self.runnable, budget)
        cut = self._two_way_spans and next(self.plan.spans_within(end - 1, end), None)
        return cut.end if cut else end

    @property
    def may_sample(self) -> bool:
        return min(self.target, self.allowed) == len(self.tokens)

    @property
    def output_len(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def is_stream(self) -> bool:
        """Its client has had a token, from this worker or another, and waits for the next."""
        return self.output_len > 0

    @property
    def awaits_encoder(self) -> bool:
        spans = self.plan.spans
        return bool(spans) and max(self.computed, self.allowed) < spans[-1].end

    @property
    def runs_alone(self) -> bool:
        return self.ticket.alone and not self.samples
