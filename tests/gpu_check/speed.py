"""Times `epd serve` with its default flags, and with `--no-exact`."""

import asyncio
import contextlib
import itertools
import json
import statistics
import time
from dataclasses import dataclass

import httpx

from tests.support.requests import chat, letters

TOKEN_TARGET_MS = 6
THROUGHPUT_TARGET = 9000  # tokens a second
EXACT_TARGET = 1.10  # times as long as with --no-exact

_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Load:
    streams: int
    tokens: int


@dataclass(frozen=True)
class Speeds:
    token_ms: float
    tokens_per_s: float


def _request(number, tokens):
    """With the penalty that Qwen2.5-VL's generation config has."""
    body = chat(letters(number, _PROMPT_TOKENS), max_tokens=tokens, repetition_penalty=1.05)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body |= {"logprobs": False, "top_logprobs": None, "return_stats": False}
    content = json.dumps(body).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    return head.encode() + content


async def _stream(url, number, tokens):
    """Seconds from the first token to the last. An HTTP library would cost more than the server."""
    reader, writer = await asyncio.open_connection(url.host, url.port)
    with contextlib.closing(writer):
        writer.write(_request(number, tokens))
        reply = await reader.readuntil(b"}")
        first = time.perf_counter()
        reply += await reader.read()
        elapsed_s = time.perf_counter() - first
    assert b'"completion_tokens":%d,' % tokens in reply, f"a reply is not whole: {reply[-400:]}"
    return elapsed_s


async def _measure(url, load):
    """After a short round to warm up. No two prompts are the same."""
    numbers = itertools.count()

    async def throughput(tokens):
        started = time.perf_counter()
        await asyncio.gather(*(_stream(url, next(numbers), tokens) for _ in range(load.streams)))
        return load.streams * tokens / (time.perf_counter() - started)

    await throughput(8)
    alone_s = [await _stream(url, next(numbers), load.tokens) for _ in range(3)]
    return Speeds(
        1e3 * statistics.median(alone_s) / (load.tokens - 1), await throughput(load.tokens)
    )


def _serve_and_measure(bench, model, load, flag):
    as_on_a_card = ("--topology", "epd") if bench.tiny else ()
    with bench.serve(model, flag, *as_on_a_card) as server:
        speeds = asyncio.run(_measure(httpx.URL(server.url), load))
        workers, counters = server.workers(), server.counters()
    layout = ", ".join("+".join(worker["roles"]) for worker in workers)
    layout += f"; a context of {workers[0]['max_model_len']}"
    layout += f"; {counters['preemptions']} preemptions"
    bench.check(f"with `{flag}` every stream was whole", True, layout)
    return speeds


def measure(bench, model, has_targets):
    """The targets are for the published shape."""
    load = Load(streams=8, tokens=16) if bench.tiny else Load(streams=256, tokens=256)

    def figure(text, value, target, is_met):
        verdict = ("met" if is_met else "MISSED") if has_targets else "not judged on this model"
        bench.figure(text, value, f"{target}: {verdict}")

    one, many = "One stream", f"{load.streams} streams of {load.tokens} tokens"
    exact = _serve_and_measure(bench, model, load, "--exact")
    value, target = f"{exact.token_ms:.2f} ms a token", f"at most {TOKEN_TARGET_MS}"
    figure(one, value, target, exact.token_ms <= TOKEN_TARGET_MS)
    value, target = f"{exact.tokens_per_s:,.0f} tokens a second", f"at least {THROUGHPUT_TARGET:,}"
    figure(many, value, target, exact.tokens_per_s >= THROUGHPUT_TARGET)

    loose = _serve_and_measure(bench, model, load, "--no-exact")
    ratios = {one: exact.token_ms / loose.token_ms, many: loose.tokens_per_s / exact.tokens_per_s}
    for text, ratio in ratios.items():
        value, target = f"{ratio:.2f} times as long", f"at most {EXACT_TARGET:.2f}"
        figure(f"{text}, exact against `--no-exact`", value, target, ratio <= EXACT_TARGET)
