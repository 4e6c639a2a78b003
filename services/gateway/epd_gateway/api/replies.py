"""The shapes of OpenAI's replies. A whole reply is made of the same deltas as a streamed one."""

import asyncio
import itertools
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict

from pydantic_core import to_json

from epd.errors import RequestError
from epd_gateway.api.answer import Generate, Json
from epd_gateway.api.details import Speller, stats
from epd_gateway.api.errors import error_body
from epd_gateway.api.pieces import Large
from epd_gateway.api.prompt_logprobs import entries, pieces, text_offsets
from epd_gateway.api.schema import ChatBody, CompletionBody, GenerationBody
from epd_gateway.api.sse import EventStream
from epd_gateway.api.transcript import Transcript, Transcripts
from epd_gateway.output import (
    NO_TOKEN,
    Delta,
    Origin,
    Output,
    Progress,
    PromptScores,
    ScoredToken,
    Started,
    Summary,
)
from epd_gateway.text.tokenizer import Tokenizer

Deltas = Sequence[Delta] | Transcript


class Replies(ABC):
    """The `Answer` of the routes that have choices.

    What has an item for each token is an iterator, which is written without ever being a list.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, id: str, model: str, tokenizer: Tokenizer, body: GenerationBody) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer = tokenizer
        self._body = body
        self._speller = Speller(tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._prompts: Sequence[Sequence[int]] = ()
        self._scores: Mapping[int, PromptScores] = {}  # of a whole reply, by prompt
        self._tokens: Counter[int] = Counter()  # written so far by `_choice`, by choice
        self._characters: Counter[int] = Counter()
        self._reasoning_tokens = 0
        counts = body.stream_options.include_usage and body.stream_options.continuous_usage_stats
        self._only_text_varies = not (counts or body.return_token_ids)
        self._frames: dict[tuple[int, bool], list[bytes]] = {}  # by choice, and if it thinks

    async def collect(self, generate: Generate, transcripts: Transcripts) -> Json:
        return self.whole(transcripts, await generate(transcripts.add))

    async def stream(self, generate: Generate, _: Transcripts, events: EventStream) -> None:
        async def write(output: Output) -> None:
            if data := self.event(output):
                await events.write(data)
            elif isinstance(output, PromptScores):
                for chunk in self._score_chunks(output):
                    await events.write(to_json(self._head | chunk))
                    await asyncio.sleep(0)

        summary = await generate(write)
        if self._body.stream_options.include_usage or self._body.return_stats:
            await events.write(to_json(self.last_chunk(summary)))
        await events.write(b"[DONE]", last=True)

    async def break_off(self, error: RequestError, events: EventStream) -> None:
        await events.write(to_json(error_body(error)), last=True)

    def event(self, output: Output) -> bytes | None:
        """The JSON of `chunk`. Most tokens' differ only in a text, so the rest is written once."""
        if isinstance(output, Delta) and self._only_text_varies:
            choice, _, text, calls, logprob, _, finish_reason, _, thought = output
            if logprob is None and not (finish_reason or calls or (text and thought)):
                frame = self._frames.get((choice, bool(thought))) or self._new_frame(output)
                if frame:
                    return to_json(thought or text).join(frame)
        chunk = self.chunk(output)
        return to_json(chunk) if chunk else None

    def chunk(self, output: Output) -> Json | None:
        if isinstance(output, Origin):
            self._head |= output.fields()
            return None
        if isinstance(output, Started):
            self._prompts = output.prompts
            return None
        if isinstance(output, Progress):
            return {**self._head, "choices": [], "progress": asdict(output)}
        if isinstance(output, PromptScores):
            return None
        self._reasoning_tokens += output.reasoning is not None
        deltas = [] if output.token == NO_TOKEN else [output]
        chunk = {**self._head, **self._preamble(), "choices": [self._choice(output, deltas)]}
        if (wanted := self._body.stream_options).include_usage:
            prompt_tokens = sum(map(len, self._prompts))
            so_far = _usage(prompt_tokens, self._tokens.total(), self._reasoning_tokens or None)
            chunk["usage"] = so_far if wanted.continuous_usage_stats else None
        return chunk

    def last_chunk(self, summary: Summary) -> Json:
        return {**self._head, "choices": [], **self._totals(summary)}

    def whole(self, transcripts: Transcripts, summary: Summary) -> Json:
        self._prompts, self._scores = transcripts.prompts, transcripts.scores
        head = self._head | summary.origin.fields() | self._preamble()
        in_order = sorted(transcripts.by_choice.items())
        choices = (Large(self._choice(each.merged(), each)) for _, each in in_order)
        return {**head, "choices": choices, **self._totals(summary)}

    def _new_frame(self, delta: Delta) -> list[bytes] | None:
        """What stands before and after the text. A choice's first token has more, and no frame."""
        if not self._tokens[delta.choice]:
            return None
        mark = secrets.token_hex(16)
        marked = delta._replace(reasoning=mark) if delta.reasoning else delta._replace(text=mark)
        frame = to_json(self.chunk(marked)).split(to_json(mark))
        self._frames[delta.choice, bool(delta.reasoning)] = frame
        return frame

    def _choice(self, merged: Delta, deltas: Deltas) -> Json:
        index = merged.choice
        choice = {
            "index": index,
            **self._content(merged, is_first=not self._tokens[index]),
            "logprobs": None if merged.logprob is None else self._logprobs(deltas),
            "finish_reason": merged.finish_reason,
        }
        if merged.finish_reason:
            choice["stop_reason"] = merged.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = (delta.token for delta in deltas)
        self._tokens[index] += len(deltas)
        return choice

    def _totals(self, summary: Summary) -> Json:
        usage = _usage(summary.prompt_tokens, summary.completion_tokens, summary.reasoning_tokens)
        usage["prompt_tokens_details"] = {"cached_tokens": summary.cached_tokens}
        if summary.accepted_prediction_tokens is not None:
            usage.setdefault("completion_tokens_details", {}).update(
                accepted_prediction_tokens=summary.accepted_prediction_tokens,
                rejected_prediction_tokens=summary.rejected_prediction_tokens,
            )
        return {"usage": usage} | ({"stats": stats(summary)} if self._body.return_stats else {})

    def _preamble(self) -> Json:
        """What a whole reply, or a stream's first token, has besides its choices."""
        return {}

    @abstractmethod
    def _score_chunks(self, scores: PromptScores) -> Iterator[Json]:
        """Their lists add up to those of a whole reply."""

    @abstractmethod
    def _content(self, delta: Delta, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Deltas) -> Json: ...


