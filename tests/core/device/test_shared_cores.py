import logging
import os
import sys

import pytest

from epd.device.shared_cores import SharedCores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the locks are Linux's")
ALL_THREADS = os.cpu_count()


@pytest.mark.parametrize(
    ("cores", "shared"), [({0}, True), ({2, 3}, False), ({3, 5}, True), ({6, 7}, False)]
)
def test_a_picture_is_seen_only_from_its_own_cores(tmp_path, cores, shared):
    encoder, decode = SharedCores(tmp_path / "f", {0, 1, 4, 5}), SharedCores(tmp_path / "f", cores)
    assert not decode.has_picture()
    with encoder.computing_picture():
        assert decode.has_picture() is shared
    assert not decode.has_picture()


def test_the_cores_are_taken_until_the_last_picture_ends(tmp_path):
    cores = SharedCores(tmp_path / "f", {0})
    with cores.computing_picture():
        with pytest.raises(OSError, match="of the step"), cores.computing_picture():
            raise OSError("of the step")
        assert cores.has_picture()
    assert not cores.has_picture()


def test_a_worker_that_leaves_half_of_the_cores_free_takes_no_part(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    assert SharedCores.of(tmp_path / "f", 4) is None
    assert SharedCores.of(tmp_path / "f", 5) is not None


def test_a_file_that_cannot_be_used_is_a_warning_and_stops_no_picture(tmp_path, caplog):
    path = tmp_path / "missing" / "f"
    with caplog.at_level(logging.WARNING):
        assert SharedCores.of(path, ALL_THREADS) is None
    assert "--cores-lock-file" in caplog.text and str(path) in caplog.text
    with SharedCores(path, {0}).computing_picture():
        assert not SharedCores(path, {0}).has_picture()


def test_another_user_cannot_slow_the_streams(tmp_path, monkeypatch):
    cores = SharedCores(tmp_path / "f", {0})
    with cores.computing_picture():
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not cores.has_picture()
