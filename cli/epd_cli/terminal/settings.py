"""The flags of the commands that talk to a gateway."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from epd.options import Values, option


@dataclass(frozen=True)
class Connection:
    """Gateway"""

    url: str | None = option(None, "The gateway's URL. Default: from --host and --port.")
    host: str = option("127.0.0.1", "The gateway's host.")
    port: int = option(8000, "The gateway's HTTP port.", min=0, max=65535)
    api_key: Values = option((), "The gateway's key, if it has one. Of several, the last is sent.")
    ssl_certfile: Path | None = option(
        None, "PEM certificate to trust: the gateway's, or its authority's. It implies https."
    )

    @property
    def base_url(self) -> str:
        scheme = "https" if self.ssl_certfile else "http"
        if self.url:
            url = self.url if "://" in self.url else f"{scheme}://{self.url}"
            return url.rstrip("/").removesuffix("/v1")
        # EPD_HOST may be set for a server here that listens everywhere.
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{self.port}"


@dataclass(frozen=True)
class Asking:
    """Request"""

    system: str | None = option(None, "A system prompt.")
    detail: Literal["auto", "low", "high"] = option("auto", "low is quicker, and sees less.")
    max_tokens: int = option(512, "Longest answer, its thinking included.", min=1)
    temperature: float = option(0.0, "0 always takes the likeliest token.", min=0)
    reasoning_effort: str | None = option(
        None, "How much a model that thinks may do so: none, minimal, low, medium or high."
    )
    adapter: str | None = option(None, "The LoRA adapter to ask. Default: the base model.")
    keep_special_tokens: bool = option(
        False, "Leave special tokens in the answer, for a model whose markup consists of them."
    )


@dataclass(frozen=True)
class Extraction:
    """Extraction"""

    per_page: bool = option(False, "Ask about each page of a PDF or a TIFF on its own.")
    schema: Path | None = option(None, "A file with the JSON schema that every answer must fit.")
