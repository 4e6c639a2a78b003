"""Against real Redis."""

import asyncio
import time
from urllib.parse import quote

import pytest

from epd import keys
from epd.errors import StartupError
from epd.fleet import directory as module
from epd.fleet.announcer import HeldKeys, announce
from epd.fleet.directory import INDEX_TTL_S, MAX_HOLDERS, Directory
from epd.v1.worker_pb2 import Worker
from tests.support.stack import Redis, reserve_port

TOKEN = "token"
MEMBERS = "epd:1:members:model"


@pytest.fixture
def redis(tmp_path):
    server = Redis(tmp_path).start()
    yield server
    server.kill()


@pytest.fixture
async def directory(redis, monkeypatch):
    monkeypatch.setattr(module, "_LOOKUP_TIMEOUT_S", 20)
    directory = Directory(redis.url, "model", TOKEN)
    yield directory
    await directory.close()


def some_keys(count):
    return [keys.digest("test", str(number)) for number in range(count)]


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("options", ["", "?socket_timeout=3"])
async def test_a_command_can_be_cancelled_at_any_moment(redis, options):
    """A heartbeat that went on would keep a drained worker from ever exiting."""
    directory = Directory(redis.url + options, "model", TOKEN)
    for turns in range(1, 40):
        await directory.members()  # which connects
        beat = asyncio.create_task(directory.heartbeat(Worker(id="w")))
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = beat.cancel()
        await asyncio.wait([beat])
        assert beat.cancelled() == was_running, turns
    await directory.close()


async def test_a_prefix_that_a_thousand_workers_hold_takes_the_room_of_a_few(redis, directory):
    prefix = some_keys(40)
    for number in range(1000):
        await directory.update(f"decode-{number:08x}", dict.fromkeys(prefix, True))

    latest = [f"decode-{number:08x}" for number in range(999, 999 - MAX_HOLDERS, -1)]
    assert await directory.holders([*prefix, b"unknown"]) == dict.fromkeys(prefix, latest)
    names = redis.client.keys()
    assert len(names) == 40
    assert all(0 < redis.client.ttl(name) <= INDEX_TTL_S for name in names)
    assert max(map(redis.client.memory_usage, names)) < 200


async def test_an_entry_goes_with_its_last_holder(redis, directory):
    (key,) = some_keys(1)
    for worker in "ab":
        await directory.update(worker, {key: True})
    await directory.update("b", {key: False})
    assert await directory.holders([key]) == {key: ["a"]}
    assert redis.client.ttl(redis.client.keys()[0]) > 0
    await directory.update("a", {key: False})
    assert redis.client.dbsize() == 0


async def test_members_are_per_model_and_expire_without_heartbeats(redis, directory, monkeypatch):
    assert await directory.heartbeat(Worker(id="alive"))
    assert not await directory.heartbeat(Worker(id="alive"))
    await Directory(redis.url, "another model", TOKEN).heartbeat(Worker(id="stranger"))
    with monkeypatch.context() as patch:
        patch.setattr(module, "MEMBER_TTL_S", 1)
        await directory.heartbeat(Worker(id="silent"))

    async def only_one_is_left():
        await directory.heartbeat(Worker(id="alive"))
        return [worker.id for worker in await directory.members()] == ["alive"]

    await until(only_one_is_left)


async def test_a_worker_announces_itself_again_to_a_redis_that_restarted(redis, directory):
    held_keys, held = HeldKeys(announced=True), some_keys(500)
    for key in held:
        held_keys.add(key)
    announcing = asyncio.create_task(announce(directory, lambda: Worker(id="w"), held_keys))

    async def all_known():
        return redis.client.dbsize() == len(held) + 1

    await until(all_known)
    redis.kill()
    held_keys.remove(held.pop())
    redis.start()
    await until(all_known)
    announcing.cancel()
    assert await directory.holders(held) == {key: ["w"] for key in held}


@pytest.mark.parametrize("query", ["", "?max_connections=2"])
async def test_more_calls_than_connections_all_get_their_answer(redis, directory, query):
    held, busy = some_keys(500), Directory(redis.url + query, "model", TOKEN)
    await directory.update("w", dict.fromkeys(held, True))
    answers = await asyncio.gather(*(busy.holders([key]) for key in held))
    assert answers == [{key: ["w"]} for key in held]
    assert redis.client.info("clients")["connected_clients"] < 40
    await busy.close()


