"""Turns one choice's tokens into the deltas that a client sees."""

from collections.abc import Sequence

from epd.thinking import Part, Thinking, ThinkingState
from epd.v1 import decode_pb2
from epd_gateway.output import LEAST_LOGPROB, NO_TOKEN, CallDelta, Delta, FinishReason, Token
from epd_gateway.request import Request
from epd_gateway.text.calls.parser import CallParser
from epd_gateway.text.detokenizer import Detokenizer
from epd_gateway.text.dialect import Dialect
from epd_gateway.text.reasoning import ThoughtText
from epd_gateway.text.tokenizer import Tokenizer

_FINISH_REASONS: dict[int, FinishReason] = {
    decode_pb2.FINISH_REASON_STOP: "stop",
    decode_pb2.FINISH_REASON_LENGTH: "length",
}


class Writer:
    def __init__(
        self,
        choice: int,
        request: Request,
        tokenizer: Tokenizer,
        dialect: Dialect,
        thinking: Thinking | None = None,
        tags: Sequence[str] = (),
    ) -> None:
        """`tags` are special tokens that the text keeps."""
        self._choice = choice
        self._options = options = request.options
        self._prefix = ""
        if request.echo and isinstance(request.prompt, str):
            self._prefix = request.prompt

        self._state = ThinkingState(thinking) if thinking else None
        self._thought = ThoughtText(tokenizer, options) if thinking else None
        self._shows_thought = request.chat.include_reasoning

        self._calls = None
        if functions := request.chat.callable:
            format = dialect.call_format
            self._calls = CallParser(format, functions)
            tags = [*tags, format.opening_tag, format.closing_tag, *format.inner_tags]
        # Replayed in the next turn, a reply must give the tokens that were generated, or their KV
        # is lost. So it does not start with a space that the template or tokenizer adds anyway.
        adds_space = dialect.supplies_space or tokenizer.adds_leading_space
        verbatim = request.chat.continue_final_message or options.structured_outputs
        drop_space = request.is_chat and adds_space and not verbatim
        kept = [tokenizer.added.get(tag) for tag in tags]
        self._detokenizer = Detokenizer(tokenizer, options, drop_space, kept)

    def write(self, token: Token) -> Delta:
        finish_reason = _FINISH_REASONS.get(token.finish_reason)
        stop_reason: str | int | None = None
        text, thought = "", None
        if finish_reason != "stop" or self._options.include_stop_str_in_output:
            if self._state is None:
                text = self._detokenizer.push(token.token)
            else:
                text, thought = self._read(token.token, self._state.push(token.token))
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
        logprob, top = token.logprob, token.top_logprobs
        if logprob is not None:
            logprob = max(LEAST_LOGPROB, logprob)
            top = tuple((other, max(LEAST_LOGPROB, its)) for other, its in top)
        return Delta(
            self._choice,
            token.token,
            text,
            calls,
            logprob,
            top,
            finish_reason,
            stop_reason,
            thought,
        )

    def write_nothing(self) -> Delta:
        """The whole of a choice that generates no token."""
        return Delta(self._choice, NO_TOKEN, self._prefix, (), None, (), "length", None)

    def _read(self, token: int, part: Part) -> tuple[str, str | None]:
        """What the token adds to the answer, and to the thought if it is part of that."""
        if part is Part.ANSWER:
            return self._detokenizer.push(token), None
        self._detokenizer.skip()
        if part is Part.MARKER:
            return "", None
        return "", self._thought.push(token) if self._thought and self._shows_thought else ""
