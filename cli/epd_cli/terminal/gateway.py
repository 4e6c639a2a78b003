"""What the terminal's commands share: reaching the gateway, writing requests, and failing."""

import base64
import contextlib
import re
import ssl
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from epd_cli.terminal.settings import Asking, Connection

Json = dict[str, Any]

CHAT = "/v1/chat/completions"

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class CommandError(Exception):
    """Its message is for the person at the terminal."""


@contextlib.contextmanager
def reporting(command: str, connection: Connection) -> Iterator[None]:
    try:
        yield
        return
    except (httpx.TransportError, httpx.InvalidURL) as error:
        reason = f"no answer from {connection.base_url} ({error}). "
        reason += _hint(error, connection)
    except BrokenPipeError:
        raise
    except (CommandError, OSError) as error:
        reason = str(error)
    print(f"epd {command}: {printable(reason)}", file=sys.stderr)
    raise SystemExit(1)


def _hint(error: Exception, connection: Connection) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "Give its certificate as --ssl-certfile, and a name that is in it as --url"
    hung_up = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)
    if hung_up and connection.base_url.startswith("http:"):
        return "Is `epd serve` running there, and without TLS?"
    return "Is `epd serve` running there?"


def printable(text: str) -> str:
    """Without the characters that would give orders to a terminal."""
    return _CONTROLS.sub("", text)


def client_options(connection: Connection) -> Json:
    """For httpx. There is no limit on waiting, since a picture may take minutes on a CPU."""
    url, key = httpx.URL(connection.base_url), next(reversed(connection.api_key), None)
    is_local = url.host in ("127.0.0.1", "::1", "localhost")
    return {
        "base_url": url,
        "headers": {"Authorization": f"Bearer {key}".encode()} if key else {},
        "timeout": httpx.Timeout(None, connect=10),
        "limits": httpx.Limits(max_connections=None),
        "trust_env": not is_local,  # or a proxy gets it
        "verify": _trust(connection.ssl_certfile, is_local),
    }


def _trust(certificate: Path | None, is_local: bool) -> ssl.SSLContext:
    if certificate is None:
        return httpx.create_ssl_context()
    try:
        context = ssl.create_default_context(cafile=certificate)
    except OSError as error:
        raise CommandError(f"cannot use {certificate} as --ssl-certfile: {error}") from error
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # so that the gateway's own will do
    context.check_hostname = not is_local  # a certificate seldom names loopback
    return context


def error_message(response: httpx.Response) -> str:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"{response.url} answered {response.status_code}, and not as a gateway does"
    return f"{message} (--api-key)" if response.status_code == 401 else message


def data_url(data: bytes) -> str:
    """The gateway tells a file's format by its content."""
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def _url(source: str) -> str:
    """`source` is a file or a URL, here and in the parts below."""
    is_url = source.startswith(("http://", "https://", "data:"))
    return source if is_url else data_url(Path(source).expanduser().read_bytes())


def image_part(source: str, asking: Asking) -> Json:
    return {"type": "image_url", "image_url": {"url": _url(source), "detail": asking.detail}}


def video_part(source: str) -> Json:
    return {"type": "video_url", "video_url": {"url": _url(source)}}


def file_part(source: str, asking: Asking) -> Json:
    url = _url(source)
    file = {"file_data" if url.startswith("data:") else "file_url": url}
    name = {} if url == source else {"filename": Path(source).name}
    return {"type": "file", "file": file | name, "detail": asking.detail}


def user_message(attached: list[Json], text: str) -> Json:
    return {"role": "user", "content": [*attached, {"type": "text", "text": text}]}


def chat_body(messages: list[Json], asking: Asking) -> Json:
    system = [{"role": "system", "content": asking.system}] if asking.system else []
    limits = {"max_tokens": asking.max_tokens, "temperature": asking.temperature}
    effort = {"reasoning_effort": asking.reasoning_effort} if asking.reasoning_effort else {}
    model = {"model": asking.adapter} if asking.adapter else {}
    special = {"skip_special_tokens": False} if asking.keep_special_tokens else {}
    return {"messages": [*system, *messages], **limits, **effort, **model, **special}
