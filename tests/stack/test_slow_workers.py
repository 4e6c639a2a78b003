"""Real workers report their pace, and a real gateway routes by it."""

from dataclasses import dataclass
from pathlib import Path

from tests.api.gateways import second_gateway
from tests.support.client import eventually
from tests.support.requests import chat, letters, picture


@dataclass
class Timed:
    """All steps take the seconds that one file says, on a clock that another holds."""

    step_s: Path
    now_s: Path

    def __call__(self):
        from epd.pace import PaceMeter

        add = PaceMeter.add
        PaceMeter.add = lambda meter, *_: add(meter, float(self.step_s.read_text()), 1)
        PaceMeter.__init__.__defaults__ = (lambda: float(self.now_s.read_text() or 0),)


def test_in_each_role_a_slow_worker_gets_less_and_then_its_share_again(new_fleet, tmp_path, cold):
    one, varying, now = (tmp_path / name for name in ("one", "varying", "now"))
    for path, value in ((one, "1"), (varying, "10"), (now, "0")):
        path.write_text(value)
    flags = {"max_num_batched_tokens": 16, "max_batched_patches": 36}
    fleet = new_fleet("", **flags)
    workers = [fleet.start(k, prepare=Timed(file, now)) for file in (one, varying) for k in "epd"]
    pids = [worker.wait().pid for worker in workers][3:]
    # Without Redis, whose heartbeats may be older than what /cluster has just been told.
    addresses = ",".join(worker.address for worker in workers)
    client = second_gateway(fleet, redis=None, workers=addresses)
    eventually(lambda: len(client.workers()) == 6)
    seeds = iter(range(1000))

    def shares(requests=16):
        """Of the units and sequences of requests that come one by one."""

        def admitted():
            workers = client.workers()  # which also gives the gateway their paces
            return {w["pid"]: sum(w["counters"].get(n, 0) for n in names) for w in workers}

        names = ("admitted_units", "admitted_sequences")
        before = admitted()
        for seed in (next(seeds) for _ in range(requests)):
            reply = client.ask(body := chat(letters(seed, 40), picture(seed), "?", max_tokens=4))
        assert reply.bits == cold(body).bits
        after = admitted()
        return [
            (after[pid] - before[pid]) / (requests * n)
            for pid, n in zip(pids, (9, 1, 1), strict=True)
        ]

    shares()  # in which the slow ones show it
    paces = [pace for worker in client.workers() for pace in worker["paces"].values()]
    assert sorted(pace["step_s"] for pace in paces) == [1, 1, 1, 10, 10, 10]
    encoder, prefill, decode = shares()
    assert (encoder < 0.25, prefill, decode) == (True, 0, 0)

    varying.write_text("1")
    now.write_text("60")
    encoder, prefill, decode = shares()
    assert (encoder > 0.25, prefill > 0, decode > 0) == (True, True, True)
