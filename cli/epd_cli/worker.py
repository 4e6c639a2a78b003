"""Composes a worker process out of its roles."""

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import time
from functools import partial
from importlib import metadata
from typing import Any
from urllib.parse import urlsplit

from epd import wire
from epd.demand import GPU_WINDOW_S, HOST_WINDOW_S
from epd.device.base import Device
from epd.device.choose import open_device
from epd.device.cuda_ipc import CudaIpc, IpcError, open_ipc
from epd.device.executor import Executor
from epd.device.fingerprint import vision_fingerprint
from epd.device.watchdog import watch
from epd.engine.build import build_engine
from epd.engine.demand import engine_demand
from epd.engine.loading import load_draft_runner
from epd.engine.loop import Engine
from epd.engine.speculation.drafter import Drafter
from epd.errors import StartupError
from epd.fleet.announcer import HeldKeys
from epd.fleet.channels import Channels, join_address
from epd.fleet.credentials import cluster_token, server_tls
from epd.fleet.directory import Directory
from epd.fleet.peers import Peers, describe_at
from epd.fleet.redis_url import escape_password
from epd.fleet.server import Server
from epd.fleet.switcher import Switcher
from epd.fleet.worker import Worker
from epd.keys import fingerprint_digest
from epd.memory import EmbeddingBudget
from epd.models.adapters import with_fetched_adapters
from epd.models.draft import Draft, with_fetched_draft
from epd.models.family import Model
from epd.models.registry import open_model
from epd.roles import Roles
from epd.settings import Compute, FleetSettings, ModelSettings
from epd.tasks import race
from epd.telemetry.counters import Counters
from epd.telemetry.exposition import serve_metrics
from epd.telemetry.settings import TelemetrySettings
from epd.telemetry.worker_metrics import worker_metrics
from epd.transfer import servicer as transfer
from epd.transfer.ipc_lender import Lender
from epd.transfer.ipc_mapper import Mapper
from epd.transfer.nixl_agent import Agent
from epd.transfer.nixl_transport import NixlTransport
from epd.transfer.pool import PoolSource
from epd.transfer.puller import Links, puller_for
from epd.transfer.tails import tail_source
from epd.transfer.tiers.build import build_tiers
from epd.transfer.transport import GrpcTransport
from epd.v1 import worker_pb2
from epd_cli import process
from epd_cli.quantization import as_published
from epd_cli.ranks import Brief, Followers, rank_devices
from epd_cli.room import Room
from epd_cli.settings import ListenSettings, SwitchSettings
from epd_decode import servicer as decode
from epd_encoder import servicer as encode
from epd_encoder.build import build_encoder
from epd_encoder.encoder import Encoder
from epd_prefill import servicer as prefill

log = logging.getLogger(__name__)


class _RoleLoader:
    """Loads each role's part of the model, and has the worker offer its service."""

    def __init__(
        self,
        worker: Worker,
        model: Model,
        compute: Compute,
        device: Device,
        held: HeldKeys,
        counters: Counters,
    ) -> None:
        self.device = device
        self.executors: list[Executor[Any, Any]] = []
        self._worker = worker
        self._model = model
        self._compute = compute
        self._held = held
        self._counters = counters
        identity = worker.identity
        identity.kernels, identity.device = self.device.kernels.name, str(self.device.torch)
        self._embeddings = EmbeddingBudget.of(
            compute.embeddings.embedding_cache_bytes, model.embedding_bytes(identity.max_model_len)
        )

    def load_encoder(self) -> Encoder:
        model, device, worker = self._model, self.device, self._worker
        encoder = build_encoder(
            model,
            self._embeddings,
            self._compute.encoder,
            device,
            self._held,
            self._counters,
            max_model_len=worker.identity.max_model_len,
        )
        quantization = self._compute.encoder.vision_quantization
        fingerprint = vision_fingerprint(model.checkpoint, device.kernels, quantization)
        servicer = encode.EncoderServicer(encoder, model, fingerprint_digest(fingerprint))
        worker.offer(Roles.ENCODER, encode.SERVICE, servicer)
        worker.identity.vision.fields.update(fingerprint)
        worker.components.append(encoder)
        worker.flushes.append(encoder.flush)
        worker.demand.gauges.append(encoder.demand)
        self.executors.append(encoder.executor)
        return encoder

    def load_engine(self, links: Links, followers: Followers | None) -> Engine:
        worker, settings = self._worker, self._compute.engine
        drafter = self._load_drafter()
        with followers.loading(self.device) if followers else contextlib.nullcontext() as ranks:
            engine = build_engine(
                self._model,
                worker.roles,
                worker.identity.max_model_len,
                self._compute,
                self.device,
                self._counters,
                on_indexed=self._held.add,
                on_evicted=self._held.remove,
                ranks=ranks,
                drafter=drafter,
            )
        if tiers := build_tiers(engine, settings, self.device.kernels):
            worker.caches.append(tiers)
            worker.flushes.append(tiers.flush)
        puller = puller_for(engine, links, tiers)
        if Roles.PREFILL in worker.roles:
            prefilling = prefill.PrefillServicer(engine, puller, self._embeddings)
            worker.offer(Roles.PREFILL, prefill.SERVICE, prefilling)
            worker.reports.append(prefilling.report)
        if Roles.DECODE in worker.roles:
            decoding = decode.DecodeServicer(engine, puller, settings.max_local_prefill_tokens)
            worker.offer(Roles.DECODE, decode.SERVICE, decoding)
        worker.identity.language.fields.update(engine.fingerprint)
        worker.identity.adapters.update(engine.adapters)
        worker.components.append(engine)
        worker.demand.gauges.append(
            lambda: engine_demand(engine.scheduler, engine.seconds_per_token)
        )
        self.executors.append(engine.executor)
        return engine

    def _load_drafter(self) -> Drafter | None:
        if (draft := Draft.of(self._compute)) is None:
            return None
        runner = load_draft_runner(draft, self._worker.identity.max_model_len, self.device)
        drafter = Drafter(runner, self.device)
        self.executors.append(drafter.executor)
        return drafter


