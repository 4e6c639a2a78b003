"""What Redis holds: who the workers are, and who holds which key. Both are only hints."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence

import redis.asyncio as redis
from google.protobuf.message import DecodeError
from redis import Redis as BlockingRedis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from epd.errors import StartupError
from epd.v1 import worker_pb2

log = logging.getLogger(__name__)

MEMBER_TTL_S = 5
INDEX_TTL_S = 3600
MAX_HOLDERS = 4

_TIMEOUT_S = 2.0
_LOOKUP_TIMEOUT_S = 0.25
_CONNECTIONS = 32  # Redis runs one command at a time, so more would only queue there

# A member is a field of one hash: ten digits of expiry on Redis's clock, then a Worker message.
_HEARTBEAT = """
local expiry = string.format('%010d', redis.call('TIME')[1] + ARGV[3])
local new = redis.call('HSET', KEYS[1], ARGV[1], expiry .. ARGV[2])
redis.call('EXPIRE', KEYS[1], ARGV[3])
return new
"""

_MEMBERS = """
local now, fields, alive = tonumber(redis.call('TIME')[1]), redis.call('HGETALL', KEYS[1]), {}
for i = 1, #fields, 2 do
  if (tonumber(string.sub(fields[i + 1], 1, 10)) or 0) < now then
    redis.call('HDEL', KEYS[1], fields[i])
  else
    alive[#alive + 1] = string.sub(fields[i + 1], 11)
  end
end
return alive
"""

# An index entry is a string of the latest holders' ids, so that one MGET reads any number.
_UPDATE = """
local worker, holds, most, ttl = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
for i, key in ipairs(KEYS) do
  local adding = string.sub(holds, i, i) == '1'
  local holders = adding and {worker} or {}
  for holder in string.gmatch(redis.call('GET', key) or '', '%S+') do
    if holder ~= worker and #holders < most then holders[#holders + 1] = holder end
  end
  if adding then
    redis.call('SET', key, table.concat(holders, ' '), 'EX', ttl)
  elseif #holders > 0 then
    redis.call('SET', key, table.concat(holders, ' '), 'KEEPTTL')
  else
    redis.call('DEL', key)
  end
end
"""


class DirectoryDown(Exception):
    """Redis is slow, full or gone."""


class Directory:
    def __init__(self, url: str, model: str) -> None:
        try:
            self._redis = redis.Redis.from_url(
                url, retry=Retry(NoBackoff(), 1), max_connections=_CONNECTIONS
            )
            _refuse_cluster(url)
        except ValueError as error:
            raise StartupError(f"--redis: {error}") from error
        # Calls wait here and not in the pool, so that their time limit measures only Redis.
        self._turns = asyncio.Semaphore(self._redis.connection_pool.max_connections)
        self._members_key = f"epd:1:members:{model}"
        self._heartbeat = self._redis.register_script(_HEARTBEAT)
        self._members = self._redis.register_script(_MEMBERS)
        self._update = self._redis.register_script(_UPDATE)
        self.up = True

    async def heartbeat(self, worker: worker_pb2.Worker) -> bool:
        """True if Redis did not know the worker."""
        arguments = (worker.id, worker.SerializeToString(), MEMBER_TTL_S)
        async with self._command(_TIMEOUT_S):
            return bool(await self._heartbeat([self._members_key], arguments))

    async def leave(self, worker_id: str) -> None:
        async with self._command(_LOOKUP_TIMEOUT_S):
            await self._redis.hdel(self._members_key, worker_id)

    async def members(self) -> list[worker_pb2.Worker]:
        async with self._command(_TIMEOUT_S):
            rows = await self._members([self._members_key])
            return [worker_pb2.Worker.FromString(row) for row in rows]

    async def update(self, worker_id: str, holds: Mapping[bytes, bool]) -> None:
        flags = "".join("1" if held else "0" for held in holds.values())
        async with self._command(_TIMEOUT_S):
            names = [_index_name(key) for key in holds]
            await self._update(names, (worker_id, flags, MAX_HOLDERS, INDEX_TTL_S))

    async def holders(self, keys: Sequence[bytes]) -> dict[bytes, list[str]]:
        """One round trip, and none while Redis is down: a request never waits for it twice."""
        if not keys or not self.up:
            return {}
        with contextlib.suppress(DirectoryDown):
            async with self._command(_LOOKUP_TIMEOUT_S):
                if not self.up:  # since this call began to wait for its turn
                    raise DirectoryDown
                entries = await self._redis.mget([_index_name(key) for key in keys])
            return {
                key: entry.decode(errors="replace").split()
                for key, entry in zip(keys, entries, strict=True)
                if isinstance(entry, bytes)
            }
        return {}

    async def close(self) -> None:
        await self._redis.aclose()

    @contextlib.asynccontextmanager
    async def _command(self, timeout_s: float) -> AsyncIterator[None]:
        try:
            async with self._turns, asyncio.timeout(timeout_s):
                yield
        except (redis.RedisError, OSError, DecodeError) as error:
            if self.up:
                log.warning("Going on without Redis: %s", str(error) or "it is too slow")
            self.up = False
            raise DirectoryDown from error
        if not self.up:
            log.info("Redis is back")
        self.up = True


def _refuse_cluster(url: str) -> None:
    """A Redis that does not answer is no reason not to start."""
    limits = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S, "retry": None}
    with contextlib.suppress(redis.RedisError), BlockingRedis.from_url(url, **limits) as server:
        if server.info("cluster").get("cluster_enabled"):
            raise StartupError(
                "--redis is a node of a Redis Cluster, which is not supported: epd reads many "
                "keys in one command. Give it a single Redis server, which needs no persistence"
            )


def _index_name(key: bytes) -> bytes:
    return b"epd:1:k:" + key[:16]  # a collision would only cost a miss
