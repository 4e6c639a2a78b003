"""Composes a worker process out of its roles."""

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from epd.engine.build import build_engine, fingerprint
from epd.engine.device import Device
from epd.engine.device_thread import DeviceThread, watch
from epd.fleet import transfer
from epd.fleet.announcer import Holdings
from epd.fleet.channels import Channels, join_address
from epd.fleet.credentials import cluster_token, server_tls
from epd.fleet.directory import Directory
from epd.fleet.nixl_agent import Agent
from epd.fleet.server import Server
from epd.fleet.worker import Part, Worker
from epd.keys import fingerprint_digest
from epd.models.family import Model
from epd.models.registry import open_model
from epd.settings import FleetSettings, ModelSettings
from epd.tasks import race
from epd.telemetry.exposition import serve_metrics
from epd.telemetry.settings import TelemetrySettings
from epd.telemetry.worker_metrics import worker_metrics
from epd.v1 import worker_pb2
from epd_cli import process
from epd_cli.settings import ROLES, Compute, ListenSettings, role_name
from epd_decode import servicer as decode
from epd_encoder import servicer as encode
from epd_encoder.build import build_encoder
from epd_prefill import servicer as prefill

log = logging.getLogger(__name__)


class _Roles:
    """Loads each role's part of the model, and adds its service to the server."""

    def __init__(
        self,
        identity: worker_pb2.Worker,
        model: Model,
        compute: Compute,
        server: Server,
        holdings: Holdings,
        counters: Counter[str],
        nixl: Agent | None,
    ) -> None:
        self.parts: list[Part] = []
        self.reports: list[Callable[[worker_pb2.Load], None]] = []
        self.threads: list[DeviceThread[Any, Any]] = []
        self.counters = counters
        self.transfer = transfer.TransferServicer(self.counters, nixl)
        self._nixl = nixl
        self._identity = identity
        self._model = model
        self._compute = compute
        self._server = server
        self._holdings = holdings
        self._device = Device(compute.device)
        identity.kernels, identity.device = self._device.kernels.name, str(self._device.torch)
        longest_prompt_bytes = model.embedding_bytes(identity.max_model_len)
        self._embedding_bytes = compute.embeddings.budget_bytes(longest_prompt_bytes)

    def add_encoder(self) -> None:
        model, device, settings = self._model, self._device, self._compute.encoder
        encoder = build_encoder(
            model, self._embedding_bytes, settings, device, self._holdings, self.counters
        )
        fields = fingerprint(model, device)
        self._identity.vision.fields.update(fields)
        servicer = encode.EncoderServicer(encoder, model, fingerprint_digest(fields))
        self._server.add(encode.SERVICE, servicer, drains=True)
        self.transfer.find_embedding = encoder.cache.find
        self.parts.append(encoder)
        self.reports.append(encoder.report)
        self.threads.append(encoder.thread)

    def add_engine(self, channels: Channels, *, prefills: bool, decodes: bool) -> None:
        model, device, settings = self._model, self._device, self._compute.engine
        max_len = self._identity.max_model_len
        engine = build_engine(
            model, max_len, settings, device, self._holdings, self.counters, samples=decodes
        )
        fields = fingerprint(model, device, block_size=settings.block_size)
        self._identity.language.fields.update(fields)
        puller = transfer.Puller(engine, channels, settings.link_bytes_per_second, self._nixl)
        if prefills:
            prefiller = prefill.PrefillServicer(engine, puller, self._embedding_bytes)
            self._server.add(prefill.SERVICE, prefiller, drains=True)
            self.reports.append(prefiller.report)
        if decodes:
            decoder = decode.DecodeServicer(engine, puller, settings.max_local_prefill_tokens)
            self._server.add(decode.SERVICE, decoder, drains=True)
        self.transfer.read_block = engine.read_block
        self.parts.append(engine)
        self.reports.append(engine.report)
        self.threads.append(engine.thread)


async def serve_worker(
    initials: str,
    name: str,
    naming: ModelSettings,
    listen: ListenSettings,
    compute: Compute,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
) -> None:
    served_name = naming.served_model_name or name
    directory = Directory(fleet.redis, served_name) if fleet.redis else None
    server = Server(cluster_token(fleet))
    port = server.bind(listen.host, listen.port, server_tls(fleet))
    model = open_model(name, naming.revision)
    identity = worker_pb2.Worker(
        id=f"{role_name(initials)}-{secrets.token_hex(4)}",
        roles=[worker_pb2.Role.Value(f"ROLE_{ROLES[initial].upper()}") for initial in initials],
        address=join_address(_advertised_host(listen, fleet.redis), port),
        pid=os.getpid(),
        model=served_name,
        max_model_len=model.context_length(naming.max_model_len),
    )
    holdings = Holdings(announced=directory is not None)
    counters: Counter[str] = Counter()
    nixl = _open_transport(identity.id, listen, fleet, counters)
    roles = _Roles(identity, model, compute, server, holdings, counters, nixl)
    if "e" in initials:  # first, so that the KV pool is sized from the memory that is left
        roles.add_encoder()
    if initials != "e":
        roles.add_engine(Channels(fleet), prefills="p" in initials, decodes="d" in initials)
    server.add(transfer.SERVICE, roles.transfer)
    worker = Worker(identity, server, roles.parts, roles.reports, counters)

    if port := telemetry.metrics_port or 0:
        serve_metrics(listen.host, port, lambda: worker_metrics(worker.describe(), counters))
    await server.start()
    stop = process.listening(identity.address)
    await race(
        worker.serve(directory, holdings, stop, fleet.drain_timeout_s),
        watch(roles.threads, compute.device.watchdog_timeout_s, on_cpu=identity.device == "cpu"),
    )


def _open_transport(
    name: str, listen: ListenSettings, fleet: FleetSettings, counters: Counter[str]
) -> Agent | None:
    """gRPC needs nothing beyond the worker's own server."""
    agent = None
    if fleet.transport == "nixl":
        agent = Agent(name, counters, loopback_only=_is_loopback(listen.host))
        if fleet.tls_cert:
            log.warning("TLS does not cover NIXL: embeddings and KV travel unencrypted")
    log.info("Transport for embeddings and KV: %s", agent or "gRPC")
    return agent


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _advertised_host(listen: ListenSettings, redis_url: str | None) -> str:
    """A worker that listens everywhere announces the address by which it reaches Redis."""
    if listen.advertise_host or listen.host not in ("0.0.0.0", "::"):
        return listen.advertise_host or listen.host
    family = socket.AF_INET if listen.host == "0.0.0.0" else socket.AF_INET6
    if redis_host := urlsplit(redis_url or "").hostname:
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((redis_host, 6379))  # picks a route, and sends nothing
            if not _is_loopback(host := probe.getsockname()[0]):
                return str(host)
    return socket.gethostname()
