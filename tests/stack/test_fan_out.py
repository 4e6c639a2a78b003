"""Work spreads over workers, stages overlap, and caches are shared between them."""

import signal

from tests.support.client import eventually
from tests.support.requests import chat, completion, image_part, letters, picture

UNITS = 9


def each(fleet, role, counter):
    return [worker["counters"].get(counter, 0) for worker in fleet.workers(role)]


def test_one_requests_tiles_spread_over_all_encoders(new_fleet, cold):
    fleet = new_fleet("e/e/e/p/d")
    body = chat(*(picture(seed, 192, 192) for seed in range(3)), "Compare.")
    assert fleet.ask(body).bits == cold(body).bits
    encoded = each(fleet, "encoder", "encoded_units")
    assert sum(encoded) == 51
    assert min(encoded) > 0

    fleet.await_index()
    fleet.add("e")  # which would take over some keys, if the index did not say who has them
    assert fleet.ask(chat("Again", picture(0, 192, 192), "?")).encoded == 0


def test_prefill_and_decode_start_while_later_tiles_wait(new_fleet, new_gate, background, cold):
    gate = new_gate().shut(after_steps=5)
    fleet = new_fleet(hooks={"e": gate}, max_batched_patches=36)
    body = chat(picture(1), "Describe the image.")
    reply = background(fleet.ask, body)
    eventually(lambda: fleet.counters("decode")["pulled_blocks"] >= 3)
    assert fleet.counters()["encoded_units"] == 5
    gate.open()
    assert reply.result().bits == cold(body).bits


def test_a_small_request_passes_a_large_one(new_fleet, new_gate, background):
    gate = new_gate().shut()
    fleet = new_fleet(hooks={"e": gate}, max_batched_patches=36)
    large = background(fleet.ask, chat(picture(1, 192, 144), "Thirteen tiles"))
    eventually(lambda: fleet.load("queued_units") == 13)
    small = background(fleet.ask, chat(image_part(picture(2), "low"), "One tile"))
    eventually(lambda: fleet.load("queued_units") == 14)
    gate.allow(4)
    assert small.result(60).encoded == 1
    assert not large.done()
    gate.open()
    assert large.result().encoded == 13


def test_a_new_decode_worker_pulls_from_a_peer_whatever_their_hash_seeds(new_fleet, cold):
    fleet = new_fleet("e")
    workers = [fleet.start(kind, env={"PYTHONHASHSEED": seed}) for kind, seed in ("p1", "d2")]
    fleet.admit(*workers)
    fleet.ask(chat(picture(1), "Describe the image."))
    fleet.await_index()
    workers[1].kill()
    fleet.add("d")

    body = chat(picture(1), "Another question?")
    with fleet.counting() as work:
        reply = fleet.ask(body)
    assert reply.bits == cold(body).bits
    assert work["peer_cached_tokens"] == reply.cached > 100
    assert work["pulled_units"] == work["encoded_units"] == 0
    assert work["admitted_sequences"] == 1


def test_prefill_pulls_the_blocks_that_decode_generated(fleet, cold):
    # The bias keeps the answer to digits, which are the same tokens when they are sent back.
    digits = {"logit_bias": {str(token): 100 for token in range(57, 67)}}
    answer = fleet.ask(completion("1234", max_tokens=70, **digits)).text
    assert answer.isdigit()

    body = completion("1234" + answer + letters(1, 200))
    with fleet.counting("prefill") as work:
        reply = fleet.ask(body)
    assert reply.bits == cold(body).bits
    assert work["peer_cached_tokens"] == reply.cached == 4 + 69


def test_a_prefix_is_computed_when_the_link_is_slower_unless_it_holds_media(new_fleet, cold):
    fleet = new_fleet(link_bytes_per_second=1000)
    text, media = [letters(1, 200)], [picture(1), "?"]
    for parts in (text, media):
        fleet.ask(chat(*parts))
    fleet.admit(fleet.one("p").restart())
    fleet.ask(chat(letters(2, 200)))  # shows the new worker how fast it computes

    for parts, pulls in ((text, False), (media, True)):
        body = chat(*parts, letters(3, 200))
        with fleet.counting("prefill") as work:
            reply = fleet.ask(body)
        assert reply.bits == cold(body).bits
        assert (work["pulled_blocks"] > 0) == (reply.cached > 100) == pulls


def test_requests_follow_their_prefix_until_its_worker_is_busy(
    new_fleet, new_gate, background, cold
):
    gate = new_gate()
    fleet = new_fleet("e/p/d/d", hooks={"d": gate})
    bodies = [chat(picture(1), f"Question {number}") for number in range(16)]
    fleet.ask(bodies[0])
    fleet.await_index()
    other_gateway = fleet.add_gateway()
    for body in bodies[1:4]:
        other_gateway.ask(body)
    assert sorted(each(fleet, "decode", "admitted_sequences")) == [0, 4]

    gate.shut()
    replies = [background(fleet.ask, body) for body in bodies[4:]]
    eventually(lambda: fleet.load("running", "decode") == 12)
    assert min(worker["load"]["running"] for worker in fleet.workers("decode")) >= 3
    gate.open()
    assert [reply.result().bits for reply in replies] == [cold(body).bits for body in bodies[4:]]
    assert fleet.counters()["pulled_units"] == UNITS


def test_workers_join_and_leave_while_requests_run(new_fleet, background, cold):
    fleet = new_fleet()
    bodies = [chat(picture(seed), letters(seed, 30), max_tokens=30) for seed in range(8)]
    references = [cold(body).bits for body in bodies]
    old = [fleet.one(kind) for kind in "epd"]

    def replace_all():
        fleet.admit(*(fleet.start(kind) for kind in "epd"))
        for worker in old:
            worker.signal(signal.SIGTERM)
        eventually(lambda: [worker.exit_code for worker in old] == [0, 0, 0])

    replacing = background(replace_all)
    for turn in range(10_000):
        done = replacing.done()
        replies = fleet.ask_together([{**body, "cache_salt": str(turn)} for body in bodies])
        assert [reply.bits for reply in replies] == references
        if done:
            break
    replacing.result()
    assert len(fleet.workers()) == 3


def test_a_request_costs_one_index_lookup_however_long_it_is(fleet):
    def calls(command):
        return fleet.redis.client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})[
            "calls"
        ]

    for body in (chat(letters(1, 40)), chat(letters(2, 1500), picture(1), picture(2), "?")):
        before = calls("mget")
        fleet.ask(body)
        assert calls("mget") - before == 1
