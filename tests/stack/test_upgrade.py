"""One checkpoint takes the place of another while requests flow."""

import itertools
import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from typer.testing import CliRunner

from epd_cli.main import app
from tests.stack.test_suspects import die_of_black
from tests.support import checkpoints
from tests.support.client import Reply, eventually
from tests.support.requests import chat, letters, picture

BODIES = [
    chat(picture(1), "What is this?"),
    chat(letters(0, 200)),
    {"prompt": "Once upon", "max_tokens": 16, "logprobs": 1, "seed": 1, "ignore_eos": True},
]


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return checkpoints.idefics3(tmp_path_factory.mktemp("newer"), seed=1)


def offers(fleet):
    listed = fleet.http.get("/cluster").json()["offers"]
    return [offer["system_fingerprint"] for offer in listed if offer["state"] != "gone"]


def answer(fleet, body):
    """The status, the one fingerprint of all the chunks, and the bits."""
    response = fleet.post(body)
    if response.is_error:
        return response.status_code, response.json()["error"].get("offered"), None
    messages = [response.text]
    if body.get("stream"):
        *messages, done = response.text.replace("data: ", "").split("\n\n")[:-1]
        assert done == "[DONE]", done
    reply, fingerprints = Reply(), set()
    for message in map(json.loads, messages):
        reply.add(message)
        fingerprints.add(message["system_fingerprint"])
    (fingerprint,) = fingerprints
    return 200, fingerprint, reply.choices


class Load:
    """Clients that ask without a pause, each for one body. Those with a pin stop at a 409."""

    def __init__(self, fleet, pins):
        self._fleet, self._stop = fleet, threading.Event()
        clients = list(itertools.product(pins, range(len(BODIES))))
        self.answers = {client: [] for client in clients}
        self._threads = ThreadPoolExecutor(len(clients))
        self._running = [self._threads.submit(self._ask, *client) for client in clients]

    def _ask(self, pin, number):
        answers = self.answers[pin, number]
        while not self._stop.is_set() and not (pin and answers and answers[-1][0] == 409):
            # A new salt, so that every role has work when its turn comes to go.
            own = {"cache_salt": f"{pin}{len(answers)}", "stream": len(answers) % 2 == 1}
            answers.append(answer(self._fleet, BODIES[number] | own | {"system_fingerprint": pin}))

    def go_on(self):
        """Until each client has had three more answers, or has stopped."""
        before = [len(answers) for answers in self.answers.values()]
        clients = list(zip(self._running, self.answers.values(), before, strict=True))
        eventually(lambda: all(f.done() or len(a) >= n + 3 for f, a, n in clients), timeout_s=240)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop.set()
        for future in self._running:
            future.result()


@pytest.mark.parametrize("order", ["at once", "epd"])
def test_an_upgrade_under_load_loses_no_request_and_pins_keep_their_bits(new_fleet, newer, order):
    fleet = new_fleet("e/p/d", worker_wait_s=3, drain_timeout_s=200)
    leaving = {kind: fleet.one(kind) for kind in "epd"}
    (old,) = offers(fleet)
    bits = {old: [answer(fleet, body)[2] for body in BODIES]}

    with Load(fleet, ["", old]) as load:
        load.go_on()
        fleet.admit(*(fleet.start(kind, model=newer) for kind in "epd"))
        preferred, new = offers(fleet)
        bits[new] = [answer(fleet, body | {"system_fingerprint": new})[2] for body in BODIES]
        load.go_on()
        assert preferred == old
        assert {got[1] for answers in load.answers.values() for got in answers} == {old}
        status = CliRunner().invoke(app, ["status", "--url", fleet.url]).stdout
        reason = f"pinned to {new}; it differs from the preferred workers in: weights"
        assert status.count(reason) == 3

        for kind in "epd" if order == "at once" else order:
            leaving[kind].signal(signal.SIGTERM)
            if order != "at once":
                eventually(lambda kind=kind: not leaving[kind].is_alive(), timeout_s=240)
                load.go_on()
        eventually(lambda: not any(w.is_alive() for w in leaving.values()), timeout_s=240)
        load.go_on()

    assert all(a != b for a, b in zip(bits[old], bits[new], strict=True))
    for (pin, number), answers in load.answers.items():
        if pin:
            assert answers.pop() == (409, [new], None)
        for code, fingerprint, choices in answers:
            assert (code, choices) == (200, code == 200 and bits[fingerprint][number])
        served = [fingerprint for fingerprint, _ in itertools.groupby(got[1] for got in answers)]
        assert served == ([old] if pin else [old, new])


def test_only_a_request_without_a_token_moves_to_the_other_group(
    new_fleet, new_gate, background, newer, cold
):
    gates = {"e": new_gate().shut(), "pd": new_gate().shut(after_steps=4)}
    fleet = new_fleet("e/pd", hooks=gates)
    (old,) = offers(fleet)
    fleet.add("epd", model=newer)
    _, new = offers(fleet)
    text = chat("Go on", max_tokens=30)
    stream = fleet.events(text)
    begun = Reply().add(next(stream))
    with_picture = BODIES[0] | {"n": 2, "stream": True}
    unanswered = background(answer, fleet, with_picture)
    eventually(
        lambda: sum(w["load"]["running"] + w["load"]["waiting"] for w in fleet.workers()) > 1
    )

    fleet.one("pd").kill()
    assert unanswered.result() == answer(fleet, with_picture | {"system_fingerprint": new})
    gates["pd"].open()
    fleet.one("pd").start()
    for chunk in stream:
        assert chunk["system_fingerprint"] == old
        begun.add(chunk)
    assert (begun.bits, begun.stats["recoveries"] > 0) == (cold(text).bits, True)
    gates["e"].open()
    fleet.assert_drains()


@pytest.mark.parametrize("more_calls", [{"n": 2}, {"prompt_logprobs": 0}], ids=["n", "scored"])
def test_a_request_that_a_draining_group_could_not_finish_moves_before_its_first_output(
    new_fleet, new_gate, background, newer, more_calls
):
    gate = new_gate().shut()
    fleet = new_fleet("epd", hooks={"epd": gate}, worker_wait_s=3, drain_timeout_s=200)
    fleet.add("epd", model=newer)
    _, new = offers(fleet)
    body = chat("Go on", stream=True, **more_calls)
    unanswered = background(answer, fleet, body)
    eventually(gate.is_holding)

    fleet.one("epd").signal(signal.SIGTERM)
    eventually(lambda: offers(fleet) == [new])
    gate.open()
    assert unanswered.result() == answer(fleet, body | {"system_fingerprint": new})


def test_a_request_that_kills_workers_does_not_go_from_group_to_group(new_fleet, newer, tmp_path):
    fleet = new_fleet("", worker_wait_s=1)
    models = (None, newer, checkpoints.idefics3(tmp_path, seed=2))
    workers = [fleet.start("epd", model, prepare=die_of_black) for model in models]
    fleet.admit(*workers)
    fleet.refusal(chat(Image.new("RGB", (64, 64))), 503)
    assert sum(worker.is_alive() for worker in workers) == 1


def test_a_worker_with_another_tokenizer_is_refused_and_status_says_so(
    new_fleet, tiny_vlm, tmp_path
):
    path = shutil.copytree(tiny_vlm, tmp_path / "model") / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "NFKC"}}))
    fleet = new_fleet("")
    odd = fleet.start("epd", model=path.parent).wait()
    line = f"{odd.address} is unused: it differs from the gateway in: tokenizer, and needs"
    eventually(lambda: line in CliRunner().invoke(app, ["status", "--url", fleet.url]).stdout)
    assert not fleet.is_healthy()