def _usage(prompt: int, completion: int, reasoning: int | None) -> Json:
    total = prompt + completion
    usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}
    if reasoning is not None:
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return usage


class ChatReplies(Replies):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _preamble(self) -> Json:
        wanted = self._body.return_token_ids and not self._tokens
        preamble: Json = {"prompt_token_ids": self._prompts[0]} if wanted else {}
        if scores := self._scores.get(0):
            preamble["prompt_logprobs"] = entries(scores, scores.top, self._speller.spell)
        return preamble

    def _score_chunks(self, scores: PromptScores) -> Iterator[Json]:
        for piece in pieces(entries(scores, scores.top, self._speller.spell)):
            yield {"choices": [], "prompt_logprobs": piece}

    @property
    def _answers_functions(self) -> bool:
        """Then a call has the shape that it had before tools."""
        return isinstance(self._body, ChatBody) and bool(self._body.functions)

    def _choice(self, merged: Delta, deltas: Deltas) -> Json:
        choice = super()._choice(merged, deltas)
        if merged.finish_reason == "tool_calls" and self._answers_functions:
            choice["finish_reason"] = "function_call"
        return choice

    def _content(self, delta: Delta, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if calls := self._calls(delta):
            message["content"] = message["content"] or None
            if self._answers_functions:
                message["function_call"] = calls[0]["function"]
            else:
                message["tool_calls"] = calls
        return {"delta" if self._body.stream else "message": message}

    def _calls(self, delta: Delta) -> list[Json]:
        calls: dict[int, Json] = {}
        for piece in delta.tool_calls:
            call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
            if self._body.stream:
                call["index"] = piece.index
            if piece.name:
                call |= {"id": piece.id, "type": "function"}
                call["function"]["name"] = piece.name
            call["function"]["arguments"] += piece.arguments
        return list(calls.values())

    def _logprobs(self, deltas: Deltas) -> Json:
        return {"content": map(self._speller.logprobs, deltas)}


class CompletionReplies(Replies):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody

    def _choice(self, merged: Delta, deltas: Deltas) -> Json:
        choice = super()._choice(merged, deltas)
        if scores := self._scores.get(merged.choice // self._body.n):
            offsets = self._echo_offsets(scores, merged.choice)
            choice |= self._scored(scores, deltas, itertools.chain(offsets, self._offsets(deltas)))
        return choice

    def _score_chunks(self, scores: PromptScores) -> Iterator[Json]:
        """The echoed text follows them, with the choice's first token."""
        for index in range(scores.prompt * self._body.n, (scores.prompt + 1) * self._body.n):
            empty = {"index": index, "text": "", "logprobs": None, "finish_reason": None}
            offsets = self._echo_offsets(scores, index)
            for piece in pieces(scores):
                scored = self._scored(piece, (), itertools.islice(offsets, len(piece)))
                yield {"choices": [empty | scored]}

    def _scored(
        self, prompt: Iterable[ScoredToken], deltas: Deltas, offsets: Iterator[int]
    ) -> Json:
        """The fields of a choice that tell of its prompt's logprobs."""
        body, fields = self._body, Json()
        if body.echo and body.logprobs is not None:
            fields["logprobs"] = self._columns(lambda: itertools.chain(prompt, deltas), offsets)
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = entries(prompt, body.prompt_logprobs, self._speller.spell)
        return fields

    def _echo_offsets(self, scores: PromptScores, choice: int) -> Iterator[int]:
        self._characters[choice] = len(scores.text)  # where its own tokens begin
        return text_offsets(scores.text, scores.tokens, self._tokenizer)

    def _content(self, delta: Delta, is_first: bool) -> Json:
        content: Json = {"text": delta.text}
        if is_first and self._body.return_token_ids:
            content["prompt_token_ids"] = self._prompts[delta.choice // self._body.n]
        return content

    def _logprobs(self, deltas: Deltas) -> Json:
        return self._columns(lambda: deltas, self._offsets(deltas))

    def _columns(
        self, tokens: Callable[[], Iterable[ScoredToken | Delta]], offsets: Iterator[int]
    ) -> Json:
        spell, top = self._speller.spell, self._body.logprobs

        def likeliest(each: ScoredToken | Delta) -> Json | None:
            if each.logprob is None:
                return None
            return {spell(t): p for t, p in (*each.top_logprobs[:top], (each.token, each.logprob))}

        return {
            "tokens": (spell(each.token) for each in tokens()),
            "token_logprobs": (each.logprob for each in tokens()),
            "top_logprobs": map(likeliest, tokens()),
            "text_offset": offsets,
        }

    def _offsets(self, deltas: Deltas) -> Iterator[int]:
        for delta in deltas:
            yield self._characters[delta.choice]
            data = self._tokenizer.token_bytes(delta.token)
            if not (self._body.skip_special_tokens and self._tokenizer.is_special(delta.token)):
                self._characters[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in data)
