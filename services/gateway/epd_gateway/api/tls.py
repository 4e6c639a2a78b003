"""TLS on the two public ports."""

import ssl
from dataclasses import dataclass
from typing import Self

import grpc

from epd.errors import StartupError
from epd.fleet.credentials import load_key_pair
from epd_gateway.settings import GatewaySettings


@dataclass(frozen=True)
class PublicTls:
    http: ssl.SSLContext | None = None
    rpc: grpc.ServerCredentials | None = None

    @classmethod
    def of(cls, settings: GatewaySettings) -> Self:
        certificate, key = settings.ssl_certfile, settings.ssl_keyfile
        if certificate is None:
            if key is not None:
                raise StartupError("--ssl-keyfile needs --ssl-certfile")
            return cls()
        pair = load_key_pair(certificate, key or certificate, "--ssl-certfile", "--ssl-keyfile")
        pair.context.set_alpn_protocols(["http/1.1"])
        return cls(pair.context, grpc.ssl_server_credentials([(pair.key, pair.certificate)]))
