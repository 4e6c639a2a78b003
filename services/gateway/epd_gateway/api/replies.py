"""The shapes of OpenAI's replies. A whole reply is made of the same deltas as a streamed one."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from epd_gateway.request import Delta, Summary
from epd_gateway.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Replies(ABC):
    """Writes the reply to one request."""

    whole_object: str
    chunk_object: str

    def __init__(self, id: str, model: str, tokenizer: Tokenizer, with_stats: bool) -> None:
        self._head = {"id": id, "created": int(time.time()), "model": model}
        self._tokenizer = tokenizer
        self._with_stats = with_stats

    def chunk(self, delta: Delta) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [self._choice([delta], True)]}

    def last_chunk(self, summary: Summary) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], **self._totals(summary)}

    def whole(self, deltas: Sequence[Delta], summary: Summary) -> Json:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.choice, []).append(delta)
        choices = [self._choice(by_choice[index], False) for index in sorted(by_choice)]
        totals = self._totals(summary)
        return {**self._head, "object": self.whole_object, "choices": choices, **totals}

    def _choice(self, deltas: Sequence[Delta], streamed: bool) -> Json:
        index = deltas[0].choice
        return {
            "index": index,
            **self._content(index, "".join(delta.text for delta in deltas), streamed),
            "logprobs": None if deltas[0].logprob is None else self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }

    def _totals(self, summary: Summary) -> Json:
        usage = {
            "prompt_tokens": summary.prompt_tokens,
            "completion_tokens": summary.completion_tokens,
            "total_tokens": summary.prompt_tokens + summary.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
        }
        stats = {
            "units_encoded": summary.units_encoded,
            "units_reused": summary.units_reused,
            "recoveries": summary.recoveries,
            "media_sizes": [{"width": w, "height": h} for w, h in summary.media_sizes],
            "seconds": {stage: round(s, 6) for stage, s in summary.stage_seconds.items()},
        }
        return {"usage": usage, "stats": stats} if self._with_stats else {"usage": usage}

    def _spelling(self, token: int) -> str:
        """Half a character is written as its bytes, so that distinct tokens stay distinct."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _content(self, choice: int, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta]) -> Json: ...


class ChatReplies(Replies):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, id: str, model: str, tokenizer: Tokenizer, with_stats: bool) -> None:
        super().__init__(id, model, tokenizer, with_stats)
        self._begun: set[int] = set()

    def _content(self, choice: int, text: str, streamed: bool) -> Json:
        role = {} if choice in self._begun else {"role": "assistant"}
        self._begun.add(choice)
        return {"delta" if streamed else "message": {**role, "content": text}}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": self._spelling(token), "logprob": logprob, "bytes": data}

        content = [
            entry(d.token, d.logprob) | {"top_logprobs": [entry(*top) for top in d.top_logprobs]}
            for d in deltas
        ]
        return {"content": content}


class CompletionReplies(Replies):
    whole_object = chunk_object = "text_completion"

    def __init__(self, id: str, model: str, tokenizer: Tokenizer, with_stats: bool) -> None:
        super().__init__(id, model, tokenizer, with_stats)
        self._characters: Counter[int] = Counter()

    def _content(self, choice: int, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        offsets = []
        for delta in deltas:
            offsets.append(self._characters[delta.choice])
            data = self._tokenizer.token_bytes(delta.token)
            if not self._tokenizer.is_special(delta.token):
                self._characters[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in data)
        return {
            "tokens": [self._spelling(delta.token) for delta in deltas],
            "token_logprobs": [delta.logprob for delta in deltas],
            "top_logprobs": [
                {
                    self._spelling(t): p
                    for t, p in (*delta.top_logprobs, (delta.token, delta.logprob))
                }
                for delta in deltas
            ],
            "text_offset": offsets,
        }
