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
        (),
        "Require one of these keys, as a bearer token, on every route except /health and the web "
        "page.",
    )
    root_path: str | None = option(
        None, "The path prefix, such as /llm, under which a proxy serves the gateway."
    )
    allowed_origins: tuple[str, ...] = option(
        (),
        "An origin whose web pages may call the API (CORS), or '*' for all. May be repeated. "
        "Default: none.",
    )
    ssl_certfile: Path | None = option(
        None, "PEM certificate and its chain; turns on TLS on the HTTP and the gRPC port."
    )
    ssl_keyfile: Path | None = option(
        None, "PEM key of --ssl-certfile. Default: the key in the certificate's file."
    )
    chat_template: str | None = option(
        None, "A Jinja chat template, or its file, in place of the model's."
    )
    chat_template_date: str | None = option(
        None,
        "A fixed date, such as 2025-01-31, for a chat template that writes today's date. Default: "
        "today.",
    )
    default_chat_template_kwargs: str = option(
        "{}",
        "Arguments for the chat template, as JSON. A request's chat_template_kwargs override them.",
    )
    generation_config: str = option(
        "auto",
        "Where the sampling defaults come from: auto for the model's generation_config.json, "
        "vllm for none, or a folder with such a file.",
    )
    override_generation_config: str = option(
        "{}",
        "Sampling defaults, as JSON, that override --generation-config. A max_new_tokens here also "
        "limits every request.",
    )
    seed: int | None = option(
        None,
        "The seed for requests that have none, so that equal requests get equal answers. Default: "
        "a new seed for each request.",
        min=0,
        max=2**53 - 1,
    )
    reasoning_parser: str | None = option(
        None,
        "How thinking is marked, so that it goes to `reasoning_content`: think (also called qwen3 "
        "and deepseek_r1), gemma4 or none. Default: by the model's family.",
    )
    enable_tokenizer_info_endpoint: bool = option(
        False, "Serve /tokenizer_info, which makes lm-eval tokenise through this server."
    )
    model_root: str | None = option(
        None, "The `root` in /v1/models, where clients look for the tokenizer. Default: MODEL."
    )
    workers: tuple[str, ...] = option(
        (), "HOST:PORT of a worker, for use without Redis. May be repeated."
    )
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
        512, "Most requests in progress in one gateway. Further ones get a 429.", min=1
    )
    max_connections: int | None = option(
        None,
        "Most open connections on each port of a process. Over HTTP, a further one closes the "
        "connection that has been idle longest. Default: 2048, or twice --max-concurrent-requests "
        "if that is more.",
        min=2,
    )
    client_timeout_s: float = option(
        60.0, "How long a client may stall while it sends a request or reads a reply.", min=0.1
    )
    keep_alive_timeout_s: float = option(
        620.0, "How long an idle connection stays open. Keep it above your proxy's.", min=0.1
    )
    max_body_bytes: int = option(
        128 << 20,
        "Largest request body. It also limits the media that one request may fetch from URLs.",
        min=1,
        max=2**31 - 1,
    )
    request_memory_bytes: int | None = option(
        None,
        "Memory that the gateway may use for all requests together: their bodies, prompts, media "
        "and answers. Default: 3/4 of the spare memory of the machine or container, up to 4 GiB a "
        "process.",
        min=1 << 20,
    )
    max_json_values: int | None = option(
        None,
        "Limit on the parsing that a request needs, counted in JSON values. A string, an array or "
        "an object counts as 8, every 8 bytes of text as 1, and a data URL's content as nothing. "
        "Default: 2,097,152, or 4 for each token of the context if that is more.",
        min=64,
    )
    max_json_depth: int = option(64, "Deepest nesting of JSON in a request.", min=8, max=190)
    max_n: int = option(128, "Most choices in one request, over all its prompts.", min=1)
    priority_step_s: float = option(
        10.0,
        "How `priority` trades against waiting. A priority of 1 counts as arriving this many "
        "seconds later, and each doubling adds as much again. With 0, a lower number always goes "
        "first.",
        min=0,
        max=86400,
    )
    max_grammar_bytes: int = option(
        1 << 20, "Largest grammar or schema, or all the schemas of a request's tools.", min=1
    )

    def most_values(self, max_model_len: int) -> int:
        return self.max_json_values or max(1 << 21, 4 * max_model_len)
