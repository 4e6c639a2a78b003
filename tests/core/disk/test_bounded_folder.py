import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from epd.disk.folder import ABANDONED_S, BoundedFolder

LIMIT = 100_000
NAMES = r"[0-9a-f]{8}\.ours|[0-9a-f]{16}\.partial"


def name(number):
    return f"{number % 7:02x}{number:06x}.ours"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.fixture
def new_writer(tmp_path):
    return lambda limit=LIMIT: BoundedFolder(tmp_path / "root", limit, NAMES)


@pytest.mark.parametrize("count", [1, 4, 30])
def test_writers_that_take_turns_never_pass_the_limit_and_use_much_of_it(
    new_writer, tmp_path, count
):
    writers, choices = [new_writer() for _ in range(count)], random.Random(count)
    for number in range(400):
        choices.choice(writers).write(name(number), bytes(choices.randrange(500, 1500)))
        assert size_of(tmp_path) <= LIMIT
    assert size_of(tmp_path) > LIMIT // 3


def test_writers_that_run_at_once_end_within_the_limit(new_writer, tmp_path):
    def fill(first):
        writer = new_writer()
        for number in range(first, first + 150):
            writer.write(name(number), bytes(1000))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(fill, range(0, 8000, 1000)))
    assert 0 < size_of(tmp_path) <= LIMIT


def test_a_new_writer_counts_what_is_there_and_evicts_the_least_recently_used(new_writer, tmp_path):
    first = new_writer()
    for number in range(50):
        first.write(name(number), bytes(1000))
        age(first.path(name(number)), 100 - number)
    first.touch(name(0))
    new_writer(LIMIT // 4).write(name(50), bytes(1000))
    assert size_of(tmp_path) <= LIMIT // 4
    kept = [number for number in range(51) if first.path(name(number)).exists()]
    assert kept == [0, *range(kept[1], 51)]
    assert 1 < kept[1] < 49


def test_what_killed_writers_left_is_cleaned_once_it_is_old(new_writer, tmp_path):
    for number in range(20):
        new_writer().write(name(number), b"x")
    old, recent = (tmp_path / "root" / "00" / f"{digit * 16}.partial" for digit in "ab")
    for path in (old, recent):
        path.write_bytes(b"half")
    for path in (old, *(tmp_path / "root.claims").iterdir()):
        age(path, ABANDONED_S + 10)
    new_writer().write(name(20), b"x")
    assert (old.exists(), recent.exists()) == (False, True)
    assert len(list((tmp_path / "root.claims").iterdir())) == 1


def test_an_idle_writer_whose_claim_was_taken_for_dead_looks_again(new_writer, tmp_path):
    idle, busy = new_writer(), new_writer()
    idle.write(name(0), b"x")
    age(next((tmp_path / "root.claims").iterdir()), ABANDONED_S + 10)
    number = 0
    while size_of(tmp_path) < LIMIT - 1000:
        busy.write(name(number := number + 1), bytes(250))
    idle.write(name(0), bytes(5000))
    assert size_of(tmp_path) <= LIMIT


def test_nothing_but_its_own_files_is_evicted_or_removed(new_writer, tmp_path):
    root, elsewhere = tmp_path / "root", tmp_path / "elsewhere"
    others = [root / "00" / "notes.ours", root / name(1), root / "saved" / name(1)]
    others += [root / "00" / "mine.partial", tmp_path / "root.claims" / "list", elsewhere / name(1)]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(LIMIT))
        age(path, 10**6)
    (root / "ff").symlink_to(elsewhere)
    writer = new_writer()
    for number in range(200):
        writer.write(name(number), bytes(1000))
    assert 0 < len(list(root.glob("0?/0*"))) <= 100
    writer.remove(".ours")
    assert not list(root.glob("0?/0*"))
    assert all(path.exists() for path in others)


def test_a_file_that_can_never_fit_evicts_nothing(new_writer):
    writer = new_writer()
    writer.write(name(0), b"x")
    with pytest.raises(OSError, match="leaves no room"):
        writer.write(name(1), bytes(LIMIT + 1))
    assert writer.path(name(0)).exists()
