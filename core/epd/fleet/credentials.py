"""The cluster's token, and TLS files."""

import contextlib
import hmac
import secrets
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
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


def require_bearer(keys: Sequence[str], authorization: str | bytes | None, name: str) -> None:
    """Any of `keys` will do. `name` says what they are, to a caller who lacks one."""
    header = authorization.encode() if isinstance(authorization, str) else authorization or b""
    scheme, _, presented = header.partition(b" ")
    matches = [hmac.compare_digest(presented.strip(), key.encode()) for key in keys]
    if not any(matches) or scheme.lower() != b"bearer":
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
    if not (settings.tls_cert and settings.tls_key):
        raise StartupError("TLS between the services needs --tls-cert and --tls-key")
    pair = load_key_pair(settings.tls_cert, settings.tls_key, "--tls-cert", "--tls-key")
    return pair.key, pair.certificate, _read_pem(settings.tls_ca or settings.tls_cert, "--tls-ca")


@dataclass(frozen=True)
class KeyPair:
    certificate: bytes
    key: bytes
    context: ssl.SSLContext
    """A server's, with the pair loaded."""


def load_key_pair(certificate: Path, key: Path, certificate_flag: str, key_flag: str) -> KeyPair:
    """gRPC would report a bad pair only as a port that it cannot listen on."""

    def refuse_password() -> bytes:
        raise StartupError(f"{key_flag} {key} is encrypted: give the key without a passphrase")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    pair = KeyPair(_read_pem(certificate, certificate_flag), _read_pem(key, key_flag), context)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        reason = (error.reason or "one is missing or damaged").lower().replace("_", " ")
        raise StartupError(
            f"{certificate_flag} {certificate} and {key_flag} {key} "
            f"are not a certificate and its key: {reason}"
        ) from None
    return pair


def _read_pem(path: Path, flag: str) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {flag}: {error}") from error
    if b"-----BEGIN " not in data:
        raise StartupError(f"{flag} {path} is not a PEM file")
    return data
