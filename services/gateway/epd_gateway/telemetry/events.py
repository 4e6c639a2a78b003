"""What can happen to one choice of a request, in the usual order. `worker` is a worker's id."""

from collections.abc import Callable
from dataclasses import dataclass

from epd.errors import RequestError


@dataclass(frozen=True)
class GrammarCompiled:
    """Also if there was none to compile."""


@dataclass(frozen=True)
class GroupFound:
    """Every role that the request needs has a worker."""


@dataclass(frozen=True)
class PlanBuilt:
    """Only a prompt's first choice hears of this and of the two before."""

    prompt_tokens: int


@dataclass(frozen=True)
class TierRead:
    """Comes before the reservation whose cached tokens it is a part of."""

    worker: str
    tier: str
    seconds: float


@dataclass(frozen=True)
class DecodeReserved:
    cached_tokens: int
    needs_prefill: bool


@dataclass(frozen=True)
class PrefillReserved:
    worker: str
    cached_tokens: int
    needed_units: tuple[bytes, ...]  # those that it has neither as KV nor as embeddings


@dataclass(frozen=True)
class EncodeStarted:
    worker: str
    unit: bytes


@dataclass(frozen=True)
class UnitReady:
    unit: bytes
    encoded: bool  # for this request, and not found in a cache


@dataclass(frozen=True)
class PrefillAdvanced:
    awaits_units: bool


@dataclass(frozen=True)
class PullRequested:
    """Decode has been told of more blocks at prefill."""

    worker: str


@dataclass(frozen=True)
class DecodeRunning:
    worker: str


@dataclass(frozen=True)
class AttemptEnded:
    """However it did."""


@dataclass(frozen=True)
class Resuming:
    """Another attempt follows."""

    ticket: str  # of the one that failed
    cause: RequestError


Event = (
    GrammarCompiled
    | GroupFound
    | PlanBuilt
    | TierRead
    | DecodeReserved
    | PrefillReserved
    | EncodeStarted
    | UnitReady
    | PrefillAdvanced
    | PullRequested
    | DecodeRunning
    | AttemptEnded
    | Resuming
)

Listener = Callable[[Event], None]
"""It neither waits nor raises, so it cannot change what it hears of."""
