"""Real workers serve published models on a simulated card: order, shapes and memory, no values."""

import asyncio
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from epd.engine.step_buffers import StepBuffers
from epd.errors import InvalidRequest, StartupError
from epd.keys import fingerprint_digest
from epd.memory import GPU_CONTEXT_BYTES
from epd.models.networks.decoder import Decoder
from epd.models.registry import open_model
from epd.plan import Plan, Sampling, Span, Ticket, Unit, text_positions
from epd.scoring import Scoring
from epd.settings import Compute, EngineSettings
from epd_encoder.encoder import Job
from tests.dry_run.card import CONTEXT_BYTES, H100, RTX_4090, CardFault
from tests.dry_run.stand_ins import simulated
from tests.dry_run.workers import placed, started
from tests.support.speculating import eagerly

SAMPLED = Sampling(max_tokens=12, temperature=0.7, top_p=0.9, repetition_penalty=1.05, logprobs=2)
FEW_STREAMS = Compute(engine=EngineSettings(max_num_seqs=4, max_num_batched_tokens=32))

_numbers = itertools.count(1)


async def encode(encoder, vision, shape):
    job = Job(Ticket(), next(_numbers).to_bytes(32), vision.patches(shape), 1, 1)

    async def pixels():
        return torch.zeros(shape, dtype=torch.uint8)

    async with encoder.pinned(job, pixels):
        return encoder.cache.find(job.key)


async def generate(engine, length, sampling=SAMPLED, picture=None, grammar=None):
    """The card's answers are all 0, so any other token was read before it had come."""
    number, spans = next(_numbers), ()
    if picture is not None:
        spans = (Span(1, len(picture), (Unit(number.to_bytes(32), len(picture)),)),)
    positions = text_positions(length, engine.model.language.position_axes)
    plan = Plan(fingerprint_digest(engine.fingerprint), "", (number,) * length, positions, spans)
    async with engine.reserve(Ticket(str(number), arrival_ns=number), plan, sampling) as held:
        sequence = held.sequence
        sequence.embeddings[number.to_bytes(32)] = picture
        engine.generate(sequence, grammar)
        await held.until(lambda: len(sequence.samples) == sampling.max_tokens)
        assert [sample.token for sample in sequence.samples] == [0] * sampling.max_tokens


async def score(engine, length):
    number, axes = next(_numbers), engine.model.language.position_axes
    tokens, positions = (number,) * length, text_positions(length, axes)
    plan = Plan(fingerprint_digest(engine.fingerprint), "", tokens, positions)
    ticket = Ticket(str(number), arrival_ns=number)
    async with engine.reserve(ticket, plan, scoring=Scoring(1, 2)) as held:
        engine.allow(held.sequence, length)
        await held.until(lambda: held.sequence.computed == length - 1)
        top_tokens = np.concatenate([scores.top_tokens for scores in held.sequence.scores])
        assert top_tokens.tolist() == [[0, 0]] * (length - 1)


class Steps:
    """What an engine and its card do from now on."""

    def __init__(self, card, engine):
        self._card, self._counters = card, engine.counters
        self._before = engine.counters.steps, card.replays, len(card.waits)

    @property
    def count(self):
        return self._counters.steps - self._before[0]

    @property
    def replayed(self):
        return self._card.replays - self._before[1]

    @property
    def waits(self):
        return [w for w in self._card.waits[self._before[2] :] if "encoder" not in w.thread]


