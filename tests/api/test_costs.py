"""What a request can cost a real gateway: its peak memory against its charge, and refusals."""

import base64
import contextlib
import functools
import gc
import gzip
import json
import re
import signal
import socket
import tracemalloc
import zlib
from dataclasses import dataclass
from pathlib import Path

import grpc
import httpx
import pytest

import epd
from epd.errors import InvalidRequest
from epd.v1 import gateway_pb2 as pb
from tests.api.gateways import KEY, second_gateway, tokens_of
from tests.support.client import Client, Reply, eventually
from tests.support.requests import chat, completion, file_of, picture

MIB = 1 << 20
FLAG = "--request-memory-bytes"
NOISE = 10 * MIB
"""Sockets' and threads' buffers and the heap's holes, which the budget leaves a margin for."""


def note_peak_charge(file):
    """Run in the gateway. SIGUSR2 starts a measurement, and SIGWINCH traces allocations."""
    from epd import host
    from epd_gateway.budget import MemoryBudget

    original, peak = MemoryBudget.__init__, [0]

    def __init__(self, capacity, on_change):
        def noting(amount):
            on_change(amount)
            if self.used > peak[0]:
                peak[0] = self.used
                file.write_text(str(self.used))

        original(self, capacity, noting)

    def restart(*_):
        tracemalloc.stop()
        gc.collect()
        host.return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")
        peak[0] = 0
        file.write_text("0")

    def trace(*_):
        tracemalloc.start()
        file.with_name("traced").write_text(json.dumps(tracemalloc.get_traced_memory()))

    MemoryBudget.__init__ = __init__
    signal.signal(signal.SIGUSR2, restart)
    signal.signal(signal.SIGWINCH, trace)
    gc.disable()  # a request's memory must go when its charge does, and not some time later


@dataclass
class Cost:
    charged: int = 0
    spent: int = 0


class Metered(Client):
    def __init__(self, fleet, file):
        prepare = functools.partial(note_peak_charge, file)
        self.service = fleet.start(
            "gateway", prepare=prepare, request_memory_bytes=400 * MIB
        ).wait()
        self.file = file
        super().__init__(f"http://{self.service.address}", KEY)
        eventually(self.is_healthy)
        self.ask(chat(picture(1), "The first request loads what all use", n=2))

    def memory(self, name):
        status = Path(f"/proc/{self.service.pid}/status").read_text()
        return int(re.search(rf"{name}:\s+(\d+)", status)[1]) << 10

    def restart(self):
        self.file.unlink()
        self.service.signal(signal.SIGUSR2)
        eventually(lambda: self.is_healthy() and written(self.file))

    @contextlib.contextmanager
    def measuring(self):
        self.restart()
        cost, before = Cost(), self.memory("VmRSS")
        yield cost
        eventually(lambda: used(self) == 0, "all is given back")
        cost.charged = int(self.file.read_text())
        cost.spent = self.memory("VmHWM") - before
        assert cost.spent <= cost.charged + NOISE

    @contextlib.contextmanager
    def freeing(self):
        """By Python's own count, since the allocator may keep pages that are free."""

        def traced():
            (file := self.file.with_name("traced")).unlink(missing_ok=True)
            self.service.signal(signal.SIGWINCH)
            return json.loads(eventually(lambda: self.is_healthy() and written(file)))

        traced()
        yield
        eventually(lambda: traced()[0] < 4 * MIB, "the memory is freed", 10)
        assert traced()[1] > 12 * MIB
        self.restart()

    def call(self, method, data):
        with grpc.insecure_channel(self.http.get("/cluster").json()["grpc_address"]) as channel:
            call = channel.unary_stream(f"/epd.v1.GatewayService/{method}")
            return list(call(data, metadata=[("authorization", f"Bearer {KEY}")]))


def written(file):
    return file.exists() and file.read_text()


def used(client, name="bytes"):
    text = client.http.get("/metrics").text
    return float(re.search(rf"^epd:request_memory_{name}{{.*}} (\S+)", text, re.M)[1])


@pytest.fixture(scope="module")
def gateway(api, tmp_path_factory):
    gateway = Metered(api, tmp_path_factory.mktemp("peak") / "peak")
    yield gateway
    gateway.service.kill()


@pytest.fixture(scope="module")
def tight(api):
    return second_gateway(api, request_memory_bytes=32 * MIB, max_concurrent_requests=4)


