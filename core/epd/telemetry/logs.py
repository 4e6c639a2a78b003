"""One line per record, as text or JSON, whatever a message holds."""

import json
import logging
from datetime import UTC, datetime
from typing import TextIO

_PACKAGES = ("epd", "epd_kernels", "epd_cli", "epd_gateway", "epd_encoder", "epd_decode")
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return super().formatMessage(record).translate(_CONTROLS)


class JsonLines(logging.Formatter):
    """A record's `extra={"fields": {...}}` become keys of their own."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def writes_json() -> bool:
    return any(isinstance(handler.formatter, JsonLines) for handler in logging.root.handlers)


def configure(service: str, level: str, style: str, stream: TextIO | None = None) -> None:
    handler = logging.StreamHandler(stream)
    text = _Text(f"%(asctime)s %(levelname)s {service}: %(message)s")
    handler.setFormatter(JsonLines(service) if style == "json" else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
