"""Streams leave the cores to a picture, and keep their bits."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import eventually
from tests.support.hooks import Gate
from tests.support.requests import chat, picture


@pytest.mark.skipif(sys.platform != "linux", reason="the locks are Linux's")
@pytest.mark.parametrize("dies", [False, True])
def test_a_stream_rests_until_the_picture_is_done_or_its_encoder_dead(
    new_fleet, tmp_path, cold, dies
):
    (folder := tmp_path / "gate").mkdir()
    gate = Gate(folder)
    # At this pace a second step would never be due.
    flags = {"reading_pace": 1e-6, "threads": os.cpu_count(), "cores_lock_file": tmp_path / "cores"}
    fleet = new_fleet("p/d", **flags)
    encoder = fleet.add("e", prepare=gate.in_tower)
    story, question = chat("Once", max_tokens=24), chat(picture(1), "?", max_tokens=4)
    assert fleet.ask(story).bits == cold(story).bits
    assert fleet.counters("decode")["paced_us"] == 0

    gate.shut()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(fleet.ask, question)
        try:
            eventually(gate.is_holding)
            stream = threads.submit(fleet.ask, story)
            eventually(lambda: fleet.counters("decode")["paced_us"] > 0)
            assert not stream.done()
            if dies:
                fleet.add("e")
                encoder.kill()
                stream.result(30)
        finally:
            gate.open()
        assert stream.result().bits == cold(story).bits
        assert answer.result().bits == cold(question).bits