def calling(name="f", arguments="{}", id="1"):
    call = {"id": id, "function": {"name": name, "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


def saying(text, count=1):
    return {"messages": [{"role": "user", "content": text}] * count}


def text_file(text):
    return {"type": "input_file", "file_data": base64.b64encode(text.encode()).decode()}


def calls_and_texts(count):
    call = {"type": "function_call", "call_id": "", "name": ""}
    return {"input": [call, {"role": "assistant", "content": "a" * 300}] * count}


def blocks(block, count=1):
    return saying([block] * count)


COUNT = "/v1/messages/count_tokens"
LARGE = {
    "many items": ("/v1/responses", lambda: calls_and_texts(7000), "context length"),
    "a text file": (
        "/tokenize",
        lambda: blocks(text_file("a" * 12 * MIB + "😀")),
        "context length",
    ),
    "many blocks": (COUNT, lambda: blocks("", 30_000), None),
    "many results": (
        COUNT,
        lambda: blocks({"type": "tool_result", "tool_use_id": "", "content": "a"}, 10_000),
        "context length",
    ),
    "a large block": (
        "/v1/messages",
        lambda: blocks({"type": "image", "source": {"type": "base64", "data": "A" * 30 * MIB}}),
        "unknown format",
    ),
    "a long document": (
        "/v1/messages",
        lambda: blocks(
            {"type": "document", "title": "😀", "source": {"type": "text", "data": "a" * 20 * MIB}}
        ),
        "context length",
    ),
    "numbers for messages": ("/tokenize", lambda: {"messages": [1] * 500_000}, "messages[0]"),
    "bad biases": (
        "/v1/completions",
        lambda: completion("x", logit_bias={f"k{n}": "x" for n in range(50_000)}),
        "logit_bias",
    ),
    "many messages": ("/tokenize", lambda: saying("", 15_000), "context length"),
    "many parts": ("/tokenize", lambda: saying([""] * 30_000), None),
    "many prompts": ("/v1/completions", lambda: completion([""] * 30_000), "--max-n"),
    "many ids": ("/v1/completions", lambda: completion([300] * 500_000), "context length"),
    "a long prediction": (
        "/v1/completions",
        lambda: completion("x", prediction={"content": "a." * 15_000}),
        "prediction has at least",
    ),
    "JSON in a string": ("/tokenize", lambda: calling("f", json.dumps([[]] * 50_000)), None),
    "a long name": ("/tokenize", lambda: calling("f" * MIB), "context length"),
    "a long id": ("/tokenize", lambda: calling(id="f" * MIB), "context length"),
    "a long text": ("/tokenize", lambda: saying("a" * 40 * MIB), "context length"),
    "one emoji": ("/tokenize", lambda: saying("a" * 8 * MIB + "😀"), "context length"),
    "a token a byte": ("/tokenize", lambda: {"prompt": "a." * 15_000}, None),
    "typed markers": ("/tokenize", lambda: saying("😀" + "<image>" * 4000), None),
    "detokenizing": ("/detokenize", lambda: {"tokens": [70] * 300_000}, None),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_request_takes_no_more_than_it_is_charged(gateway, name):
    route, body, refusal = LARGE[name]
    with gateway.measuring() as cost:
        response = gateway.http.post(route, json=body())
    assert response.status_code == (400 if refusal else 200), response.text[:300]
    assert (refusal or "") in response.text
    assert cost.charged > MIB


@pytest.mark.parametrize("stream", [False, True])
def test_scored_prompts_take_far_less_than_their_reply(gateway, stream):
    prompts = [[30 + number] * 2000 for number in range(8)]
    body = completion(prompts, echo=True, logprobs=20, prompt_logprobs=20, max_tokens=0)
    with gateway.measuring() as cost:
        response = gateway.post(body | {"stream": stream})
    assert response.status_code == 200
    assert len(response.content) > cost.charged + NOISE


def test_a_refused_body_is_freed_at_once(gateway):
    for body in (saying("a" * 30 * MIB), {"unknown": "a" * 30 * MIB, "messages": 7}):
        with gateway.freeing():
            gateway.refusal(body)


@pytest.mark.parametrize("ending", ["whole", "stream", "left", "bad file", "refused by gRPC"])
def test_a_request_is_freed_however_it_ends(gateway, ending):
    file = file_of(picture(1)) + bytes(12 * MIB)
    body = chat(file, "x", stream=ending != "whole")
    with gateway.freeing():
        if ending == "left":
            next(events := gateway.events(body | {"max_tokens": 1500}))
            events.close()
        elif ending == "bad file":
            gateway.refusal(chat(file[8:], "x"))
        elif ending == "refused by gRPC":
            message = {"role": "user", "parts": [{"image": {"data": file}}]}
            request = pb.ChatRequest(messages=[message], options={"max_tokens": 9999})
            with pytest.raises(grpc.RpcError, match="context length"):
                gateway.call("Chat", request.SerializeToString())
        else:
            gateway.ask(body)


@pytest.mark.parametrize("value", [b"1", b"{}", b'""'])
def test_millions_of_values_are_refused_before_they_are_read(gateway, value):
    body = b'{"messages": [%b1]}' % ((value + b",") * 8_000_000)
    with gateway.measuring() as cost:
        response = gateway.http.post("/tokenize", content=body)
    assert (response.status_code, "--max-json-values" in response.text) == (400, True)
    assert cost.charged < 5 * MIB


def test_millions_of_fields_are_refused_before_they_are_parsed(gateway):
    with gateway.measuring() as cost, pytest.raises(grpc.RpcError, match="--max-json-values"):
        gateway.call("Chat", pb.ChatRequest(messages=[{}]).SerializeToString() * 500_000)
    assert cost.charged < 5 * MIB
    with pytest.raises(grpc.RpcError, match=r"INVALID_ARGUMENT(.|\n)*valid"):
        gateway.call("Chat", b"\x0a\x7f")


def test_many_choices_with_logprobs_take_no_more_than_they_are_charged(gateway):
    bias = dict.fromkeys(range(200), 0.5)
    body = chat("Go", n=128, max_tokens=24, top_logprobs=20, logit_bias=bias, temperature=1, seed=1)
    with gateway.measuring() as cost:
        whole = gateway.post(body)
    assert "content-length" not in whole.headers and cost.charged < 40 * MIB
    first = Reply().add(whole.json()).choices
    assert len(first) == 128
    assert [first[0], first[1]] == list(
        gateway.ask(body | {"n": 2, "stream": True}).choices.values()
    )


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_cannot_fit_is_refused_before_any_work(tight, stream):
    with tight.counting() as work:
        error = tight.refusal(
            chat("Go", n=128, max_tokens=2000, top_logprobs=20, stream=stream), 413
        )
    assert FLAG in error["message"] and "max_tokens" in error["message"]
    assert not work["admitted_sequences"]


def test_a_grpc_client_can_tell_that_a_retry_would_not_help(tight):
    address = tight.http.get("/cluster").json()["grpc_address"]
    with epd.Client(address, KEY) as client, pytest.raises(InvalidRequest, match=FLAG):
        client.chat("Go", n=128, max_tokens=2000)


def test_a_body_is_not_charged_beside_what_it_was_parsed_to(tight):
    assert "context length" in tight.refusal(saying("a" * 7 * MIB))["message"]


def upload(client, declared, sent):
    url = httpx.URL(client.url)
    connection = socket.create_connection((url.host, url.port))
    connection.sendall(
        b"POST /tokenize HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %b\r\n"
        b'Content-Length: %d\r\n\r\n"%b' % (KEY.encode(), declared, b"a" * (sent - 1))
    )
    return connection


def test_stalled_uploads_hold_no_place_and_only_what_they_have_sent(tight):
    assert used(tight, "limit_bytes") == 32 * MIB
    with contextlib.ExitStack() as uploads:
        for _ in range(16):
            uploads.enter_context(upload(tight, 8 * MIB, 1))
        eventually(lambda: used(tight) == 16)
        assert tight.ask(chat("Hi")).tokens

        uploads.enter_context(upload(tight, 12 * MIB - 99, 12 * MIB - 100))
        eventually(lambda: used(tight) == 12 * MIB - 84)
        response = tight.post(saying("a" * MIB))
        assert (response.status_code, FLAG in response.text) == (429, True)
        assert tight.ask(chat("Hi", logprobs=False, top_logprobs=0)).text
    eventually(lambda: used(tight) == 0)
    assert "context length" in tight.refusal(saying("a" * MIB))["message"]


def test_a_slow_reader_is_paused_and_gets_the_same_bits(gateway):
    body = chat("Go on", n=16, max_tokens=400, top_logprobs=20, temperature=1, seed=3, stream=True)

    def stall():
        eventually(lambda: gateway.held() == {"requests": 1}, "the workers stop", 120)

    reply = gateway.follow(body, at={1: stall})
    assert reply.stats["recoveries"] > 0
    assert reply.bits == gateway.ask(body | {"stream": False}).bits


BODY = json.dumps({"prompt": "café 😀"}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("coding", "encode"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("UTF-8", b"\xef\xbb\xbf".__add__)],
)
def test_a_compressed_body_is_the_same_request(api, coding, encode):
    pieces = (bytes([byte]) for byte in encode(BODY.encode()))
    response = api.http.post("/tokenize", content=pieces, headers={"Content-Encoding": coding})
    assert response.json()["tokens"] == tokens_of(api, json.loads(BODY))


@pytest.mark.parametrize(
    ("body", "coding", "cause"),
    [
        ('{"prompt": "café"}'.encode("latin-1"), "", "not UTF-8"),
        (BODY.encode("utf-16"), "", "not UTF-8"),
        (rb'{"prompt": "cut \ud83d"}', "", "half a character"),
        (rb'{"prompt": "\ude00 cut"}', "", "half a character"),
        (BODY.encode(), "gzip", "Content-Encoding"),
        (gzip.compress(BODY.encode())[:-9], "gzip", "cut off"),
        (gzip.compress(BODY.encode()) * 2, "gzip", "more data follows"),
        (b"x", "br", "Content-Encoding br"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_read_names_the_cause(api, body, coding, cause):
    response = api.http.post("/tokenize", content=body, headers={"Content-Encoding": coding})
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(("limited", "flag"), [("narrow", "--max-body-bytes"), ("tight", FLAG)])
def test_a_body_is_limited_as_it_inflates(request, limited, flag):
    body = gzip.compress(b'"' + b"a" * 20 * MIB)
    client = request.getfixturevalue(limited)
    response = client.http.post("/tokenize", content=body, headers={"Content-Encoding": "gzip"})
    assert (response.status_code, flag in response.text) == (413, True)
