"""A message in Anthropic's shape, and the events that stream it."""

from collections.abc import Iterator

from pydantic_core import from_json

from epd.errors import RequestError
from epd_gateway.api.answer import Json
from epd_gateway.api.anthropic.content import SIGNATURE
from epd_gateway.api.anthropic.schema import MessagesBody
from epd_gateway.api.blocks import Block, BlockAnswer
from epd_gateway.api.errors import anthropic_error_body
from epd_gateway.api.pieces import Large, Verbatim
from epd_gateway.output import Summary

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageAnswer(BlockAnswer[MessagesBody]):
    def _whole(self, summary: Summary) -> Json:
        content = map(_content, self._blocks)
        ending = {**self._stop(), "usage": _usage(summary), **self._details(summary)}
        return self._message() | {"content": content} | ending

    def _began(self) -> Iterator[Json]:
        """What was cached is known only at the end, whose counts replace these."""
        usage = _counts(len(self._transcripts.prompts[0]), cached=0, output=1)
        yield {"type": "message_start", "message": self._message() | {"usage": usage}}

    def _opened(self, block: Block) -> Iterator[Json]:
        empty = _content(block) | ({"signature": ""} if block.kind == "thought" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _grew(self, block: Block, text: str, first: int) -> Iterator[Json]:
        if text:
            yield _delta(block, *_DELTAS[block.kind], text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, "signature_delta", "signature", SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def _ended(self, summary: Summary) -> Iterator[Json]:
        details = self._details(summary)
        yield Large(type="message_delta", delta=self._stop(), usage=_usage(summary), **details)
        yield {"type": "message_stop"}

    def _failed(self, error: RequestError) -> Iterator[Json]:
        yield anthropic_error_body(error)

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            **self._causes(),
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "stop_details": None,
        }

    def _stop(self) -> Json:
        reason, sequence = self._last.finish_reason or "stop", self._last.stop_reason
        if reason == "stop" and isinstance(sequence, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}


def _delta(block: Block, kind: str, name: str, text: str) -> Json:
    delta = {"type": kind, name: text}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if call := block.call:
        return Large(type="tool_use", id=call.id, name=call.name, input=_input(block))
    if block.kind == "thought":
        return Large(type="thinking", thinking=block.text, signature=SIGNATURE)
    return Large(type="text", text=block.text)


def _input(block: Block) -> object:
    """It must be an object. Of a call that was cut off, it is what the SDK makes of the stream."""
    try:
        parsed = from_json(block.data or b"{}", allow_inf_nan=False, allow_partial=block.is_cut)
    except ValueError:  # the model spelt the call's tag out, and so got around the grammar
        parsed = None
    if not isinstance(parsed, dict):
        return {"arguments": block.text}
    return parsed if block.is_cut or not block.data else Verbatim(block.data)


def _counts(prompt: int, cached: int, output: int) -> Json:
    """Anthropic's three counts of input add up to the prompt."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _usage(summary: Summary) -> Json:
    usage = _counts(summary.prompt_tokens, summary.cached_tokens, summary.completion_tokens)
    if summary.reasoning_tokens is not None:
        usage["output_tokens_details"] = {"thinking_tokens": summary.reasoning_tokens}
    return usage
