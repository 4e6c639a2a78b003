"""The gateway's flags."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epd.errors import StartupError
from epd.options import Values, option

DEFAULT_GRPC_PORT = 50051


def json_object(text: str, flag: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise StartupError(f"{flag} must be a JSON object")


@dataclass(frozen=True)
class GatewaySettings:
    """Gateway"""

    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(8000, "HTTP port; 0 takes a free one.", min=0, max=65535)
    grpc_port: int | None = option(
        None,
        f"Port of the public gRPC service. Default: {DEFAULT_GRPC_PORT}, or else a free one.",
        min=0,
        max=65535,
    )
    api_server_count: int = option(
        1, "Number of gateway processes, which share the ports, limits and metrics.", min=1, max=256
    )
    api_key: Values = option(
        (), "Demand one of these bearer keys on every route but /health and the page."
    )
    root_path: str | None = option(
        None, "The prefix, such as /llm, under which a proxy shows the gateway."
    )
    allowed_origins: tuple[str, ...] = option(
        (), "Origin whose web pages may call the API (CORS), or '*'. By default, none."
    )
    ssl_certfile: Path | None = option(
        None, "PEM certificate and its chain; turns on TLS on the HTTP and the gRPC port."
    )
    ssl_keyfile: Path | None = option(None, "PEM key of --ssl-certfile. Default: in that file.")
    chat_template: str | None = option(
        None, "A Jinja chat template, or its file, in place of the model's."
    )
    chat_template_date: str | None = option(
        None, "The day, as 2025-01-31, for a template that writes the date. Default: today."
    )
    default_chat_template_kwargs: str = option(
        "{}", "The chat template's arguments, as JSON, where a request does not give them."
    )
    generation_config: str = option(
        "auto",
        "Where the sampling defaults come from: auto for the model's generation_config.json, "
        "vllm for none, or a folder with such a file.",
    )
    override_generation_config: str = option(
        "{}",
        "Sampling defaults over those, as JSON. Its max_new_tokens is a limit for every request.",
    )
    seed: int | None = option(
        None,
        "The seed of requests that have none, so that equal ones get equal answers. "
        "Default: a new one for each.",
        min=0,
        max=2**53 - 1,
    )
    reasoning_parser: str | None = option(
        None,
        "How thinking is marked, so that it goes to `reasoning_content`: think (also called qwen3 "
        "and deepseek_r1), gemma4 or none. Default: by the model's family.",
    )
    enable_tokenizer_info_endpoint: bool = option(
        False, "Serve /tokenizer_info, by which lm-eval finds that it can tokenise here."
    )
    model_root: str | None = option(
        None, "The `root` in /v1/models, where clients look for the tokenizer. Default: MODEL."
    )
    workers: tuple[str, ...] = option((), "HOST:PORT of a worker, for use without Redis.")
    worker_wait_s: float = option(
        60.0, "How long a request waits for a role that has no worker, before a 503.", min=0
    )

    def prefix(self) -> str:
        """--root-path as in `/llm`, or empty."""
        prefix = f"/{(self.root_path or '').strip('/')}".removesuffix("/")
        if not re.fullmatch(r"(/(?!\.+(/|$))[\w.~:@-]+)*", prefix, re.ASCII):
            raise StartupError("--root-path must be a plain path, such as /llm")
        return prefix


@dataclass(frozen=True)
class LimitSettings:
    """Limits"""

    max_concurrent_requests: int = option(
        512, "Requests in progress in one gateway; more get a 429.", min=1
    )
    max_connections: int | None = option(
        None,
        "Open connections on each port of a process. Over HTTP, one more ends the longest idle. "
        "Default: 2048, or twice --max-concurrent-requests.",
        min=2,
    )
    client_timeout_s: float = option(
        60.0, "How long a client may stall while it sends a request or reads a reply.", min=0.1
    )
    keep_alive_timeout_s: float = option(
        620.0, "How long an idle connection stays open. Keep it above your proxy's.", min=0.1
    )
    max_body_bytes: int = option(
        128 << 20, "Largest request, and the most media that one may fetch.", min=1, max=2**31 - 1
    )
    request_memory_bytes: int | None = option(
        None,
        "Memory for all requests' bodies, prompts, media and answers. "
        "Default: 3/4 of what the machine or container has spare, and at most 4 GiB a process.",
        min=1 << 20,
    )
    max_json_values: int | None = option(
        None,
        "Most values in a request. A string, an array or an object counts as 8, and 8 bytes of "
        "text as 1; data URLs are free. Default: 2,097,152, or 4 for each token of the context.",
        min=64,
    )
    max_json_depth: int = option(64, "Deepest nesting in a request.", min=8, max=190)
    max_n: int = option(128, "Most choices in one request, over all its prompts.", min=1)
    priority_step_s: float = option(
        10.0,
        "A `priority` of 1 counts as arriving this much later, and each doubling as much again. "
        "With 0, a lower priority always goes first, however long others have waited.",
        min=0,
        max=86400,
    )
    max_grammar_bytes: int = option(
        1 << 20, "Largest grammar or schema, or all the schemas of a request's tools.", min=1
    )

    def most_values(self, max_model_len: int) -> int:
        return self.max_json_values or max(1 << 21, 4 * max_model_len)
