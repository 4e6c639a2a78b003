"""A response, and the events that stream it. Each block is one item of its output."""

import itertools
import time
from collections.abc import Iterable, Iterator

from epd.errors import RequestError
from epd.status import status_of
from epd_gateway.api.answer import Json
from epd_gateway.api.blocks import Block, BlockAnswer
from epd_gateway.api.details import Speller
from epd_gateway.api.errors import error_body
from epd_gateway.api.pieces import Large
from epd_gateway.api.responses.schema import ResponsesBody
from epd_gateway.output import Delta, Summary
from epd_gateway.text.tokenizer import Tokenizer

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_FAILURE_CODES = {400: "invalid_prompt", 413: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseAnswer(BlockAnswer[ResponsesBody]):
    def __init__(self, id: str, model: str, tokenizer: Tokenizer, body: ResponsesBody) -> None:
        super().__init__(id, model, tokenizer, body)
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._speller = Speller(tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._wants_logprobs = body.wants_logprobs

    def _whole(self, summary: Summary) -> Json:
        response = self._response("completed") | {"completed_at": int(time.time())}
        if self._last.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            response = self._response("incomplete") | {"incomplete_details": details}
        return response | {"usage": _usage(summary)} | self._details(summary)

    def _began(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield Large(self._event(name, response=self._response("in_progress")))

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress", is_empty=True)
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part = self._part(block, is_empty=True)
            yield self._event("content_part.added", **self._place(block), part=part)

    def _grew(self, block: Block, text: str, first: int) -> Iterator[Json]:
        name, place = f"{_EVENTS[block.kind]}.delta", self._place(block)
        if block.kind == "text" and self._wants_logprobs:
            logprobs = self._logprobs(first, block.end)
            yield Large(self._event(name, **place, delta=text, logprobs=logprobs))
        elif text:
            none: Json = {"logprobs": []} if block.kind == "text" else {}
            yield self._event(name, **place, delta=text, **none)

    def _closed(self, block: Block) -> Iterator[Json]:
        name, place = f"{_EVENTS[block.kind]}.done", self._place(block)
        if block.call:
            yield Large(self._event(name, **place, name=block.call.name, arguments=block.text))
        else:
            said = {k: v for k, v in self._part(block).items() if k in ("text", "logprobs")}
            yield Large(self._event(name, **place, **said))
            yield Large(self._event("content_part.done", **place, part=self._part(block)))
        item = self._finished_item(block)
        yield Large(self._event("output_item.done", output_index=block.index, item=item))

    def _ended(self, summary: Summary) -> Iterator[Json]:
        response = self._whole(summary)
        yield Large(self._event(response["status"], response=response))

    def _failed(self, error: RequestError) -> Iterator[Json]:
        """OpenAI's SDK raises on an event that has `error`. Other clients read the rest."""
        body = error_body(error)
        yield self._event("", **body, **body["error"]) | {"type": "error"}
        code = _FAILURE_CODES.get(status_of(error).http, "server_error")
        failure = {"error": {"code": code, "message": str(error)}}
        yield Large(self._event("failed", response=self._response("failed") | failure))

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self._model,
            **self._causes(),
            "output": map(self._finished_item, self._blocks),
            "usage": None,
            **_settings(self._body),
        }

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _finished_item(self, block: Block) -> Json:
        return self._item(block, "incomplete" if block.is_cut else "completed")

    def _item(self, block: Block, status: str, is_empty: bool = False) -> Json:
        item = Large(id=self._item_id(block), status=status)
        if call := block.call:
            item.update(type="function_call", call_id=call.id, name=call.name)
            item["arguments"] = "" if is_empty else block.text
            return item
        if block.kind == "text":
            item.update(type="message", role="assistant")
        else:
            item.update(type="reasoning", summary=[])
        item["content"] = [] if is_empty else [self._part(block)]
        return item

    def _part(self, block: Block, is_empty: bool = False) -> Json:
        text = "" if is_empty else block.text
        if block.kind == "thought":
            return Large(type="reasoning_text", text=text)
        wanted = self._wants_logprobs and not is_empty
        logprobs = self._logprobs(block.start, block.end) if wanted else []
        return Large(type="output_text", text=text, annotations=[], logprobs=logprobs)

    def _logprobs(self, start: int, end: int) -> Iterable[Json]:
        deltas: Iterable[Delta] = itertools.islice(self._tokens, start, end)
        if start + 1 == end == len(self._tokens):  # as for most events, which need no search
            deltas = [self._last]
        return map(self._speller.logprobs, deltas)


def _settings(body: ResponsesBody) -> Json:
    """A response repeats its request."""
    form = body.text.format
    return {
        "instructions": body.instructions or None,
        "max_output_tokens": body.max_output_tokens or body.max_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_logprobs": body.top_logprobs,
        "tools": (Large(type="function", **vars(tool.function)) for tool in body.tools),
        "tool_choice": body.tool_choice.flat(),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": form.model_dump(by_alias=True) if form else {"type": "text"}},
        "reasoning": {"effort": body.reasoning.effort or body.reasoning_effort, "summary": None},
        "metadata": body.metadata,
        "previous_response_id": None,
        "background": False,
        "store": False,
        "truncation": "disabled",
    }


def _usage(summary: Summary) -> Json:
    return {
        "input_tokens": summary.prompt_tokens,
        "input_tokens_details": {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": summary.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": summary.reasoning_tokens or 0},
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
    }