async def test_lookups_that_wait_behind_a_silent_redis_give_up_together(
    redis, directory, monkeypatch
):
    asked = []

    async def counted(names, mget=directory._redis.mget):
        asked.append(names)
        return await mget(names)

    monkeypatch.setattr(directory._redis, "mget", counted)
    monkeypatch.setattr(module, "_LOOKUP_TIMEOUT_S", 0.05)
    redis.pause()
    assert not any(await asyncio.gather(*(directory.holders([key]) for key in some_keys(500))))
    assert not directory.up
    assert 0 < len(asked) < 100


def test_a_redis_cluster_is_refused_by_name_and_a_redis_that_is_down_is_not(tmp_path):
    node, (bus_port, _holder) = Redis(tmp_path), reserve_port()
    assert Directory(node.url, "model", TOKEN).up
    node.start("--cluster-enabled", "yes", "--cluster-port", str(bus_port))
    try:
        with pytest.raises(StartupError, match="Redis Cluster"):
            Directory(node.url, "model", TOKEN)
    finally:
        node.kill()


async def test_only_what_a_holder_of_the_token_announced_is_a_member(redis, directory, monkeypatch):
    monkeypatch.setattr(module, "MEMBER_TTL_S", 600)
    ours = Worker(id="ours", address="127.0.0.1:1")
    await directory.heartbeat(ours)
    assert (await directory.members(), directory.problem) == ([ours], None)

    entry = redis.client.hget(MEMBERS, "ours")
    await Directory(redis.url, "model", "another token").heartbeat(Worker(id="stranger"))
    await Directory(redis.url, "other", TOKEN).heartbeat(Worker(id="elsewhere"))
    forged = {
        "unsigned": entry[:10] + Worker(id="unsigned").SerializeToString(),
        "moved": entry.replace(b"127.0.0.1:1", b"127.0.0.1:2"),
        "appended": entry + Worker(address="127.0.0.1:2").SerializeToString(),
        "prolonged": b"9" * 10 + entry[10:],
        "elsewhere": redis.client.hget("epd:1:members:other", "elsewhere"),
        "garbage": b"9" * 10 + b"\xff" * 50,
        "short": b"9" * 10,
    }
    redis.client.hset(MEMBERS, mapping=forged)
    assert await directory.members() == [ours]
    assert directory.up and "--cluster-token-file" in directory.problem


async def test_a_copied_announcement_cannot_be_brought_back(redis, directory, monkeypatch):
    monkeypatch.setattr(module, "MEMBER_TTL_S", 2)
    await directory.heartbeat(Worker(id="gone"))
    entry = redis.client.hget(MEMBERS, "gone")
    await directory.leave("gone")
    await asyncio.sleep(int(entry[:10]) + 1.1 - time.time())
    redis.client.hset(MEMBERS, "gone", entry)
    assert await directory.members() == []


async def test_a_released_gateway_reads_a_signed_announcement(redis, directory):
    await directory.heartbeat(Worker(id="w", address="127.0.0.1:1"))
    entry = redis.client.hget(MEMBERS, "w")
    assert int(entry[:10]) > time.time() - 60
    assert Worker.FromString(entry[10:]).address == "127.0.0.1:1"


@pytest.mark.parametrize("password", ["a/b@c", "123/abc", "p@ss/w", "a?b#c:d", "[a] é+&="])
async def test_a_password_may_have_any_character(redis, password):
    redis.client.config_set("requirepass", password)
    options = "/0?client_name=a@b"
    for url, given in (
        (redis.url + options, password),
        (redis.url.replace("//", f"//:{password}@") + options, None),
        (redis.url.replace("//", f"//default:{quote(password, '')}@"), "overruled"),
    ):
        directory = Directory(url, "model", TOKEN, given)
        await directory.heartbeat(Worker(id="w"))
        assert [worker.id for worker in await directory.members()] == ["w"]
        await directory.close()


@pytest.mark.parametrize("url", ["redis://:hush?x=y@127.0.0.1:1", "redis://:hush"])
def test_a_bad_url_is_not_quoted(url):
    with pytest.raises(StartupError, match="--redis is not a URL") as error:
        Directory(url, "model", TOKEN)
    assert "hush" not in str(error.value)
