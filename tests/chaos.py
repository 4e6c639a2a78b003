"""Sends mixed requests through two workers of each role while they and Redis are made to fail.

Every request that was not cancelled must equal its reference bit for bit, none may hang, and
everything must drain. A worker must have been killed, and a request resumed.
The seed fixes the requests and the order of the faults. `make chaos`.
"""

import argparse
import contextlib
import io
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from epd.models.registry import open_model
from epd.pool_size import PoolNeeds
from tests.support import families
from tests.support.client import eventually
from tests.support.hooks import Slow
from tests.support.requests import chat, completion, image_part, letters, picture
from tests.support.stack import Fleet

CLIENTS = 16
FLAGS = {
    "max_model_len": 640,
    "embedding_cache_bytes": 40 * 9 * 72 * 4,  # units
    "max_num_batched_tokens": 48,
    "max_batched_patches": 72,
    "drain_timeout_s": 0.1,
}
POOL_TOKENS = 1600
"""So few that decode preempts and caches turn over."""
FAULTS = {"kill": 5, "drain": 2, "pause": 2, "freeze": 1}
"""With their weights. A pause is too short to be noticed, and a freeze is not."""


def random_request(rng):
    def image():
        size = rng.choice([(192, 96), (96, 192), (192, 40)])
        return image_part(picture(rng.randrange(12), *size), rng.choice(["low", "high", "high"]))

    opening = letters(rng.randrange(6), rng.choice([1, 30, 120]))
    question = letters(rng.random(), rng.randrange(1, 90))
    options = {"max_tokens": rng.choice([1, 2, 20, 60, 120]), "ignore_eos": rng.random() < 0.7}
    options |= {"cache_salt": rng.choice(["", "", "other"]), "stream": rng.random() < 0.6}
    if rng.random() < 0.6:
        options |= {
            "temperature": 1,
            "top_p": 0.9,
            "seed": rng.randrange(99),
            "n": rng.randint(1, 2),
        }
    if rng.random() < 0.3:
        options |= {"frequency_penalty": 0.4, "repetition_penalty": 1.1, "stop": ["zq", "e "]}
    if rng.random() < 0.15:
        return completion(opening + question, **options)
    return chat(opening, *(image() for _ in range(rng.choice([0, 1, 1, 2]))), question, **options)


def break_recovery():
    """A resumed choice draws other noise than it would have."""
    from dataclasses import replace

    from epd_gateway.dispatch.attempt import Attempt

    run = Attempt.run
    Attempt.run = lambda self, sampling, generated, on_token: run(
        self, replace(sampling, seed=sampling.seed + bool(generated)), generated, on_token
    )


@dataclass
class Outcome:
    counts: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)

    def shortcomings(self):
        """A run in which nothing went wrong shows nothing."""
        killed = any(self.faults[f"kill {kind}"] for kind in "epd")
        reasons = {"no worker was killed": killed, "no request resumed": self.counts["recoveries"]}
        return [reason for reason, happened in reasons.items() if not happened]


def inflict(fleet, rng, outcome, done, faults):
    """Each kind of process in turn, in a shuffled order."""
    while not done.is_set():
        for kind in rng.sample(["e", "p", "d", "d", "redis"], 5):
            fault = rng.choices(list(faults), list(faults.values()))[0]
            victim = fleet.redis if kind == "redis" else rng.choice(fleet.all(kind))
            if done.wait(rng.uniform(0.1, 0.5)):
                return
            outcome.faults[f"{fault} {kind}"] += 1
            if fault in ("pause", "freeze"):
                victim.pause()
                time.sleep(9 if fault == "freeze" else 0.7)
                victim.resume()
            else:
                victim.signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                eventually(lambda v=victim: not v.is_alive(), "the victim exits")
                victim.start()
            if kind != "redis":
                fleet.admit(victim)


def pool_bytes(model):
    language, step_tokens = open_model(str(model)).language, FLAGS["max_num_batched_tokens"]
    needs = PoolNeeds.of(language, 4, 16, max_model_len=POOL_TOKENS, step_tokens=step_tokens)
    return needs.least_bytes


def run(model, requests, seed, distinct=300, faults=FAULTS, broken=False):
    rng, outcome, done = random.Random(seed), Outcome(), threading.Event()
    bodies = [random_request(rng) for _ in range(distinct)]
    with Fleet(model).with_workers(
        "epd", enable_prefix_caching=False, max_model_len=FLAGS["max_model_len"]
    ) as reference:
        references = [reference.cold(body).bits for body in bodies]
    jobs = [(rng.randrange(distinct), rng.random() < 0.1, rng.random()) for _ in range(requests)]

    hooks = {**dict.fromkeys("epd", Slow(0.002)), "gateway": break_recovery if broken else None}
    flags = FLAGS | {"kv_cache_memory_bytes": pool_bytes(model)}
    with Fleet(model).with_workers("e/e/p/d", hooks, **flags) as fleet:
        ahead = (fleet.start(kind, prepare=hooks[kind], async_scheduling=True) for kind in "pd")
        fleet.admit(*ahead)

        def send(job):
            index, cancels, delay_s = job
            if cancels:
                with fleet.open_request(bodies[index]):
                    time.sleep(0.3 * delay_s)
                return {"cancelled": 1}
            try:
                reply = fleet.ask(bodies[index])
            except Exception as error:
                outcome.failures.append(f"request {index} failed: {error!r}")
                return {"failed": 1}
            if reply.bits != references[index]:
                outcome.failures.append(f"request {index} differs from its reference")
                return {"different": 1}
            return {"equal": 1, "recoveries": reply.stats["recoveries"]}

        with ThreadPoolExecutor(CLIENTS + 1) as threads:
            faulting = threads.submit(inflict, fleet, rng, outcome, done, faults)
            for counts in threads.map(send, jobs):
                outcome.counts.update(counts)
            done.set()
            faulting.result()
        fleet.assert_drains()
    outcome.failures += outcome.shortcomings()
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--break-recovery", action="store_true", help="show that the run can fail")
    parser.add_argument("--family", default="idefics3", choices=families.MAKERS)
    options = parser.parse_args()
    started, logs = time.monotonic(), io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(logs):
        os.environ["XDG_CONFIG_HOME"] = folder
        model = families.MAKERS[options.family](Path(tempfile.mkdtemp(dir=folder)))
        outcome = run(model, options.requests, options.seed, broken=options.break_recovery)
    if outcome.failures:
        print(logs.getvalue(), *outcome.failures[:20], sep="\n")
    print(
        f"{options.requests} requests in {time.monotonic() - started:.0f} s: {dict(outcome.counts)}"
    )
    print(f"{outcome.faults.total()} faults: {dict(sorted(outcome.faults.items()))}")
    sys.exit(bool(outcome.failures))


if __name__ == "__main__":
    main()
