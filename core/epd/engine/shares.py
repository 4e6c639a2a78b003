"""Keeps one request's many choices or prompts from taking every other request's turn."""

from collections import defaultdict

from epd.engine.sequence import Sequence

_SHARES_PER_BATCH = 8


class Shares:
    """A request has a claim to an eighth of the batch, and its further sequences are extras.

    Extras rank after all that is within its share. So they fill whatever room is left, and give
    it back when another request needs it.
    """

    def __init__(self, max_num_seqs: int) -> None:
        self._share = max(max_num_seqs // _SHARES_PER_BATCH, 1)
        self._requests: defaultdict[str, set[Sequence]] = defaultdict(set)
        self.extras: set[Sequence] = set()

    def is_full(self, request: str) -> bool:
        return len(self._requests.get(request, ())) >= self._share

    def enter(self, sequence: Sequence) -> None:
        if request := sequence.ticket.request:
            if self.is_full(request):
                sequence.extra = True
                self.extras.add(sequence)
            self._requests[request].add(sequence)

    def leave(self, sequence: Sequence) -> Sequence | None:
        """Returns the extra that has come within its request's share, and so has a new rank."""
        if not (request := sequence.ticket.request):
            return None
        siblings = self._requests[request]
        siblings.remove(sequence)
        self.extras.discard(sequence)
        if not siblings:
            del self._requests[request]
        if sequence.extra or not (extras := siblings & self.extras):
            return None
        heir = min(extras, key=lambda s: (not s.admitted, s.rank))
        heir.extra = False
        self.extras.remove(heir)
        return heir
