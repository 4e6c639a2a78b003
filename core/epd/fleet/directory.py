"""What Redis holds: who the workers are, and who holds which key. Both are only hints.

A gateway sends the cluster's token to a worker's address, so an entry is signed with that token.
The signature covers the expiry: one that was copied cannot be brought back later.
"""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Self

import redis.asyncio as redis
from redis import Redis as BlockingRedis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from epd.errors import StartupError
from epd.fleet.credentials import cluster_token
from epd.fleet.redis_url import escape_password
from epd.settings import FleetSettings
from epd.v1 import worker_pb2

log = logging.getLogger(__name__)

MEMBER_TTL_S = 5
INDEX_TTL_S = 3600
MAX_HOLDERS = 4

_TIMEOUT_S = 2.0
_LOOKUP_TIMEOUT_S = 0.25
_CONNECTIONS = 32  # Redis runs one command at a time, so more would only queue there

_EXPIRY_BYTES = 10
_SIGNATURE_BYTES = worker_pb2.Worker(signature=bytes(32)).ByteSize()
_UNSIGNED = (
    "announcements in Redis are ignored, since their token is missing or wrong: they are from "
    "an older release, from workers with another --cluster-token-file, or from a stranger"
)

# A member is a field of one hash: ten digits of expiry on Redis's clock, then a Worker message.
_HEARTBEAT = """
local new = redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('EXPIRE', KEYS[1], ARGV[3])
return new
"""

_MEMBERS = """
local now, fields, alive = tonumber(redis.call('TIME')[1]), redis.call('HGETALL', KEYS[1]), {}
for i = 1, #fields, 2 do
  if (tonumber(string.sub(fields[i + 1], 1, 10)) or 0) < now then
    redis.call('HDEL', KEYS[1], fields[i])
  else
    alive[#alive + 1] = fields[i + 1]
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
    def __init__(self, url: str, model: str, token: str, password: str | None = None) -> None:
        url = escape_password(url)
        try:
            self._redis = redis.Redis.from_url(
                url, password=password, retry=Retry(NoBackoff(), 1), max_connections=_CONNECTIONS
            )
            _refuse_cluster(url, password)
        except (ValueError, TypeError):  # whose message may quote the password
            raise StartupError(
                "--redis is not a URL such as redis://:PASSWORD@HOST:PORT, rediss://HOST:PORT or "
                "unix:///PATH, or has a bad option"
            ) from None
        # Commands have our own time limits. redis-py's can swallow a cancellation in Python 3.11.
        self._redis.connection_pool.connection_kwargs["socket_timeout"] = None
        self._token = token.encode()
        # Calls wait here and not in the pool, so that their time limit measures only Redis.
        self._turns = asyncio.Semaphore(self._redis.connection_pool.max_connections)
        self._members_key = f"epd:1:members:{model}"
        self._heartbeat = self._redis.register_script(_HEARTBEAT)
        self._members = self._redis.register_script(_MEMBERS)
        self._update = self._redis.register_script(_UPDATE)
        self.up = True
        self.problem: str | None = None
        """What was wrong with the members when they were last read."""

    @classmethod
    def of(cls, fleet: FleetSettings, model: str) -> Self | None:
        if not fleet.redis:
            return None
        return cls(fleet.redis, model, cluster_token(fleet), fleet.redis_password)

    async def heartbeat(self, worker: worker_pb2.Worker) -> bool:
        """True if Redis did not know the worker."""
        async with self._command(_TIMEOUT_S):
            now_s, _ = await self._redis.time()
            entry = b"%0*d%b" % (_EXPIRY_BYTES, now_s + MEMBER_TTL_S, worker.SerializeToString())
            arguments = (worker.id, entry + self._signature(entry), MEMBER_TTL_S)
            return bool(await self._heartbeat([self._members_key], arguments))

    async def leave(self, worker_id: str) -> None:
        async with self._command(_LOOKUP_TIMEOUT_S):
            await self._redis.hdel(self._members_key, worker_id)

    async def members(self) -> list[worker_pb2.Worker]:
        async with self._command(_TIMEOUT_S):
            rows = await self._members([self._members_key])
        entries = [
            entry
            for entry, signature in ((r[:-_SIGNATURE_BYTES], r[-_SIGNATURE_BYTES:]) for r in rows)
            if hmac.compare_digest(signature, self._signature(entry))
        ]
        problem = _UNSIGNED if len(entries) < len(rows) else None
        if problem and not self.problem:
            log.warning("Some %s", problem)
        self.problem = problem
        return [worker_pb2.Worker.FromString(entry[_EXPIRY_BYTES:]) for entry in entries]

    def _signature(self, entry: bytes) -> bytes:
        """As a field of the message, which a gateway that does not know it passes over."""
        signed = b"%b\0%b" % (self._members_key.encode(), entry)
        field = worker_pb2.Worker(signature=hmac.digest(self._token, signed, "sha256"))
        return field.SerializeToString()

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
        except (redis.RedisError, OSError) as error:
            if self.up:
                log.warning("Going on without Redis: %s", str(error) or "it is too slow")
            self.up = False
            raise DirectoryDown from error
        if not self.up:
            log.info("Redis is back")
        self.up = True


def _refuse_cluster(url: str, password: str | None) -> None:
    """A Redis that does not answer is no reason not to start."""
    limits = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S, "retry": None}
    server = BlockingRedis.from_url(url, password=password, **limits)
    with contextlib.suppress(redis.RedisError), server:
        if server.info("cluster").get("cluster_enabled"):
            raise StartupError(
                "--redis is a node of a Redis Cluster, which is not supported: epd reads many "
                "keys in one command. Give it a single Redis server, which needs no persistence"
            )


def _index_name(key: bytes) -> bytes:
    return b"epd:1:k:" + key[:16]  # a collision would only cost a miss
