"""The cluster's token and its TLS files."""

import contextlib
import hmac
import secrets
from pathlib import Path

import grpc

from epd import host
from epd.atomic import write_atomically
from epd.errors import StartupError, Unauthenticated
from epd.settings import FleetSettings


def cluster_token(settings: FleetSettings) -> str:
    """Processes that share the token's file form a cluster. The first of them makes it."""
    path = settings.cluster_token_file or host.config_folder() / "cluster-token"
    try:
        if not path.exists():
            with contextlib.suppress(FileExistsError):
                write_atomically(path, secrets.token_hex(32).encode(), mode=0o600, replace=False)
        token = path.read_text().strip()
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot use {path} as --cluster-token-file: {error}") from error
    if not (token and token.isascii() and token.isprintable()):
        raise StartupError(f"--cluster-token-file {path} must hold one line of ASCII text")
    return token


def require_bearer(secret: str, authorization: str | bytes | None, name: str) -> None:
    """`name` says what the secret is, to a caller who lacks it."""
    header = authorization.encode() if isinstance(authorization, str) else authorization or b""
    scheme, _, presented = header.partition(b" ")
    if not hmac.compare_digest(presented.strip(), secret.encode()) or scheme.lower() != b"bearer":
        raise Unauthenticated(f"the {name} is missing or wrong")


def server_tls(settings: FleetSettings) -> grpc.ServerCredentials | None:
    if (files := _tls_files(settings)) is None:
        return None
    key, certificate, authority = files
    mutual = settings.tls_mutual
    return grpc.ssl_server_credentials([(key, certificate)], authority if mutual else None, mutual)


def client_tls(settings: FleetSettings) -> grpc.ChannelCredentials | None:
    if (files := _tls_files(settings)) is None:
        return None
    key, certificate, authority = files
    return grpc.ssl_channel_credentials(authority, key, certificate)


def _tls_files(settings: FleetSettings) -> tuple[bytes, bytes, bytes] | None:
    if not (settings.tls_cert or settings.tls_key or settings.tls_ca or settings.tls_mutual):
        return None
    return (
        _read_pem(settings.tls_key, "--tls-key"),
        _read_pem(settings.tls_cert, "--tls-cert"),
        _read_pem(settings.tls_ca or settings.tls_cert, "--tls-ca"),
    )


def _read_pem(path: Path | None, flag: str) -> bytes:
    if path is None:
        raise StartupError(f"TLS between the services needs {flag}")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {flag}: {error}") from error
    if b"-----BEGIN " not in data:
        raise StartupError(f"{flag} {path} is not a PEM file")
    return data
