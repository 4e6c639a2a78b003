"""Asks any OpenAI-style server for completions, and notes when each token comes."""

import contextlib
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import httpx

from epd_cli.bench.settings import TargetSettings
from epd_cli.terminal.gateway import printable

Part = dict[str, Any]
Message = dict[str, Any]

CHAT = "chat/completions"
_TEXT_FIELDS = ("reasoning", "reasoning_content", "content")


class Failure(Exception):
    """The server did not give a whole reply."""


class Unsupported(Failure):
    """The server says that it does not serve such a request, as a text model does of a picture."""


@dataclass(frozen=True)
class Reply:
    sent: float  # `time.perf_counter`, as are the arrivals
    arrivals: list[float]  # of each chunk, which may hold several tokens
    text: str
    prompt_tokens: int
    output_tokens: int  # of all its choices
    choices: int = 1

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def token_s(self) -> float:
        steps = max(self.output_tokens / self.choices - 1, 1)
        return (self.arrivals[-1] - self.arrivals[0]) / steps

    @property
    def gaps_s(self) -> list[float]:
        return [b - a for a, b in itertools.pairwise(self.arrivals)]


@dataclass(frozen=True)
class Answer:
    text: str
    logprobs: tuple[float, ...]  # none if the server gives none


def user(*parts: str | Part) -> Message:
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


class Client:
    def __init__(self, http: httpx.AsyncClient, model: str, *, renames: bool = False) -> None:
        """With `renames`, `model` is asked for even where a request names another."""
        self._http = http
        self._renames = renames
        self.model = model

    async def chat(
        self, messages: list[Message], tokens: int, on_token: Callable[[float], None] | None = None
    ) -> Reply:
        return await self.stream(CHAT, _greedy(messages, tokens), on_token)

    async def stream(
        self, route: str, body: dict[str, Any], on_token: Callable[[float], None] | None = None
    ) -> Reply:
        """`route` is below /v1/."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        request = self._post(route, body | streaming)
        arrivals: list[float] = []
        indices = set()
        text, usage, sent = "", None, time.perf_counter()
        async with _exchange(self._http, request) as response:
            async for line in response.aiter_lines():
                now = time.perf_counter()
                if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                    continue
                event = json.loads(line[5:])
                if event.get("error"):
                    raise Failure(_reason(line[5:]))
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    if _has_token(choice, first=not arrivals):
                        arrivals.append(now)
                        indices.add(choice.get("index"))
                        text += _delta(choice).get("content") or ""
                        if on_token:
                            on_token(now)
            if not arrivals or not usage:
                raise Failure(f"the stream ended without {'usage' if arrivals else 'a token'}")
            tokens = usage["prompt_tokens"], usage["completion_tokens"]
            return Reply(sent, arrivals, text, *tokens, choices=len(indices))

    async def answer(self, messages: list[Message], tokens: int) -> Answer:
        request = self._post(CHAT, _greedy(messages, tokens) | {"logprobs": True})
        async with _exchange(self._http, request) as response:
            choice = json.loads(await response.aread())["choices"][0]
            text = "".join(choice["message"].get(field) or "" for field in _TEXT_FIELDS)
            entries = (choice.get("logprobs") or {}).get("content") or ()
            return Answer(text, tuple(entry["logprob"] for entry in entries))

    def _post(self, route: str, body: dict[str, Any]) -> httpx.Request:
        model = self.model if self._renames else body.get("model") or self.model
        # httpx's own `json` cannot write a lone surrogate, which a recorded request may hold.
        content = json.dumps(body | {"model": model})
        headers = {"Content-Type": "application/json"}
        return self._http.build_request("POST", route, content=content, headers=headers)


def _greedy(messages: list[Message], tokens: int) -> dict[str, Any]:
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


@contextlib.asynccontextmanager
async def connect(url: str, settings: TargetSettings) -> AsyncIterator[Client]:
    async with httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1") + "/v1/",
        headers={"Authorization": f"Bearer {settings.api_key[-1]}"} if settings.api_key else None,
        timeout=httpx.Timeout(settings.reply_timeout_s, connect=10),
        # A server may close an idle connection just as a request goes out on it.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
        trust_env=False,  # a proxy would be measured too
    ) as http:
        model = next(reversed(settings.served_model_name), None)
        if model is None:
            async with _exchange(http, http.build_request("GET", "models")) as response:
                model = json.loads(await response.aread())["data"][0]["id"]
        yield Client(http, model, renames=bool(settings.served_model_name))


@contextlib.asynccontextmanager
async def _exchange(
    http: httpx.AsyncClient, request: httpx.Request
) -> AsyncIterator[httpx.Response]:
    """A successful response. Whatever goes wrong while it is read is a `Failure`."""
    try:
        async with contextlib.aclosing(await http.send(request, stream=True)) as response:
            if not response.is_success:
                await response.aread()
                kind = Unsupported if response.status_code in (400, 422) else Failure
                raise kind(f"HTTP {response.status_code}: {_reason(response.text)}")
            yield response
    except httpx.HTTPError as error:
        raise Failure(f"{type(error).__name__}: {error}".removesuffix(": ")) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Failure(f"the reply from {request.url.path} is not in OpenAI's shape") from error


def _delta(choice: dict[str, Any]) -> dict[str, Any]:
    """What a chunk adds, in the shape of chat's."""
    if "delta" in choice:
        return dict(choice["delta"])
    return {"content": choice["text"] or (None if choice.get("finish_reason") else "")}


def _has_token(choice: dict[str, Any], *, first: bool) -> bool:
    """Some servers send the role, or the reason for finishing, in a chunk of its own."""
    delta = _delta(choice)
    if any(delta.get(field) for field in (*_TEXT_FIELDS, "tool_calls")):
        return True
    if choice.get("finish_reason") and first:
        return True
    return delta.get("content") == "" and not delta.get("role")  # a token that has no text


def _reason(body: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        body = str(json.loads(body)["error"]["message"])
    return printable(" ".join(body.split()))[:300]  # it may quote a recorded request
