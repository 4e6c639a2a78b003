"""Whole engines in this process, with a proposer that tries to change their tokens."""

import asyncio
import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from epd.engine import build
from epd.models.registry import open_model
from epd.plan import Plan, Sampling, Ticket, text_positions
from epd.roles import Roles
from epd.settings import Compute, EngineSettings
from epd.telemetry.counters import Counters
from tests.support import families
from tests.support.speculating import Adversary, eagerly

FAMILIES = ("llama3", "qwen3_moe", "opt", "qwen2_vl", "qwen3_5", "gemma4")
"""Dense, experts, learnt positions, M-RoPE, recurrent layers, and sliding ones."""

SAMPLINGS = [
    Sampling(40, logprobs=3),
    Sampling(45, 1.0, top_k=20, top_p=0.9, min_p=0.01, logprobs=0),
    Sampling(50, 0.3, presence_penalty=0.7, frequency_penalty=0.4, logit_bias={30: 9, 31: 9}),
    Sampling(33, 0.7, repetition_penalty=1.6, logprobs=2),
    Sampling(60, 1.0, stop_token_ids=(9,), logit_bias={9: 50}, min_tokens=21),
    Sampling(60, 2.0, stop_token_ids=tuple(range(100, 108))),
    Sampling(999, 1.0),  # which ends with the context
    Sampling(37, 1.0, logprobs=1, grammar="thirds", stop_token_ids=(0,)),
]
FULL, MAX_LEN = 6, 96


class Thirds:
    """A constraint. After an even token, a third of the vocabulary may come, by the position."""

    def __init__(self, vocabulary):
        self._tokens = np.arange(vocabulary)

    def allowed(self, tokens, start):
        if tokens[-1] % 2:
            return None
        return np.packbits(self._tokens % 3 == len(tokens) % 3, bitorder="little")

    def look_ahead(self, tokens, start, guess, most):
        guess = guess[:most]
        return guess, tuple(
            self.allowed([*tokens, *guess[: n + 1]], start) for n in range(len(guess))
        )


@contextlib.asynccontextmanager
async def running(model, device, proposer=None, **flags):
    settings = EngineSettings(speculation=proposer is not None, kv_cache_memory_bytes=1 << 26)
    compute = Compute(engine=replace(settings, **flags))
    with mock.patch.object(build, "Repeats", lambda: proposer), eagerly():
        what = model, Roles.LANGUAGE, MAX_LEN, compute, device, Counters()
        engine = build.build_engine(*what, on_indexed=id, on_evicted=id)
        async with asyncio.TaskGroup() as tasks:
            loop = tasks.create_task(engine.run())
            yield engine
            loop.cancel()


async def answer(engine, number, before=(), sampling=None):
    """The samples of one of `SAMPLINGS`, after those that an earlier attempt has made."""
    language, sampling = engine.model.language, sampling or replace(SAMPLINGS[number], seed=number)
    tokens = tuple(range(20 + number, 30 + 4 * number))
    # Positions fall behind the tokens' indexes after a picture.
    positions = np.maximum(text_positions(len(tokens), language.position_axes) - 3, 0)
    plan = Plan(next(iter(engine._served)), "", tokens, positions)
    plan = plan.extended([sample.token for sample in before])
    async with engine.reserve(Ticket(str(number)), plan, sampling, len(before)) as reservation:
        sequence = reservation.sequence
        engine.generate(sequence, Thirds(language.vocab_size) if sampling.grammar else None)
        await reservation.until(lambda: sequence.ended)
        assert sequence.error is None
        return [*before, *sequence.samples]


def all_at_once(engine):
    return asyncio.gather(*(answer(engine, number) for number in range(len(SAMPLINGS))))


async def one_token_more(engine, answers):
    """Of each answer that leaves room for it, which then reads all that the answer has cached."""
    more = Sampling(999, logprobs=3, stop_token_ids=tuple(range(engine.model.language.vocab_size)))
    return [await answer(engine, n, each, more) for n, each in enumerate(answers) if n != FULL]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory, cpu):
    """Its model, its answers without speculation, and what follows a sequence in those."""
    model = open_model(str(families.MAKERS[request.param](tmp_path_factory.mktemp("model"))))

    async def plainly():
        async with running(model, cpu, enable_prefix_caching=False) as engine:
            answers = await all_at_once(engine)
            return answers, await one_token_more(engine, answers)

    expected, longer = asyncio.run(plainly())

    def future(sequence):
        return [sample.token for sample in expected[sequence.sampling.seed][sequence.output_len :]]

    return model, expected, longer, future


@pytest.mark.parametrize(
    "flags", [{}, {"async_scheduling": True, "max_num_seqs": 3}], ids=["in turn", "two in flight"]
)
async def test_no_proposal_changes_a_bit_of_a_reply_or_of_the_cache(family, cpu, flags):
    model, expected, longer, future = family
    async with running(model, cpu, adversary := Adversary(future), **flags) as engine:
        assert await all_at_once(engine) == expected
        computed = engine.counters.computed_tokens
        assert await one_token_more(engine, expected) == longer
        assert engine.counters.computed_tokens - computed <= 2 * len(longer)
        for number, samples in enumerate(expected):  # as after a failover
            assert await answer(engine, number, samples[: len(samples) // 4]) == samples

    counters, pool = engine.counters, engine.scheduler.cache.pool
    assert 100 < counters.accepted_tokens < counters.proposed_tokens - 100
    assert (pool.free, adversary.held) == (pool.size, set())
