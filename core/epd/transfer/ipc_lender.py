"""The holder's end of CUDA IPC. It copies nothing and keeps nothing for a peer."""

import logging
import secrets
from collections.abc import AsyncIterator
from typing import Any

from epd import host
from epd.device.cuda_ipc import CudaIpc, IpcError
from epd.engine.kv_store import SIGNATURE_BYTES, Store
from epd.errors import Refused
from epd.fleet.server import expect
from epd.tasks import in_thread
from epd.telemetry.counters import Counters
from epd.transfer.pool import Lease, PoolSource
from epd.v1.transfer_pb2 import LocateRequest, LocateResponse, ShareResponse

log = logging.getLogger(__name__)


class Lender:
    def __init__(
        self,
        ipc: CudaIpc | None,
        blocks: PoolSource | None,
        tails: PoolSource | None,
        counters: Counters,
    ) -> None:
        self._blocks = blocks
        self._tails = tails
        self._counters = counters
        self.share = ShareResponse(refusal="its KV is not on one card, or it has --no-cuda-ipc")
        if ipc is None or blocks is None:
            return
        try:
            self.share = ShareResponse(
                machine=host.boot_id(),
                pid_namespace=host.pid_namespace(),
                card=ipc.card,
                blocks=_export(ipc, blocks.store),
                tails=_export(ipc, tails.store) if tails else None,
            )
        except IpcError as error:
            self.share.refusal = (
                f"its pool has no handle: {error}. One cause is expandable_segments or "
                "cudaMallocAsync in PYTORCH_ALLOC_CONF or PYTORCH_CUDA_ALLOC_CONF"
            )
            log.warning("This worker lends no KV by CUDA IPC, as %s", self.share.refusal)

    async def locate(self, requests: AsyncIterator[LocateRequest], context: Any) -> None:
        start = (await expect(requests, "start")).start
        keys, tails = start.pull.keys, start.pull.tails
        source = self._tails if tails else self._blocks
        signature = (self.share.tails if tails else self.share.blocks).signature
        if source is None or not signature or signature != start.signature:
            raise Refused("the pool that was mapped is not this worker's")
        sent = intact = 0
        while True:
            lease = Lease(source.pool, keys[sent : sent + start.most_blocks])
            if not source.store.settled:
                await in_thread(source.store.settle)
            await context.write(LocateResponse(intact=intact, blocks=lease.blocks))
            if not lease.blocks:
                return
            await expect(requests, "copied")
            intact = lease.intact()
            sent += intact
            self._counters.served_blocks += 0 if tails else intact


def _export(ipc: CudaIpc, store: Store) -> ShareResponse.Pool:
    address, signature = store.memory.data_ptr(), secrets.token_bytes(SIGNATURE_BYTES)
    handle, offset = ipc.export(address)
    ipc.write(address + store.blocks * store.block_bytes, signature)
    return ShareResponse.Pool(
        handle=handle,
        offset=offset,
        blocks=store.blocks,
        block_bytes=store.block_bytes,
        signature=signature,
    )
