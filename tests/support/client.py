"""Talks to a running gateway."""

import contextlib
import json
import secrets
import socket
import ssl
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx


def eventually(condition, what="", timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never happened: {what or condition}"
        time.sleep(0.02)
    return value


def route_of(body):
    return "/v1/completions" if "prompt" in body else "/v1/chat/completions"


@dataclass
class Reply:
    """The same whether it was streamed or not."""

    choices: dict = field(default_factory=dict)
    usage: dict | None = None
    stats: dict | None = None
    prompt_logprobs: list = field(default_factory=list)  # of a chat

    def add(self, message):
        assert "error" not in message, message
        self.usage, self.stats = message.get("usage"), message.get("stats")
        self.prompt_logprobs += message.get("prompt_logprobs", [])
        for part in message["choices"]:
            choice = self.choices.setdefault(part["index"], {"text": "", "tokens": []})
            content = part.get("message") or part.get("delta") or {"content": part.get("text")}
            choice["text"] += content.get("content") or ""
            choice["finish_reason"] = part["finish_reason"]
            if (logprobs := part["logprobs"]) and "content" in logprobs:
                choice["tokens"] += logprobs["content"]
            elif logprobs:
                columns = (logprobs[name] for name in ("tokens", "token_logprobs", "top_logprobs"))
                names = ("token", "logprob", "top_logprobs")
                choice["tokens"] += [
                    dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)
                ]
        return self

    @property
    def bits(self):
        """All that must be equal between two runs of a request."""
        counts = self.usage["prompt_tokens"], self.usage["completion_tokens"]
        return self.choices, *counts, *self.prompt_logprobs

    @property
    def text(self):
        return self.choices[0]["text"]

    @property
    def tokens(self):
        return self.choices[0]["tokens"]

    @property
    def cached(self):
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    @property
    def encoded(self):
        return self.stats["units_encoded"]


class Client:
    def __init__(self, url, api_key=None, certificate=None):
        self.url = url
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=240,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            verify=ssl.create_default_context(cafile=certificate) if certificate else True,
        )

    def post(self, body):
        return self.http.post(route_of(body), json=body)

    def ask(self, body):
        if body.get("stream"):
            return self.follow(body)
        response = self.post(body)
        assert response.status_code == 200, response.text
        return Reply().add(response.json())

    def ask_together(self, bodies):
        with ThreadPoolExecutor(len(bodies)) as threads:
            return list(threads.map(self.ask, bodies))

    def cold(self, body):
        """Under a salt of its own, which no cache knows."""
        reply = self.ask({**body, "cache_salt": secrets.token_hex(8), "stream": False})
        assert reply.cached == 0
        return reply

    def events(self, body):
        with self.http.stream("POST", route_of(body), json={**body, "stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line:
                    yield json.loads(line.removeprefix("data: "))

    def follow(self, body, at=None):
        """Stream a reply, and call `at[n]` once n events have come."""
        reply = Reply()
        for count, event in enumerate(self.events(body), start=1):
            reply.add(event)
            (at or {}).get(count, lambda: None)()
        return reply

    def refusal(self, body, status=400):
        response = self.post(body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def is_healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def workers(self, role=None):
        workers = self.http.get("/cluster").json()["workers"]
        return [worker for worker in workers if role is None or role in worker["roles"]]

    def counters(self, role=None):
        return sum((Counter(worker["counters"]) for worker in self.workers(role)), Counter())

    @contextlib.contextmanager
    def counting(self, role=None):
        """Yields a counter that afterwards holds what the workers' counters grew by."""
        before, growth = self.counters(role), Counter()
        yield growth
        growth.update(self.counters(role) - before)

    def open_request(self, body):
        """Send a request on a socket that nobody reads. Closing it is the client leaving."""
        url, content = httpx.URL(self.url), json.dumps(body).encode()
        head = (
            f"POST {route_of(body)} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((url.host, url.port))
        connection.sendall(head.encode() + content)
        return connection

    def load(self, name, role=None):
        return sum(worker["load"][name] for worker in self.workers(role))

    def reset(self):
        self.http.post("/reset_prefix_cache").raise_for_status()

    def held(self):
        """Every pin and queue that is not at zero."""
        cluster = self.http.get("/cluster").json()
        loads = {
            (worker["id"], name): value
            for worker in cluster["workers"]
            for name, value in worker["load"].items()
            if name != "total_blocks"
        }
        return {k: v for k, v in {**loads, "requests": cluster["requests"]}.items() if v}

    def assert_drains(self, timeout_s=15):
        deadline = time.monotonic() + timeout_s
        while (held := self.held()) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert held == {}
