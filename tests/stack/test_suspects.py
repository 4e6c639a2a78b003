"""When workers die, only the requests that were in the fatal steps are suspects."""

import logging
import os
import re
import signal
from dataclasses import dataclass

import pytest
from PIL import Image

from tests.support.client import eventually
from tests.support.hooks import Gate, Poison, before_each_step
from tests.support.requests import chat, image_part, letters, picture

ONE_REQUEST_A_STEP = {"max_num_batched_tokens": 16, "max_batched_patches": 36}


@dataclass
class NotingSuspects:
    gate: Gate

    def __call__(self):
        from epd import wire

        original = wire.ticket_from_proto

        def noting(ticket):
            if ticket.alone:
                logging.warning("Alone: %s", ticket.id.rpartition(".")[0])
            return original(ticket)

        wire.ticket_from_proto = noting
        self.gate()


def die_of_black():
    def check(step):
        if any(not pixels.any() for pixels in getattr(step, "units", ())):
            os.kill(os.getpid(), signal.SIGKILL)

    before_each_step(check)


def request_for(kind, seed, image=None, **options):
    """Its first step is in the first role of `kind`."""
    if kind.startswith("e"):
        return chat(image_part(image or picture(seed), "low"), "?", max_tokens=2, **options)
    return chat(letters(seed, 20 if kind == "d" else 100), max_tokens=2, **options)


@pytest.mark.parametrize(
    ("topology", "kind"), [("e/p/d", "e"), ("p/d", "p"), ("p/d", "d"), ("pd", "pd")]
)
def test_of_sixteen_requests_under_two_deaths_one_runs_alone(
    new_fleet, new_gate, background, cold, topology, kind
):
    gate = new_gate().shut()
    fleet = new_fleet(topology, hooks={kind: NotingSuspects(gate)}, **ONE_REQUEST_A_STEP)
    worker, bodies = fleet.one(kind), [request_for(kind, seed) for seed in range(16)]
    replies = background(fleet.ask_together, bodies)

    def all_are_there():
        load = [each["load"] for each in fleet.workers() if each["pid"] == worker.pid]
        return load and sum(load[0][name] for name in ("running", "waiting", "queued_units")) == 16

    for _ in range(2):
        eventually(lambda: gate.is_holding() and all_are_there())
        worker.kill()
        gate.allow(0)
        worker.start().wait()
    gate.open()
    assert [reply.bits for reply in replies.result()] == [cold(body).bits for body in bodies]
    assert all(reply.stats["recoveries"] >= 2 for reply in replies.result())
    assert len(set(re.findall(r"Alone: (\S+)", worker.log()))) == 1
    fleet.assert_drains()


@pytest.mark.parametrize(("others", "kind"), [("p/d", "e"), ("d", "p")])
def test_a_request_that_kills_in_its_first_step_fails_after_three_and_no_other_does(
    new_fleet, background, cold, others, kind
):
    hooks = {kind: die_of_black if kind == "e" else Poison("die")}
    fleet = new_fleet(others + f"/{kind}" * 4, hooks=hooks, **ONE_REQUEST_A_STEP)
    bodies = [request_for(kind, seed) for seed in range(16)]
    replies = background(fleet.ask_together, bodies)
    poison = request_for(kind, 16, Image.new("RGB", (96, 96)), cache_salt="poison", priority=-1)
    assert "3 workers died" in fleet.refusal(poison, 500)["message"]
    assert [reply.bits for reply in replies.result()] == [cold(body).bits for body in bodies]
    assert sum(worker.is_alive() for worker in fleet.all(kind)) == 1
