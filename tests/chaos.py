"""Sends mixed requests through a fleet while its workers, Redis and KV folder are made to fail.

Every request that was not cancelled must equal its reference bit for bit, none may hang, and
everything must drain. A run also fails if it never met one of the things that it is there to try.
The seed fixes the requests and the order of the faults. `make chaos`.
"""

import argparse
import contextlib
import io
import os
import random
import re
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
from tests.support import adapters, families
from tests.support.client import eventually
from tests.support.hooks import Slow
from tests.support.oracle import Oracle
from tests.support.ranks import ranks_of
from tests.support.requests import chat, completion, image_part, letters, picture
from tests.support.speculating import speculate_in_spells
from tests.support.stack import Fleet, all_gone

CLIENTS = 16
FLAGS = {
    "max_model_len": 640,
    "embedding_cache_bytes": 40 * 9 * 72 * 4,  # units
    "max_num_batched_tokens": 48,
    "max_batched_patches": 72,
    "drain_timeout_s": 0.1,
    "role_window_s": 0.5,
    "kv_host_cache_bytes": 4 << 20,
    "kv_cache_dir_bytes": 16 << 20,
}
POOL_TOKENS = 1600
"""So few that decode preempts and caches turn over."""
FAULTS = {"kill": 5, "drain": 2, "pause": 2, "freeze": 1}
"""With their weights. A pause is too short to be noticed, and a freeze is not."""
FLEETS = {"fixed": ("e/e/p/d", ["p", "d"]), "auto": ("auto/auto/auto/auto", ["auto"])}
"""Plain workers, and those that have two ranks and two steps in flight."""
ADAPTERS = ("first", "second")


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
    options["model"] = rng.choice(["tiny", "tiny", *ADAPTERS])
    if rng.random() < 0.15:
        return completion(opening + question, **options)
    if rng.random() < 0.1:
        options |= {"prompt_logprobs": 1, "stream": False}
    return chat(opening, *(image() for _ in range(rng.choice([0, 1, 1, 2]))), question, **options)


def as_a_slow_worker():
    Slow(0.002)()
    speculate_in_spells()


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

    def shortcomings(self, fleet):
        """A run in which nothing went wrong, or a feature went unused, shows nothing of it."""
        reasons = {
            "no worker was killed": any(self.faults[f"kill {kind}"] for kind in (*"epd", "auto")),
            "no rank was killed": self.faults["kill rank"],
            "no request resumed": self.counts["recoveries"],
            "no adapter answered": self.counts["by an adapter"],
            "no proposed token was accepted": self.counts["accepted"],
            "no proposed token was rejected": self.counts["rejected"],
            "no KV file was damaged": self.faults["damage folder"],
            "no KV was read from the folder": self.counts["folder hits"],
            "no worker changed its role": self.counts["moves"] or fleet == "fixed",
        }
        return [reason for reason, happened in reasons.items() if not happened]


def harm(victim, fault):
    if fault in ("pause", "freeze"):
        victim.pause()
        time.sleep(9 if fault == "freeze" else 0.7)
        victim.resume()
    else:
        victim.signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        eventually(lambda: not victim.is_alive(), "the victim exits")
        victim.start()


def kill_a_rank(worker):
    """Rank 0 is the worker itself, which the other faults reach."""
    ranks = ranks_of(worker.pid)
    ranks[-1].kill()
    eventually(lambda: not worker.is_alive() and all_gone(ranks), "the other ranks exit")
    worker.start()


