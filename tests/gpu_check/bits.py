"""One model's replies must have the same bits however it is served, and after a kill."""

import contextlib
import os
import pickle
import signal
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.support.client import eventually
from tests.support.requests import chat, letters, picture

_KILL_TRIES = 3
_OTHER_STREAMS = 3
_RESTART_S = 600  # the part's own limit comes first

_SAMPLING = (
    {},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "top_k": 40, "min_p": 0.02, "repetition_penalty": 1.1},
    {"temperature": 0.7, "presence_penalty": 0.5, "frequency_penalty": 0.3, "n": 2},
    {"temperature": 1, "logit_bias": {"300": 4}, "top_logprobs": 20},
    {"temperature": 1, "structured_outputs": {"regex": "[a-z ]{200}"}, "ignore_eos": False},
)


@dataclass(frozen=True)
class Model:
    folder: Path
    pool_bytes: int


def _request(number, *parts, **options):
    return chat(*parts, seed=number, return_tokens_as_token_ids=True, **options)


def workload(tiny):
    """Prompts on both sides of attention's 512-key pieces, with pictures and every sampler."""
    count, step, tokens = (6, 120, 8) if tiny else (24, 80, 32)
    sizes = (None, (308, 196), None, (90, 700), None, (1024, 768), None)
    bodies = []
    for number in range(count):
        size, options = sizes[number % len(sizes)], _SAMPLING[number % len(_SAMPLING)]
        parts = [letters(number, 1 + step * number)]
        if size:
            parts += [picture(number, *size), "What is this?"]
        bodies.append(_request(number, *parts, max_tokens=tokens, **options))
    return bodies


def long_request():
    """Long enough that a worker is killed in the middle of it."""
    parts = picture(99, 420, 280), letters(99, 600)
    return _request(99, *parts, max_tokens=384, **_SAMPLING[2])


def _serve(bench, model, topology, *flags):
    """With a fixed pool, since other parts are on the card too."""
    flags += ("--kv-cache-memory-bytes", model.pool_bytes)
    flags += ("--max-model-len", 4096, "--max-num-seqs", 32, "--worker-wait-s", _RESTART_S)
    return bench.serve(model.folder, "--topology", topology, *flags)


def compare(bench, text, replies, expected):
    pairs = list(zip(replies, expected, strict=True))
    unequal = [
        (n, reply, alone) for n, (reply, alone) in enumerate(pairs) if reply.bits != alone.bits
    ]
    detail = ""
    if unequal:
        number, reply, alone = unequal[0]
        detail = f"{len(unequal)} of {len(pairs)} replies differ; reply {number} "
        detail += _first_difference(reply, alone)
    bench.check(f"the same bits {text}", not unequal, detail)


def _first_difference(reply, alone):
    for index, choice in alone.choices.items():
        tokens = zip(reply.choices[index]["tokens"], choice["tokens"], strict=False)
        for place, (ours, theirs) in enumerate(tokens):
            if ours != theirs:
                both = (f"{each['token']} at {each['logprob']!r}" for each in (ours, theirs))
                return f"from token {place} on, with {' and not '.join(both)}"
    return "in its length or text"


def _references(bench):
    """The workload's replies, and the long request's."""
    return pickle.loads((bench.shared / "alone.pickle").read_bytes())


def in_batches(bench, model):
    """First each request by itself, with cold caches, which the other parts compare with too."""
    bodies = workload(bench.tiny)
    with _serve(bench, model, "epd") as server:
        alone, long_alone = [server.cold(body) for body in bodies], server.cold(long_request())
        (bench.shared / "alone.pickle").write_bytes(pickle.dumps((alone, long_alone)))
        # A model that said the same to everything would pass every comparison.
        firsts = {reply.tokens[0]["logprob"] for reply in alone}
        bench.check(f"{len(alone)} requests get as many replies", len(firsts) == len(alone))

        server.reset()
        with _other_streams(server):
            cold = server.ask_together([*bodies, long_request()])
        compare(bench, "in one batch", cold, [*alone, long_alone])
        largest = server.counters()["largest_step_sequences"]
        bench.check("steps were shared", largest > _OTHER_STREAMS, f"up to {largest} sequences")
        warm = server.ask_together(bodies)
        compare(bench, "from the cache", warm, alone)
        cached = sum(reply.cached for reply in warm)
        prompts = sum(reply.usage["prompt_tokens"] for reply in warm)
        bench.check("the cache was used", 2 * cached > prompts, f"{cached} of {prompts} tokens")


@contextlib.contextmanager
def _other_streams(server):
    """So that requests share their steps, even if each ends before the next has come."""
    body = _request(0, "Go on", n=_OTHER_STREAMS, max_tokens=4000, temperature=1, top_logprobs=0)
    with contextlib.closing(server.events(body)) as events:
        next(events)
        yield


def killed(bench, model):
    _, long_alone = _references(bench)
    with _serve(bench, model, "epd") as server:
        _kill_midway(bench, server, "decode", "the only worker", long_alone)


def with_flags(bench, model, flags):
    alone, _ = _references(bench)
    with _serve(bench, model, "epd", *flags.split()) as server:
        compare(bench, f"with `{flags}`", server.ask_together(workload(bench.tiny)), alone)


def split(bench, model):
    (alone, long_alone), bodies = _references(bench), workload(bench.tiny)
    with _serve(bench, model, "e/p/d") as server:
        compare(bench, "in three processes", server.ask_together(bodies), alone)
        check_transfer(bench, server)
        _kill_midway(bench, server, "decode", "decode", long_alone)
        # Decode may have prefill's pool mapped, and must let go of it for a successor to fit.
        (prefill,) = server.workers("prefill")
        os.kill(prefill["pid"], signal.SIGKILL)
        _await_successor(server, "prefill", prefill)
        with server.counting("decode") as growth:
            reply = server.cold(bodies[-1])
        compare(bench, "from a new prefill worker", [reply], alone[-1:])
        bench.check("KV came from it", growth["pulled_block_bytes"], _carriers(growth))


def check_transfer(bench, server):
    counters = server.counters("decode")
    bench.check("KV went from prefill to decode", counters["pulled_blocks"], _carriers(counters))
    for line in server.log().splitlines():
        if "No CUDA IPC" in line:
            bench.note(line[line.index("No CUDA IPC") :])
            break


def _carriers(counters):
    shares = {"CUDA IPC": counters["ipc_bytes"]}
    shares["gRPC"] = counters["pulled_block_bytes"] - counters["ipc_bytes"]
    return ", ".join(f"{size / 1e6:.1f} MB by {name}" for name, size in shares.items() if size)


def _kill_midway(bench, server, role, name, alone):
    """A quick worker may have sent the whole reply before the signal comes."""
    for attempt in range(_KILL_TRIES):
        (worker,) = server.workers(role)
        kill = partial(os.kill, worker["pid"], signal.SIGKILL)
        reply = server.follow(long_request() | {"cache_salt": f"kill {attempt}"}, at={5: kill})
        if reply.stats["recoveries"]:
            compare(bench, f"with {name} killed in mid-stream", [reply], [alone])
            return
        _await_successor(server, role, worker)
    bench.check(f"{name} was killed in mid-stream", False, "each reply had already ended")


def _await_successor(server, role, dead):
    def has_come():
        return any(each["pid"] != dead["pid"] for each in server.workers(role))

    eventually(lambda: has_come() and server.is_healthy(), f"{role} restarts", _RESTART_S)
