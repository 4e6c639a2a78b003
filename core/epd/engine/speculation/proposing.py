"""Asks the proposers between steps, and gives each sequence the proposal that promises most."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from epd.engine.scheduler import Limits
from epd.engine.sequence import Proposal, Sequence
from epd.engine.speculation.control import Control
from epd.engine.speculation.odds import ANY_GRADE, Odds
from epd.engine.speculation.proposer import GRAMMAR, Proposer

log = logging.getLogger(__name__)

MOST_TOKENS = 15
"""In one proposal."""

_IDLE_SHARE = 0.01
"""Of the time, what proposers may take for as long as nothing comes of it."""

_TRIAL_TOKENS = 2


@dataclass
class _Record:
    odds: Odds
    unjudged: list[Proposal] = field(default_factory=list)  # all made for its next token


@dataclass
class _Costly:
    proposer: Proposer
    token_times_s: deque[float] = field(default_factory=lambda: deque(maxlen=9))
    next_trial_s: float = 0.0
    reading_s: float = 0.0  # since its last guess


class Proposing:
    def __init__(
        self, proposers: Iterable[Proposer], control: Control, limits: Limits, vocabulary: int
    ) -> None:
        self._proposers = list(proposers)
        self._cheap = [p for p in self._proposers if not p.costly]
        self._costly = [_Costly(p) for p in self._proposers if p.costly]
        self._control = control
        self._most_rows = limits.most_sampled_rows
        self._max_model_len = limits.max_model_len
        self._vocabulary = vocabulary
        self._odds = Odds()
        self._records: dict[Sequence, _Record] = {}
        self._next_look_s = 0.0

    async def propose(self, batch: list[Sequence]) -> None:
        """For sequences that have just gained a token, and will be the next step's."""
        if (most := min(self._most_rows - len(batch), MOST_TOKENS)) <= 0:
            return
        if time.perf_counter() >= self._next_look_s:
            started_s = time.thread_time()  # which a busy machine does not stretch
            for proposer in self._cheap:
                await self._ask(proposer, batch, most)
            if not self.cut(batch):
                spent_s = time.thread_time() - started_s
                self._next_look_s = time.perf_counter() + spent_s / _IDLE_SHARE
        for costly in self._costly:
            await self._ask_costly(costly, batch, most)
        for sequence in batch:
            if sequence.constraint and not sequence.ended:
                self._make_room_for_grammar(sequence, len(batch), most)

    def cut(self, batch: list[Sequence], most: int | None = None) -> list[Sequence]:
        """Shorten the proposals to what pays in a step of `batch`. Returns those that keep one."""
        offers = [(s, s.proposal) for s in batch if s.proposal and not s.ended]
        if not offers:
            return []
        chances = [self._chances(s, proposal)[: self._usable(s)] for s, proposal in offers]
        most = self._most_rows - len(batch) if most is None else most
        counts = self._control.choose(len(batch), chances, max(most, 0))
        for (sequence, proposal), count in zip(offers, counts, strict=True):
            if proposal.proposer == GRAMMAR:
                self._record(sequence).unjudged.append(proposal)
            shorten(sequence, count)
        return [sequence for sequence, _ in offers if sequence.proposal]

    def judge(self, sequence: Sequence, came: list[int]) -> None:
        if record := self._records.get(sequence):
            for proposal in record.unjudged:
                record.odds.judge(proposal, came)
            record.unjudged.clear()

    def release(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        for proposer in self._proposers:
            proposer.release(sequence)

    async def _ask(self, proposer: Proposer, sequences: list[Sequence], most: int) -> None:
        try:
            guesses = await proposer.propose(sequences, most)
        except Exception:
            log.exception("The proposer %s failed, and will not be asked again", proposer.name)
            self._cheap = [p for p in self._cheap if p is not proposer]
            self._costly = [c for c in self._costly if c.proposer is not proposer]
            return
        for sequence, guess in zip(sequences, guesses, strict=True):
            if guess and guess.tokens and not sequence.ended:
                proposal, rival = Proposal(proposer.name, *guess), sequence.proposal
                self._record(sequence).unjudged.append(proposal)
                if not rival or self._promise(sequence, proposal) > self._promise(sequence, rival):
                    sequence.proposal = proposal

    async def _ask_costly(self, costly: _Costly, batch: list[Sequence], most: int) -> None:
        """If it does not pay, it is still tried now and then, since the text may change."""
        if not (lacking := [s for s in batch if not s.proposal and not s.ended]):
            return
        name, most = costly.proposer.name, min(most, self._most_rows // len(batch) - 1)
        chances = [self._record(s).odds.chances(name, ANY_GRADE, max(most, 0)) for s in lacking]
        token_s = statistics.median(costly.token_times_s or [0.0])
        depth, started_s = self._control.depth(len(batch), chances, token_s), time.perf_counter()
        if not depth and started_s >= costly.next_trial_s:
            depth = min(_TRIAL_TOKENS, most)
        if depth <= 0:
            return
        if any(s.in_flight for s in lacking):
            for sequence in lacking:  # so that no step follows, and it can be asked next time
                sequence.proposal = Proposal()
            return
        await self._ask(costly.proposer, lacking, 0)
        costly.reading_s += (read_s := time.perf_counter()) - started_s
        if costly in self._costly:
            await self._ask(costly.proposer, lacking, depth)
        if not any(sequence.proposal for sequence in lacking):
            return  # it has more to read
        spent_s = time.perf_counter() - read_s
        self.cut(batch)
        costly.token_times_s.append(spent_s / depth)
        costly.next_trial_s = started_s + (costly.reading_s + spent_s) / _IDLE_SHARE
        costly.reading_s = 0.0

    def _make_room_for_grammar(self, sequence: Sequence, sequences: int, most: int) -> None:
        """Each token that it proposes costs a mask. One at least shows how often it is right."""
        chances = self._record(sequence).odds.chances(GRAMMAR, ANY_GRADE, most)
        (worthwhile,) = self._control.choose(sequences, [chances], most)
        proposal = sequence.proposal or Proposal()
        sequence.proposal = proposal._replace(room=max(worthwhile, len(proposal.tokens), 1))

    def _usable(self, sequence: Sequence) -> int:
        """How many of its proposed tokens it could go on from. So none is ever its last."""
        assert sequence.proposal and sequence.sampling
        longest = min(sequence.most_tokens, self._max_model_len)
        tokens = sequence.proposal.tokens[: max(longest - len(sequence.tokens) - 1, 0)]
        for number, token in enumerate(tokens):
            if token in sequence.sampling.stop_token_ids or not 0 <= token < self._vocabulary:
                return number
        return len(tokens)

    def _promise(self, sequence: Sequence, proposal: Proposal) -> float:
        return sum(self._chances(sequence, proposal))

    def _chances(self, sequence: Sequence, proposal: Proposal) -> list[float]:
        odds = self._record(sequence).odds
        return odds.chances(proposal.proposer, proposal.grade, len(proposal.tokens))

    def _record(self, sequence: Sequence) -> _Record:
        if (record := self._records.get(sequence)) is None:
            record = self._records[sequence] = _Record(Odds(self._odds))
        return record


def shorten(sequence: Sequence, count: int) -> None:
    """Leave it the first `count` tokens of its proposal, or none at all."""
    if (proposal := sequence.proposal) is not None:
        tokens, masks = proposal.tokens[:count], proposal.masks[:count]
        sequence.proposal = proposal._replace(tokens=tokens, masks=masks) if tokens else None
