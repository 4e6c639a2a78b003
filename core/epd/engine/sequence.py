"""One sequence in an engine. Only the event loop touches it."""

import math
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from epd.engine.step import NO_STATE, Mask, Sample
from epd.errors import RequestError
from epd.keys import PrefixKeys
from epd.plan import Plan, Sampling, Ticket
from epd.scoring import Scores, Scoring


class Constraint(Protocol):
    def allowed(self, tokens: list[int], start: int) -> Mask | None:
        """What may follow the output `tokens[start:]`.

        None allows all. The output only grows between calls. Asking twice gives the same answer.
        """

    def look_ahead(
        self, tokens: list[int], start: int, guess: tuple[int, ...], most: int
    ) -> tuple[tuple[int, ...], tuple[Mask | None, ...]]:
        """Up to `most` tokens to propose, and what `allowed` would say after each.

        They are its own, or what it allows of `guess`. It follows `allowed`, and changes no state.
        """


class Proposal(NamedTuple):
    """Tokens that may follow a sequence's own."""

    proposer: str = ""
    tokens: tuple[int, ...] = ()
    grade: int = 0
    masks: tuple[Mask | None, ...] = ()  # under a constraint, for what follows each
    room: int = 0  # how many tokens the constraint may propose in their place


class Verdict(NamedTuple):
    """Of a token that was proposed, or that stands where `rejected` proposed ones would have."""

    proposer: str
    rejected: int = 0


class Sequence:
    """`planned` chases `target` as far as `allowed`, and `computed` follows as steps answer.

    Only the scheduler changes them, and speculation for the length of a step. A sequence without
    `sampling` is being prefilled: it stops short of its last token.
    """

    # Past thirty attributes Python keeps them in a dictionary, and every step reads many.
    __slots__ = (
        "_stop_tokens", "_ticket_rank", "_two_way_spans", "admitted", "allowed", "block_table",
        "computed", "constraint", "embeddings", "ended", "error", "extra", "imports",
        "in_flight", "keys", "mask", "masks_s", "most_tokens", "next_states", "on_change",
        "plan", "prefill_len", "prompt_len", "proposal", "pulled", "reusable_len", "samples",
        "sampling", "scores", "scoring", "state", "ticket", "tokens", "too_few_blocks",
        "verdicts", "window_table",
    )  # fmt: skip

    def __init__(
        self,
        ticket: Ticket,
        plan: Plan,
        block_size: int,
        sampling: Sampling | None = None,
        generated: int = 0,
        two_way_spans: bool = False,
        scoring: Scoring | None = None,
    ) -> None:
        self.ticket = ticket
        self._ticket_rank = ticket.rank
        self.extra = False  # beyond its request's share of the batch
        self.plan = plan
        self.sampling = sampling
        self._two_way_spans = two_way_spans
        self.prompt_len = len(plan.tokens) - generated
        self.prefill_len = len(plan.tokens) - 1
        """Tokens that need KV before decode can start. The last one is run for its logits."""
        self.scoring = scoring
        self.reusable_len = scoring.reusable_len(plan) if scoring else self.prefill_len
        """Tokens whose KV may come from elsewhere: a cache, a peer or a tier."""
        self.most_tokens = self.prompt_len + (sampling.max_tokens if sampling else 0)
        self._stop_tokens = frozenset(sampling.stop_token_ids if sampling else ())
        self.tokens = list(plan.tokens)
        self.keys = PrefixKeys(plan, self.tokens, block_size)
        self.embeddings: dict[bytes, Any] = {}  # by unit key; only the runner looks inside
        self.constraint: Constraint | None = None
        self.mask: Mask | None = None  # the constraint's, for the token after the first `allowed`
        self.masks_s = 0.0  # the processor time that its masks have taken
        self.proposal: Proposal | None = None  # for its next step, until that has answered
        self.verdicts: dict[int, Verdict] = {}  # by the number of a sample

        self.admitted = False
        self.too_few_blocks = -math.inf  # the most spare blocks with which it was found not to fit
        self.block_table = array("i")  # which a step copies in one piece
        self.window_table = array("i")  # the same for sliding layers, mostly NO_BLOCK
        self.state = NO_STATE  # the slot of its recurrent state after `computed` tokens
        self.next_states: dict[int, int] = {}  # the slots that steps are filling, by length
        self.computed = 0
        self.in_flight = 0  # tokens in steps that have not answered
        self.pulled = 0  # tokens whose blocks have come. Past `computed`, they await their tail
        self.allowed = 0
        self.imports = 0  # copies of KV from elsewhere into its blocks that are under way
        self.samples: list[Sample] = []  # made by this engine
        self.scores: list[Scores] = []  # that have not been sent
        self.ended = False
        self.error: RequestError | None = None
        self.on_change: Callable[[], None] = lambda: None

    def append(self, output: Sample | Scores, most_tokens: int) -> bool:
        """True if that was its last token."""
        if isinstance(output, Scores):
            self.scores.append(output)
            return False
        if not self.samples:
            self.embeddings.clear()
        self.samples.append(output)
        self.tokens.append(token := output.token)
        return token in self._stop_tokens or len(self.tokens) >= most_tokens

    def state_at(self, length: int) -> int:
        """The slot of its recurrent state after `computed` tokens, or at the end of a step."""
        return self.next_states.get(length, self.state)

    @property
    def rank(self) -> tuple[object, ...]:
        """The lowest is served first, and the highest is preempted first."""
        return self.extra, self._ticket_rank

    @property
    def planned(self) -> int:
        return self.computed + self.in_flight

    @property
    def target(self) -> int:
        return len(self.tokens) if self.sampling else self.prefill_len

    @property
    def runnable(self) -> int:
        return min(self.target, self.allowed) - self.planned

    def chunk_len(self, budget: int) -> int:
        """Its tokens in a step. Only a span whose tokens see each other passes the budget."""
        end = self.planned + min(self.runnable, budget)
        cut = self._two_way_spans and next(self.plan.spans_within(end - 1, end), None)
        return (cut.end if cut else end) - self.planned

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
