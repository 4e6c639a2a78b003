"""Puts a worker's KV tiers below its pool."""

import logging
from pathlib import Path

from epd import host
from epd.engine.kv_store import Store
from epd.engine.loop import Engine
from epd.errors import StartupError
from epd.keys import fingerprint_digest
from epd.memory import gibibytes
from epd.settings import EngineSettings
from epd.transfer.tiers.folder import FolderTier, KvFolder
from epd.transfer.tiers.hierarchy import KvTiers, stores_of
from epd.transfer.tiers.host import HostTier
from epd.transfer.tiers.layout import layouts
from epd.transfer.tiers.tier import Tier
from epd_kernels.ops import Kernels

log = logging.getLogger(__name__)


def build_tiers(engine: Engine, settings: EngineSettings, kernels: Kernels) -> KvTiers | None:
    if not settings.kv_host_cache_bytes and not settings.kv_cache_dir:
        return None
    if not settings.enable_prefix_caching:
        log.warning("--no-enable-prefix-caching turns --kv-host-cache-bytes and --kv-cache-dir off")
        return None
    stores, shapes = stores_of(engine), layouts(engine.model.language, settings.block_size, kernels)
    tiers: dict[str, list[Tier]] = {}
    if size := settings.kv_host_cache_bytes:
        counts = _host_blocks(size, stores, has_states=shapes[-1].kind == "state")
        tiers["host"] = [HostTier(*each) for each in zip(stores, counts, strict=True)]
        log.info("KV host cache: %d tokens, %s", counts[0] * settings.block_size, gibibytes(size))
    if settings.kv_cache_dir:
        path, limit = Path(settings.kv_cache_dir).expanduser(), settings.kv_cache_dir_bytes
        folder = KvFolder(path, limit, engine.counters)
        model = fingerprint_digest(engine.fingerprint)
        tiers["folder"] = [
            FolderTier(folder, store, layout, model)
            for store, layout in zip(stores, shapes, strict=True)
        ]
        log.info("KV folder: %s, up to %s", path, gibibytes(limit))
    return KvTiers(engine, shapes, tiers)


def _host_blocks(size: int, stores: list[Store], *, has_states: bool) -> list[int]:
    """Snapshots get half, and sliding layers a block for each KV block."""
    sizes = [store.block_bytes for store in stores]
    least = 2 * max(sizes) if has_states else sum(sizes)
    if not least <= size <= host.memory_bytes():
        raise StartupError(
            f"--kv-host-cache-bytes must be from {least}, for one block of this model, to "
            f"{host.memory_bytes()}, which is all the memory here, and is {size}"
        )
    return [size // 2 // each if has_states else size // least for each in sizes]
