"""Turns one choice's tokens into the deltas that a client sees."""

from epd.v1 import decode_pb2
from epd_gateway.output import CallDelta, Delta, FinishReason
from epd_gateway.request import Request
from epd_gateway.text.call_parser import CallParser
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.detokenizer import Detokenizer
from epd_gateway.text.tokenizer import Tokenizer
from epd_gateway.text.tools import TAGGED

_FINISH_REASONS: dict[int, FinishReason] = {
    decode_pb2.FINISH_REASON_STOP: "stop",
    decode_pb2.FINISH_REASON_LENGTH: "length",
}
_LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot carry."""


class Writer:
    def __init__(
        self, choice: int, request: Request, tokenizer: Tokenizer, template: ChatTemplate
    ) -> None:
        self._choice = choice
        self._options = options = request.options
        self._prefix = ""
        if request.echo and isinstance(request.prompt, str):
            self._prefix = request.prompt or tokenizer.decode(request.token_ids or ())

        self._calls, tags = None, []
        if functions := request.chat.callable:
            format = template.dialect.call_format or TAGGED
            self._calls = CallParser(format, [function.name for function in functions])
            tags = [tokenizer.added.get(tag) for tag in (format.opening_tag, format.closing_tag)]
        # Replayed in the next turn, a reply must give the tokens that were generated, or their KV
        # is lost. So it does not start with a space that the template or tokenizer adds anyway.
        adds_space = template.dialect.supplies_space or tokenizer.adds_leading_space
        verbatim = request.chat.continue_final_message or options.structured_outputs
        drop_space = request.is_chat and adds_space and not verbatim
        self._detokenizer = Detokenizer(tokenizer, options, drop_space, tags)

    def write(self, token: decode_pb2.DecodeResponse.Token) -> Delta:
        finish_reason = _FINISH_REASONS.get(token.finish_reason)
        stop_reason: str | int | None = None
        text = ""
        if finish_reason != "stop" or self._options.include_stop_str_in_output:
            text = self._detokenizer.push(token.token)
        if self._detokenizer.stopped_by is not None:
            finish_reason, stop_reason = "stop", self._detokenizer.stopped_by
        elif finish_reason == "stop" and token.token in self._options.stop_token_ids:
            stop_reason = token.token
        if finish_reason:
            text += self._detokenizer.finish()

        calls: tuple[CallDelta, ...] = ()
        if self._calls:
            text, calls = self._calls.push(text)
            text += self._calls.finish() if finish_reason else ""
            if finish_reason == "stop" and self._calls.ended_with_calls:
                finish_reason = "tool_calls"
        text, self._prefix = self._prefix + text, ""
        logprob = max(_LEAST_LOGPROB, token.logprob) if token.HasField("logprob") else None
        top = tuple((top.token, max(_LEAST_LOGPROB, top.logprob)) for top in token.top_logprobs)
        return Delta(
            self._choice, token.token, text, calls, logprob, top, finish_reason, stop_reason
        )
