"""A container's health check: `python -m epd_cli.probe HOST:PORT` fails unless that is serving.

It reads the services' TLS settings, since Kubernetes' own gRPC probe cannot speak TLS.
With `--gateway` it asks a gateway's HTTP port, over TLS if that has a certificate.
"""

from pathlib import Path
from typing import Annotated, Any

import grpc
import httpx
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from epd.fleet.credentials import client_tls
from epd.settings import FleetSettings
from epd_cli import process
from epd_cli.flags import with_settings

_TIMEOUT_S = 5.0


@with_settings
def probe(
    *,
    address: Annotated[str, typer.Argument(help="HOST:PORT of a worker, or a gateway's gRPC.")],
    plaintext: Annotated[bool, typer.Option(help="Ignore the TLS flags, for a gateway.")] = False,
    gateway: Annotated[bool, typer.Option(help="The address is a gateway's HTTP port.")] = False,
    ssl_certfile: Annotated[
        Path | None, typer.Option(envvar="EPD_SSL_CERTFILE", help="Set if that port has TLS.")
    ] = None,
    fleet: FleetSettings,
) -> None:
    """Exit with 0 if the service is healthy, and otherwise say why not."""
    with process.reporting("probe", "error"):
        if gateway:
            _ask_gateway(f"{'https' if ssl_certfile else 'http'}://{address}/health")
        else:
            _ask_service(address, fleet, None if plaintext else client_tls(fleet))


def _ask_gateway(url: str) -> None:
    try:
        # Like Kubernetes' probe, it sends no secret and takes any certificate.
        response = httpx.get(url, timeout=_TIMEOUT_S, trust_env=False, verify=False)
    except httpx.TransportError as error:
        raise SystemExit(f"{url} does not answer: {error}") from None
    if not response.is_success:
        raise SystemExit(f"{url} is not serving: {response.text}")


def _ask_service(address: str, fleet: FleetSettings, tls: grpc.ChannelCredentials | None) -> None:
    options: list[tuple[str, int | str]] = [("grpc.enable_http_proxy", 0)]
    if tls is None:
        channel = grpc.insecure_channel(address, options)
    else:
        if fleet.tls_server_name:
            options.append(("grpc.ssl_target_name_override", fleet.tls_server_name))
        channel = grpc.secure_channel(address, tls, options)
    with channel:
        try:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            raise SystemExit(f"{address} does not answer: {error.details()}") from None
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        raise SystemExit(f"{address} is not serving")


if __name__ == "__main__":
    typer.run(probe)