async def assert_serves(card, worker, vision):
    engine, picture = worker.engine, None
    await generate(engine, 5, replace(SAMPLED, max_tokens=1))  # its thread waits once, to start
    if vision:
        picture = await encode(worker.encoder, vision, vision.sample_shape())

    # The host launches a second step while the card has not finished the first.
    steps = Steps(card, engine)
    with card.stalled():
        stream = asyncio.create_task(generate(engine, 30, replace(SAMPLED, max_tokens=40)))
        while steps.replayed < 2 and not stream.done():
            await asyncio.sleep(0.01)
        assert (steps.replayed, steps.count) == (2, 0)

    # Short prompts, one with a picture and one to be scored, join that stream, all in graphs.
    greedy = Sampling(max_tokens=3, logit_bias={5: 1.0})
    joining = generate(engine, 300, picture=picture), generate(engine, 9, greedy)
    await asyncio.gather(stream, *joining, score(engine, 70))
    # The stream repeats itself, so its proposals are right.
    assert steps.replayed == steps.count >= 40 - engine.counters.accepted_tokens
    assert engine.counters.accepted_tokens > 0
    assert engine.counters.largest_step_sequences > 1

    # The most that can run at once: the largest picture, the longest prompt, and every stream.
    limits = engine.scheduler.limits
    longest = min(limits.max_model_len - 20, 300 + 2 * limits.max_num_batched_tokens)
    costly = replace(SAMPLED, max_tokens=4, logit_bias={5: 1.0})
    anything = np.full(engine.model.language.vocab_size // 8, 255, np.uint8)
    grammar = SimpleNamespace(
        allowed=lambda tokens, start: anything,
        look_ahead=lambda tokens, start, guess, most: (guess, (anything,) * len(guess)),
    )
    load = [generate(engine, 3, costly, grammar=grammar) for _ in range(limits.max_num_seqs - 1)]
    load += [generate(engine, longest, picture=picture)]
    if vision:
        load += [encode(worker.encoder, vision, vision.largest_shape(limits.max_model_len))]
    await asyncio.gather(*load)
    await score(engine, longest)
    # As many rows as a step may sample, of which most are proposed.
    lasting, streams = replace(costly, max_tokens=40), limits.most_sampled_rows // 16
    await asyncio.gather(*(generate(engine, 3, lasting, grammar=grammar) for _ in range(streams)))
    assert (steps.replayed < steps.count) == (limits.max_num_batched_tokens > 1024)
    assert engine.counters.largest_step_sequences >= limits.max_num_seqs - 1
    assert not card.allocator.refusals

    # Launching never waits: the only wait is the one for a step's result.
    assert {wait.cause for wait in steps.waits} == {"Event.synchronize"}
    assert len(steps.waits) <= steps.count


@pytest.mark.parametrize(
    ("name", "kind", "compute", "least_len"),
    [
        ("Qwen2.5-VL-7B", RTX_4090, Compute(), 16384),
        ("Qwen2.5-VL-7B", H100, Compute(), 128_000),
        ("Qwen3-VL-30B-A3B", H100, FEW_STREAMS, 65536),
        ("Qwen3-32B-AWQ", RTX_4090, FEW_STREAMS, 4096),
    ],
    ids=["7B on 24 GB", "7B on 80 GB", "30B experts on 80 GB", "32B in 4 bits on 24 GB"],
)
async def test_what_epd_serve_picks_starts_and_serves_within_its_share(
    model_of, name, kind, compute, least_len
):
    model = model_of(name)
    placement = placed(model, kind, compute)
    (assignment,) = placement.workers
    assert placement.max_len >= least_len
    assert assignment.memory_share == pytest.approx(0.9)
    with simulated(kind) as card, eagerly():
        async with started(model, assignment.roles.initials, placement.max_len, compute) as worker:
            card.taken_by_others = 0.1 * kind.total_memory + GPU_CONTEXT_BYTES - CONTEXT_BYTES
            await assert_serves(card, worker, model.vision)


async def test_an_encoder_refuses_a_picture_that_it_keeps_no_memory_for(model_of):
    model = model_of("Qwen2.5-VL-7B")
    with simulated(RTX_4090) as card:
        async with started(model, "e") as worker:
            kept = card.allocator.peak_reserved
            # The checkpoint's max_pixels, which is twice --max-batched-patches.
            assert len(await encode(worker.encoder, model.vision, (1, 3584, 3584, 3))) == 16384
            assert card.allocator.peak_reserved <= kept
            with pytest.raises(InvalidRequest, match=r"102400 patches.*--max-batched-patches"):
                await encode(worker.encoder, model.vision, (1, 4480, 4480, 3))


async def test_a_model_that_a_card_cannot_hold_is_refused_with_the_remedy(model_of):
    model = model_of("Qwen3-VL-30B-A3B")
    with pytest.raises(StartupError, match=r"weights alone take 56\.87 GiB.*--quantization"):
        placed(model, RTX_4090, Compute())
    with simulated(RTX_4090) as card, pytest.raises(StartupError, match="--quantization"):
        card.taken_by_others = 20 << 30  # so that it fills up sooner
        async with started(model, "d"):
            pass


def waiting_for_a_token(forward):
    return lambda decoder, inputs: (inputs.tokens[0].item(), forward(decoder, inputs))[1]


def moving_the_inputs(fill):
    def moved(buffers, step, *rest):
        if len(step):  # and not while capturing
            buffers._device = buffers._device.clone()
        return fill(buffers, step, *rest)

    return moved


@pytest.mark.parametrize(
    ("owner", "method", "mistake", "message"),
    [
        (Decoder, "forward", waiting_for_a_token, "makes the host wait during a graph's capture"),
        (StepBuffers, "fill", moving_the_inputs, "an input of a graph has changed its address"),
    ],
)
async def test_a_mistake_in_the_engine_fails_the_dry_run(
    tiny_llama, monkeypatch, owner, method, mistake, message
):
    monkeypatch.setattr(owner, method, mistake(getattr(owner, method)))
    with pytest.raises(CardFault, match=message), simulated(H100):
        async with started(open_model(str(tiny_llama)), "d"):
            pass