async def serve_worker(
    roles: Roles,
    name: str,
    naming: ModelSettings,
    listen: ListenSettings,
    compute: Compute,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
    switching: SwitchSettings | None = None,
) -> None:
    """With `switching`, it holds those of `roles` that the model has, and chooses among them."""
    if switching and not (fleet.redis or switching.peers):
        raise StartupError("--roles auto needs --redis or --peers, to find the other workers")
    served_name = naming.names(name)[0]
    directory = Directory.of(fleet, served_name)
    server = Server(cluster_token(fleet))
    port = server.bind(listen.host, listen.port, server_tls(fleet))
    model = open_model(name, naming.revision, download_dir=naming.download_dir)
    compute = as_published(compute, model)
    compute = with_fetched_adapters(compute, model, naming.names(name), naming.download_dir)
    decodes = Roles.DECODE in roles
    compute = with_fetched_draft(compute, model, naming.download_dir, decodes=decodes)
    devices = rank_devices(model, roles, compute)
    device = open_device(devices[0])
    if switching and model.vision is None:
        roles &= Roles.LANGUAGE
    room = Room.of(roles, model, compute, device)
    identity = worker_pb2.Worker(
        id=f"{'auto' if switching else roles.label}-{secrets.token_hex(4)}",
        roles=wire.roles_to_proto(roles),
        address=join_address(_advertised_host(listen, fleet.redis), port),
        pid=os.getpid(),
        started_ms=time.time_ns() // 10**6,
        tokenizer=model.checkpoint.tokenizer_digest,
        llguidance=metadata.version("llguidance"),
        model=served_name,
        max_model_len=room.context_length(naming.max_model_len),
    )
    folder, logging_as = model.checkpoint.folder, (fleet.log_level, telemetry.log_format)
    brief = Brief(folder, roles, identity.max_model_len, compute, *logging_as)
    followers = Followers(brief, devices) if len(devices) > 1 else None
    held, counters = HeldKeys(announced=directory is not None), Counters()
    window_s = HOST_WINDOW_S if device.tuning.computes_on_host else GPU_WINDOW_S
    worker = Worker(identity, server, counters, fleet.role_window_s or window_s)
    nixl, channels = _open_nixl(identity.id, listen, fleet, counters), Channels(fleet)
    transport = NixlTransport(nixl, channels) if nixl else GrpcTransport(channels)
    loader = _RoleLoader(worker, model, compute, device, held, counters)
    # A peer maps whole blocks, and no rank's card holds any.
    ipc = _open_ipc(device) if roles & Roles.LANGUAGE and fleet.cuda_ipc and not followers else None
    find_embedding = blocks = tails = None
    with room.loading(identity.max_model_len):
        # The engine comes last, so that the KV pool is sized from the memory that is left.
        largest = _largest_block_bytes(model, compute.engine.block_size, device)
        mapper = Mapper(ipc, device, largest, channels, counters) if ipc else None
        if Roles.ENCODER in roles:
            find_embedding = loader.load_encoder().cache.find
        if roles & Roles.LANGUAGE:
            links = Links(transport, compute.engine.link_bytes_per_second, mapper)
            engine = loader.load_engine(links, followers)
            blocks = PoolSource(engine.scheduler.cache.pool, engine.store)
            tails = tail_source(engine)
    lender = Lender(ipc, blocks, tails, counters)
    serving = transfer.TransferServicer(blocks, tails, find_embedding, counters, nixl, lender)
    server.add(transfer.SERVICE, serving)

    if port := telemetry.metrics_port or 0:
        serve_metrics(listen.host, port, lambda: worker_metrics(worker.describe(), counters))
    switchers = []
    if switching:
        peers = Peers(switching.peers, directory, partial(describe_at, channels))
        switchers = [Switcher(worker, peers, fleet.drain_timeout_s)]
    await server.start()
    stop = process.listening(identity.address, compute.device.watchdog_timeout_s)
    await race(
        worker.serve(directory, held, stop, fleet.drain_timeout_s),
        watch(loader.executors, loader.device, compute.device.watchdog_timeout_s),
        *(switcher.run() for switcher in switchers),
    )


def _open_nixl(
    name: str, listen: ListenSettings, fleet: FleetSettings, counters: Counters
) -> Agent | None:
    """gRPC needs nothing beyond the worker's own server."""
    agent = None
    if fleet.transport == "nixl":
        agent = Agent(name, counters, loopback_only=_is_loopback(listen.host))
        if fleet.tls_cert:
            log.warning("TLS does not cover NIXL: embeddings and KV travel unencrypted")
    log.info("Transport for embeddings and KV: %s", agent or "gRPC")
    return agent


def _open_ipc(device: Device) -> CudaIpc | None:
    try:
        return open_ipc(device)
    except IpcError as error:
        log.warning("No CUDA IPC in this worker (%s). KV goes through the host", error)
        return None


def _largest_block_bytes(model: Model, block_size: int, device: Device) -> int:
    language = model.language
    values = max(language.kv_values_per_token, language.window_values_per_token) * block_size
    return max(values * device.kernels.dtype.itemsize, 4 * language.state_values)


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
    if redis_host := urlsplit(escape_password(redis_url or "")).hostname:
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((redis_host, 6379))  # picks a route, and sends nothing
            if not _is_loopback(host := probe.getsockname()[0]):
                return str(host)
    return socket.gethostname()
