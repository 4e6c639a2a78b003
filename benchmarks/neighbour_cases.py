"""Requests and faults that could harm other requests, each with the result that it must get.

A case raises `Wrong` if it does not get that, and returns a few words on what it saw.
"""

import contextlib
import functools
import http.client
import itertools
import json
import os
import random
import re
import secrets
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import grpc

from epd.v1 import gateway_pb2

T = TypeVar("T")
Json = dict[str, Any]
Body = Json | bytes | Iterator[bytes] | None

CHAT = "/v1/chat/completions"
MIB = 1 << 20
NEARLY_THE_LIMIT = 127 * MIB
PATIENCE_S = 200.0


class Wrong(Exception):
    pass


def expect(condition: object, otherwise: object) -> None:
    if not condition:
        raise Wrong(str(otherwise)[:300])


def until(condition: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        expect(time.monotonic() < deadline, f"never happened: {what}")
        time.sleep(0.1)
    return value


def together(work: Callable[[T], Any], items: Iterable[T]) -> list[Any]:
    with ThreadPoolExecutor(len(each := list(items))) as threads:
        return list(threads.map(work, each))


def chat(text: str = "Tell a story.", **options: Any) -> Json:
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": 4, "ignore_eos": True, "seed": 1} | options


@dataclass(frozen=True)
class Gateway:
    port: int
    key: str
    log: Path
    scale: int  # of the answers and prompts that have to keep a worker busy

    def open(self, path: str, body: Body = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with contextlib.closing(connection):
            with contextlib.suppress(ConnectionError):  # a refusal may come before the body's end
                connection.request("POST" if data else "GET", path, data, headers)
            assert connection.sock is not None
            response = http.client.HTTPResponse(connection.sock)  # which keeps the socket open
        response.begin()
        return response

    def ask(self, path: str, body: Body = None, *statuses: int) -> Json:
        """The reply, which must have one of `statuses`, or else 200."""
        with self.open(path, body) as response:
            reply = response.read()
        expect(response.status in (statuses or (200,)), f"{response.status}: {reply[:250]!r}")
        return dict(json.loads(reply), status=response.status)

    def workers(self, role: str) -> list[Json]:
        return [worker for worker in self.ask("/cluster")["workers"] if role in worker["roles"]]

    def call(self, message: bytes, *, keyed: bool) -> grpc.StatusCode:
        """Over gRPC, on a connection of its own."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        metadata = [("authorization", f"Bearer {self.key}")] * keyed
        with grpc.insecure_channel(self.ask("/cluster")["grpc_address"], options) as channel:
            method: Any = channel.unary_stream("/epd.v1.GatewayService/Chat")
            replies = method(message, metadata=metadata, timeout=PATIENCE_S)
            with contextlib.suppress(grpc.RpcError):
                list(replies)
            return grpc.StatusCode(replies.code())


@dataclass(frozen=True)
class Case:
    run: Callable[[Gateway], str]
    repeats: bool
    """It is over quickly, and is sent again and again for as long as the streams are timed."""


CASES: dict[str, Case] = {}


def case(*, repeats: bool = False) -> Callable[[Callable[[Gateway], str]], None]:
    def register(run: Callable[[Gateway], str]) -> None:
        CASES[run.__name__.replace("_", "-")] = Case(run, repeats)

    return register


@functools.lru_cache(4)
def repeated(start: bytes, item: bytes, end: bytes, size: int) -> bytes:
    """A body of about `size` bytes."""
    return start + item * (size // len(item)) + end


def events_of(stream: Iterable[bytes]) -> Iterator[Json]:
    return (json.loads(line[6:]) for line in stream if line.startswith(b"data: {"))


def flag_named(reply: Json) -> str:
    flags = re.findall(r"--[a-z-]+", reply["error"]["message"])
    expect(flags, f"the refusal names no flag: {reply}")
    return f"refused by {flags[0]}"


@case(repeats=True)
def numbers_for_messages(gateway: Gateway) -> str:
    for size in (MIB, 10 * MIB, NEARLY_THE_LIMIT):
        gateway.ask("/tokenize", repeated(b'{"messages":[', b"1,", b"1]}", size), 400, 413)
    return "refused at 1, 10 and 127 MiB"


@case(repeats=True)
def millions_of_values(gateway: Gateway) -> str:
    start = json.dumps(chat())[:-1].encode() + b',"chat_template_kwargs":{"x":['
    for item, size in ((b"[],", 9 * MIB), (b'{"a":1},', NEARLY_THE_LIMIT)):
        flag = flag_named(gateway.ask(CHAT, repeated(start, item, b"1]}}", size), 400, 413))
    gateway.ask("/v1/completions", repeated(b'{"prompt":[', b"7,", b"7]}", 3 * MIB), 400, 413)
    return flag


@case(repeats=True)
def millions_of_grpc_values(gateway: Gateway) -> str:
    empty_message = gateway_pb2.ChatRequest(messages=[gateway_pb2.Message()]).SerializeToString()
    for size in (6 * MIB, NEARLY_THE_LIMIT):
        code = gateway.call(repeated(b"", empty_message, b"", size), keyed=True)
        expect(code.name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"), code)
    return code.name


@case(repeats=True)
def long_function_name(gateway: Gateway) -> str:
    body, call = chat(), {"name": "ab_1" * (MIB // 4), "arguments": "{}"}
    body["messages"] += [
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ]
    error = gateway.ask(CHAT, body, 400)["error"]
    expect(error["code"] == "context_length_exceeded", error)
    return "400 context_length_exceeded"


@case(repeats=True)
def too_many_logprobs(gateway: Gateway) -> str:
    body = chat(n=128, logprobs=True, top_logprobs=20, max_tokens=8000)
    return flag_named(gateway.ask(CHAT, body, 400, 413))


@case()
def many_logprobs(gateway: Gateway) -> str:
    body = chat(n=128, logprobs=True, top_logprobs=20, max_tokens=64 * gateway.scale)
    with gateway.open(CHAT, body) as response:
        reply = response.read()
    entries = reply.count(b'"logprob":')
    expect(entries == 128 * body["max_tokens"] * 21, f"{response.status}: {reply[:250]!r}")
    return f"{entries:,} logprobs in {len(reply) / MIB:.0f} MiB"


@case()
def many_biases(gateway: Gateway) -> str:
    biases = {str(token): 100 if token == 70 else -1 for token in range(4096)}
    choices = gateway.ask(CHAT, chat(n=128, logit_bias=biases, return_token_ids=True))["choices"]
    expect([choice["token_ids"] for choice in choices] == [[70] * 4] * 128, choices)
    return "128 choices follow the bias"


@case()
def stalled_uploads(gateway: Gateway) -> str:
    head = f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {gateway.key}\r\n"
    upload = head + "Content-Type: application/json\r\nContent-Length: 1000000\r\n\r\n{"
    with _connections(gateway, 512 + 64) as connections:
        for number, connection in enumerate(connections):
            connection.sendall((upload if number < 512 else head).encode())
        gateway.ask(CHAT, chat())
        for connection in connections:
            with contextlib.suppress(ConnectionResetError):
                answer = connection.makefile("rb").read()
                expect(answer == b"" or answer.startswith(b"HTTP/1.1 408"), answer)
    return "others are served, and the uploads are ended"


@case(repeats=True)
def many_large_bodies(gateway: Gateway) -> str:
    start, end = b'{"messages":[{"role":"user","content":"', b'"}]}'
    body = repeated(start, b"word ", end, NEARLY_THE_LIMIT)

    def upload(says_its_length: bool) -> object:
        chunks = (body[at : at + MIB // 4] for at in range(0, len(body), MIB // 4))
        return gateway.ask(CHAT, body if says_its_length else chunks, 400, 413, 429)["status"]

    statuses = together(upload, [True, False] * 250)
    return ", ".join(f"{count} of {status}" for status, count in sorted(Counter(statuses).items()))


@case(repeats=True)
def large_grpc_messages(gateway: Gateway) -> str:
    request = gateway_pb2.ChatRequest()
    request.messages.add(role="user").parts.add(text="word " * (NEARLY_THE_LIMIT // 5))
    message = request.SerializeToString()
    for keyed, right in ((False, "UNAUTHENTICATED"), (True, "INVALID_ARGUMENT RESOURCE_EXHAUSTED")):
        codes = together(lambda keyed: gateway.call(message, keyed=keyed), [keyed] * 10)
        expect(all(code.name in right for code in codes), codes)
    return "ten without the key and ten with it are refused"


@case()
def thousands_of_messages(gateway: Gateway) -> str:
    turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]

    def tokenize(turns: int, *statuses: int) -> Json:
        return gateway.ask("/tokenize", {"messages": turn * turns + turn[:1]}, *statuses)

    one, two = (tokenize(turns)["count"] for turns in (1, 2))
    seen = []
    for turns, statuses in ((200, [200]), (2000, [200]), (20_000, [200, 400, 413])):
        started_s = time.perf_counter()
        reply = tokenize(turns, *statuses)
        seen.append(f"{2 * turns:,}: {reply['status']} in {time.perf_counter() - started_s:.2f} s")
        if "error" in reply:
            flag_named(reply)
        else:
            expect(reply["count"] == one + (turns - 1) * (two - one), reply["count"])
    return "; ".join(seen)


@case()
def many_connections(gateway: Gateway) -> str:
    with _connections(gateway, 1500) as connections:
        for connection in connections:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            expect((answer := connection.recv(4096)).startswith(b"HTTP/1.1 200"), answer)
        gateway.ask(CHAT, chat())
    return "1,500 are served at once"


@case()
def ambiguous_grammar(gateway: Gateway) -> str:
    form = {"grammar": "start: x\nx: x x x | x x | /(.|\\n)/"}
    body = chat(structured_outputs=form, max_tokens=300, min_tokens=300, ignore_eos=False)
    tokens, leave_at_s = 0, time.monotonic() + 30
    with gateway.open(CHAT, body | {"stream": True}) as response:
        expect(response.status == 200, response.status)
        for event in events_of(response):
            if "error" in event:
                expect("the grammar" in (reason := event["error"]["message"]), reason)
                return f"ended after {tokens} tokens: {reason[:60]}"
            tokens += 1
            if time.monotonic() > leave_at_s:
                return f"{tokens} tokens in 30 s, and then its client leaves"
    expect(tokens == 300, tokens)
    return "300 tokens"


@case()
def many_choices(gateway: Gateway) -> str:
    with gateway.open(CHAT, chat(n=128, max_tokens=2000, stream=True)) as crowd:
        expect(crowd.status == 200, crowd.status)
        until(lambda: _decode_load(gateway)["waiting"] >= 64, "the choices fill the batch")
        with ThreadPoolExecutor(1) as thread:
            other = thread.submit(gateway.ask, CHAT, chat(max_tokens=32))
            for line in itertools.takewhile(lambda _: not other.done(), crowd):
                expect(b'"length"' not in line, "the other request waited for a choice to end")
            other.result()
    return "another request passes them"


@case()
def steady_better_priority(gateway: Gateway) -> str:
    body = chat(max_tokens=32 * gateway.scale, priority=0)
    with _in_a_loop(lambda: gateway.ask(CHAT, body), threads=64):
        until(lambda: _decode_load(gateway)["waiting"] >= 16, "a queue forms")
        started_s = time.monotonic()
        gateway.ask(CHAT, chat(priority=10))
        return f"priority 10 is served after {time.monotonic() - started_s:.0f} s"


@case()
def slow_worker(gateway: Gateway) -> str:
    """Prompts come one at a time, so that no queue gives the slow worker away."""
    slow = gateway.workers("prefill")[0]

    def throttle() -> None:
        os.kill(slow["pid"], signal.SIGSTOP)
        time.sleep(0.09)
        os.kill(slow["pid"], signal.SIGCONT)
        time.sleep(0.01)

    def gets_much_less() -> bool:
        body = _long_prompt(secrets.randbits(32), 200 * gateway.scale) | {"return_stats": True}
        timeline = gateway.ask(CHAT, body)["stats"]["timeline"]
        went.append(any(entry["worker"] == slow["id"] for entry in timeline))
        return went.count(False) >= 3 * went.count(True) + 10  # by chance, once in 400 times

    went: list[bool] = []
    with _in_a_loop(throttle):
        until(gets_much_less, "it is passed over")
    return f"it gets {sum(went)} of the first {len(went)} prompts"


@case()
def two_deaths(gateway: Gateway) -> str:
    pids = [worker["pid"] for worker in gateway.workers("prefill")]
    bodies = [_long_prompt(seed) for seed in range(16)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)  # so that all sixteen are still there when they die
    with ThreadPoolExecutor(16) as threads:
        replies = threads.map(functools.partial(gateway.ask, CHAT), bodies)
        for pid in pids:
            time.sleep(1)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        choices = [reply["choices"] for reply in replies]
    expect(
        gateway.ask(CHAT, bodies[0] | {"cache_salt": "x"})["choices"] == choices[0], "other bits"
    )
    log = gateway.log.read_text()
    expect(log.count("resumes after") >= 16, "the deaths hit fewer than sixteen requests")
    expect("runs alone" not in log, "a request that only waited ran alone")
    until(lambda: len(gateway.workers("prefill")) == 2, "both are restarted")
    return "all sixteen are served, and none alone"


@case()
def frozen_worker(gateway: Gateway) -> str:
    (frozen,), started_s = gateway.workers("decode"), time.monotonic()
    os.kill(frozen["pid"], signal.SIGSTOP)
    until(lambda: any(w["id"] != frozen["id"] for w in gateway.workers("decode")), "a successor")
    return f"its successor serves after {time.monotonic() - started_s:.0f} s"


def _long_prompt(seed: int, length: int = 200) -> Json:
    """Too long for decode to compute itself, and in no cache."""
    words = random.Random(seed).choices(
        ["the", "fox", "dog", "and", "is", "over", "more"], k=length
    )
    return chat(" ".join(words), max_tokens=1, logprobs=True)


def _decode_load(gateway: Gateway) -> Json:
    return dict(gateway.workers("decode")[0]["load"])


@contextlib.contextmanager
def _connections(gateway: Gateway, count: int) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", gateway.port)
        yield [
            stack.enter_context(socket.create_connection(address, PATIENCE_S)) for _ in range(count)
        ]


@contextlib.contextmanager
def _in_a_loop(work: Callable[[], object], threads: int = 1) -> Iterator[None]:
    over = threading.Event()

    def loop() -> None:
        while not over.is_set():
            work()

    with ThreadPoolExecutor(threads) as pool:
        loops = [pool.submit(loop) for _ in range(threads)]
        try:
            yield
        finally:
            over.set()
    for each in loops:
        each.result()