def damage(folder, rng):
    """Alters, cuts, swaps or deletes a third of the KV files. Returns whether there were any."""
    paths = [path for path in folder.glob("kv-v1/*/*") if path.suffix != ".partial"]
    for path in rng.sample(paths, len(paths) // 3):
        with contextlib.suppress(FileNotFoundError):  # evicted meanwhile
            data = path.read_bytes()
            other = rng.choice(paths).read_bytes()
            altered = data[:-99] + bytes(byte ^ 0x40 for byte in data[-99:])
            if damaged := rng.choice([altered, data[: len(data) // 2], other, None]):
                path.write_bytes(damaged)
            else:
                path.unlink()
    return len(paths) >= 3


def inflict(fleet, rng, outcome, done, faults):
    """Each kind of victim in turn, in a shuffled order."""
    workers = [service for service in fleet.services if service.kind != "gateway"]
    kinds = ["e", "p", "d", "d"] if fleet.all("d") else ["auto"] * 3
    while not done.is_set():
        for kind in rng.sample([*kinds, "rank", "folder", "redis"], len(kinds) + 3):
            fault = rng.choices(list(faults), list(faults.values()))[0]
            if done.wait(rng.uniform(0.1, 0.5)):
                return
            if kind == "folder":
                own_rng = random.Random(rng.random())  # since the files differ from run to run
                outcome.faults["damage folder"] += damage(fleet.flags["kv_cache_dir"], own_rng)
            elif kind == "redis":
                outcome.faults[f"{fault} redis"] += 1
                harm(fleet.redis, fault)
            elif kind == "rank":
                outcome.faults["kill rank"] += 1
                victim = rng.choice([w for w in workers if "tensor_parallel_size" in w.flags])
                kill_a_rank(victim)
                fleet.admit(victim)
            else:
                outcome.faults[f"{fault} {kind}"] += 1
                harm(victim := rng.choice(fleet.all(kind)), fault)
                fleet.admit(victim)


def pool_bytes(model):
    language, step_tokens = open_model(str(model)).language, FLAGS["max_num_batched_tokens"]
    needs = PoolNeeds.of(language, 4, 16, max_model_len=POOL_TOKENS, step_tokens=step_tokens)
    return needs.least_bytes


def write_adapters(model, folder):
    """Returns the value of --lora-modules."""
    base, folders = Oracle(model).model, {name: folder / name for name in ADAPTERS}
    targets = r"(?!.*(vis|vpm|resampler)).*self_attn\.[qvo]_proj"
    for seed, path in enumerate(folders.values()):
        adapters.write_adapter(base, path, seed, r=4 + 4 * seed, target_modules=targets)
    return adapters.flag(**folders)


def moves(fleet):
    return sum(len(re.findall(r"From \w+ to \w+: ", w.log())) for w in fleet.all("auto"))


def speculated(fleet):
    """By the workers that are alive, since they started."""
    counters = fleet.counters()
    accepted = counters["accepted_tokens"]
    return Counter(accepted=accepted, rejected=counters["proposed_tokens"] - accepted)


def check(fleet, body, reference, outcome):
    """Returns what to count."""
    try:
        reply = fleet.ask(body)
    except Exception as error:
        outcome.failures.append(f"a request failed: {error!r}")
        return {"failed": 1}
    if reply.bits != reference:
        outcome.failures.append(f"a request differs from its reference: {str(body)[-400:]}")
        return {"different": 1}
    notes = {entry.get("note") for entry in reply.stats["timeline"]}
    return {
        "equal": 1,
        "recoveries": reply.stats["recoveries"],
        "by an adapter": int(body["model"] in ADAPTERS),
        **{f"{tier} hits": int(tier in notes) for tier in ("host", "folder")},
    }


def run(model, folder, kind, requests, seed, distinct=300, faults=FAULTS, broken=False):
    """`kind` is one of FLEETS. It sends more than `requests` if a feature is still unused."""
    rng, outcome, done = random.Random(seed), Outcome(), threading.Event()
    bodies = [random_request(rng) for _ in range(distinct)]
    served = {
        "max_model_len": FLAGS["max_model_len"],
        "lora_modules": write_adapters(model, folder),
    }
    plainly = {"enable_prefix_caching": False, "speculation": False}
    with Fleet(model).with_workers("epd", **plainly, **served) as reference:
        references = [reference.cold(body).bits for body in bodies]

    plain, parallel = FLEETS[kind]
    hooks = dict.fromkeys([*"epd", "auto"], as_a_slow_worker)
    hooks["gateway"] = break_recovery if broken else None
    flags = FLAGS | served | {"kv_cache_memory_bytes": pool_bytes(model)}
    with Fleet(model).with_workers(plain, hooks, kv_cache_dir=folder / "kv", **flags) as fleet:
        ways = {"tensor_parallel_size": 2, "async_scheduling": True}
        fleet.admit(*(fleet.start(each, prepare=hooks[each], **ways) for each in parallel))

        def send(job):
            index, cancels, delay_s = job
            if not cancels:
                return check(fleet, bodies[index], references[index], outcome)
            with fleet.open_request(bodies[index]):
                time.sleep(0.3 * delay_s)
            return {"cancelled": 1}

        with ThreadPoolExecutor(CLIENTS + 1) as threads:
            faulting = threads.submit(inflict, fleet, random.Random(seed), outcome, done, faults)
            for count in (requests, *[4 * CLIENTS] * 10):
                jobs = [
                    (rng.randrange(distinct), rng.random() < 0.1, rng.random())
                    for _ in range(count)
                ]
                for counts in threads.map(send, jobs):
                    outcome.counts.update(counts, sent=1)
                outcome.counts["moves"] = moves(fleet)
                outcome.counts |= speculated(fleet)
                if not outcome.shortcomings(kind):
                    break
            done.set()
            faulting.result()
        fleet.assert_drains()
    outcome.failures += outcome.shortcomings(kind)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1500, help="for each fleet")
    parser.add_argument("--fleets", nargs="+", default=list(FLEETS), choices=FLEETS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--break-recovery", action="store_true", help="show that the run can fail")
    parser.add_argument("--family", default="idefics3", choices=families.MAKERS)
    options = parser.parse_args()
    has_failed = False
    for kind in options.fleets:
        started, logs = time.monotonic(), io.StringIO()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(logs):
            os.environ["XDG_CONFIG_HOME"] = folder
            model = families.MAKERS[options.family](Path(tempfile.mkdtemp(dir=folder)))
            what = model, Path(folder), kind, options.requests, options.seed
            outcome = run(*what, broken=options.break_recovery)
        if outcome.failures:
            has_failed = True
            print(logs.getvalue(), *outcome.failures[:20], sep="\n")
        print(f"With {kind} roles, in {time.monotonic() - started:.0f} s: {dict(outcome.counts)}")
        print(f"{outcome.faults.total()} faults: {dict(sorted(outcome.faults.items()))}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
