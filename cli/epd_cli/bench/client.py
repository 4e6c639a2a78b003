"""Streams chat completions from any OpenAI-style server, and notes when each token comes."""

import contextlib
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import httpx

from epd_cli.bench.settings import TargetSettings

Part = dict[str, Any]
Message = dict[str, Any]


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
    output_tokens: int

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def token_s(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / max(self.output_tokens - 1, 1)

    @property
    def gaps_s(self) -> list[float]:
        return [b - a for a, b in itertools.pairwise(self.arrivals)]


def user(*parts: str | Part) -> Message:
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


class Client:
    def __init__(self, http: httpx.AsyncClient, model: str) -> None:
        self._http = http
        self.model = model

    async def chat(
        self, messages: list[Message], tokens: int, on_token: Callable[[float], None] | None = None
    ) -> Reply:
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        request = self._http.build_request("POST", "chat/completions", json=body)
        arrivals: list[float] = []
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
                        text += choice["delta"].get("content") or ""
                        if on_token:
                            on_token(now)
            if not arrivals or not usage:
                raise Failure(f"the stream ended without {'usage' if arrivals else 'a token'}")
            return Reply(sent, arrivals, text, usage["prompt_tokens"], usage["completion_tokens"])


@contextlib.asynccontextmanager
async def connect(url: str, settings: TargetSettings) -> AsyncIterator[Client]:
    async with httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1") + "/v1/",
        headers={"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else None,
        timeout=httpx.Timeout(settings.reply_timeout_s, connect=10),
        # A server may close an idle connection just as a request goes out on it.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
        trust_env=False,  # a proxy would be measured too
    ) as http:
        model = settings.served_model_name
        if model is None:
            async with _exchange(http, http.build_request("GET", "models")) as response:
                model = json.loads(await response.aread())["data"][0]["id"]
        yield Client(http, model)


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


def _has_token(choice: dict[str, Any], *, first: bool) -> bool:
    """Some servers send the role, or the reason for finishing, in a chunk of its own."""
    delta = choice["delta"]
    if any(delta.get(field) for field in ("content", "reasoning", "reasoning_content")):
        return True
    if choice.get("finish_reason") and first:
        return True
    return delta.get("content") == "" and not delta.get("role")  # a token that has no text


def _reason(body: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        body = str(json.loads(body)["error"]["message"])
    return " ".join(body.split())[:300]
