"""A container's health check: `python -m epd_cli.probe HOST:PORT` fails unless that is serving.

It reads the services' TLS settings, since Kubernetes' own gRPC probe cannot speak TLS.
"""

from typing import Annotated, Any

import grpc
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
    fleet: FleetSettings,
) -> None:
    """Exit with 0 if the service is healthy, and otherwise say why not."""
    with process.reporting("probe", "error"):
        tls = None if plaintext else client_tls(fleet)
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
