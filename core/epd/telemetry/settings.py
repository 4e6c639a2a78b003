"""The flags of logs and metrics. Traces follow OpenTelemetry's own OTEL_* variables."""

from dataclasses import dataclass
from typing import Literal

from epd.options import option


@dataclass(frozen=True)
class TelemetrySettings:
    """Monitoring"""

    metrics_port: int | None = option(
        None,
        "Serve Prometheus metrics on this port. Under `epd serve` it is the gateway's, and the "
        "workers take the ports after it.",
        min=1,
        max=65535,
    )
    log_format: Literal["text", "json"] = option("text", "How log lines are written.")
