"""The fields that ask for a prompt's logprobs, over REST and gRPC."""

from collections.abc import Sequence

from pydantic import Field

from epd.errors import InvalidRequest
from epd.plan import MAX_LOGPROBS
from epd_gateway.lenient import Lenient
from epd_gateway.request import ScoreRequest


class ScoreFields(Lenient):
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs_from: int | None = None

    def scoring(
        self, echoed_top: int | None = None, answer: Sequence[int] = ()
    ) -> ScoreRequest | None:
        """`echoed_top` is the `logprobs` of an echo. An `answer` is there to be scored."""
        tops = [top for top in (self.prompt_logprobs, echoed_top) if top is not None]
        start = self.prompt_logprobs_from
        if tops or answer:
            first = -len(answer) if start is None else start
            return ScoreRequest(max(tops, default=0), first, tuple(answer))
        if start is not None:
            message = "prompt_logprobs_from needs prompt_logprobs, or echo with logprobs"
            raise InvalidRequest(message, "prompt_logprobs_from")
        return None
