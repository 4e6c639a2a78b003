"""The draft model as a proposer, on tiny models of each kind of layer."""

import random
from dataclasses import replace

import pytest

from epd.engine.loading import load_draft_runner
from epd.engine.sequence import Sequence
from epd.engine.speculation.drafter import Drafter
from epd.errors import StartupError
from epd.memory import Footprint
from epd.models.draft import SEQUENCES, Draft, with_fetched_draft
from epd.models.registry import open_model
from epd.plan import Plan, Sampling, Span, Ticket, Unit, text_positions
from epd.roles import Roles
from epd.settings import Compute, EngineSettings
from tests.core.engine.speculation.test_bits import SAMPLINGS, running
from tests.support import checkpoints, families

MAX_LEN = 400


def with_draft(folder, **flags):
    return Compute(engine=EngineSettings(speculative_model=str(folder), **flags))


def drafter_of(folder, device):
    return Drafter(load_draft_runner(Draft.of(with_draft(folder)), MAX_LEN, device), device)


def sequence_of(tokens, sampling=SAMPLINGS[0], spans=()):
    plan = Plan(b"", "", tuple(tokens), text_positions(len(tokens)), spans)
    return Sequence(Ticket(), plan, 16, sampling)


async def guess(drafter, sequence, most=5):
    """Once it has caught up."""
    for _ in range(4):
        await drafter.propose([sequence], 0)
    (only,) = await drafter.propose([sequence], most)
    return only and list(only.tokens)


async def answer(engine, sequence):
    positions = text_positions(len(sequence.tokens), engine.model.language.position_axes)
    plan = replace(sequence.plan, fingerprint=next(iter(engine._served)), positions=positions)
    async with engine.reserve(Ticket(), plan, sequence.sampling) as reservation:
        engine.generate(reservation.sequence, None)
        await reservation.until(lambda: reservation.sequence.ended)
        return [sample.token for sample in reservation.sequence.samples]


@pytest.mark.parametrize("name", ["llama3", "qwen2_vl", "qwen3_5", "gemma4"])
async def test_a_model_drafts_its_own_tokens_however_many_were_kept(name, tmp_path, cpu):
    folder = families.MAKERS[name](tmp_path)
    async with running(open_model(str(folder)), cpu) as engine:
        sequences = [sequence_of(range(20, 30 + 3 * n), SAMPLINGS[n]) for n in range(5)]
        left = {sequence: await answer(engine, sequence) for sequence in sequences}
    drafter, draw = drafter_of(folder, cpu), random.Random(0)
    while left:
        await drafter.propose(list(left), 0)
        for sequence, guessed in zip(list(left), await drafter.propose(list(left), 5), strict=True):
            coming, kept = left[sequence], draw.choice([1, 1, 2, 6, 20])
            assert list(guessed.tokens[: len(coming)]) == coming[:5]
            sequence.tokens += coming[:kept]
            del coming[:kept]
            if not coming:
                del left[sequence]


async def test_a_long_prompt_is_read_a_step_at_a_time_and_without_its_pictures(tiny_llama, cpu):
    drafter, text = drafter_of(tiny_llama, cpu), [20 + n % 97 for n in range(300)]
    plain = sequence_of(text)
    for is_read in (False, False, True):
        await drafter.propose([plain], 0)
        (guessed,) = await drafter.propose([plain], 5)
        assert bool(guessed) == is_read
    drafter.release(plain)

    spans = tuple(Span(start, 150, (Unit(bytes(32), 150),), ()) for start in (100, 448))
    pictured = [*text[:100], *[7] * 150, *text[100:298], *[7] * 150, *text[298:]]
    assert await guess(drafter, sequence_of(pictured, spans=spans)) == list(guessed.tokens)


async def test_a_sequence_gets_no_guess_until_there_is_room_for_it(tiny_llama, cpu):
    drafter = drafter_of(tiny_llama, cpu)
    first, second = sequence_of([30] * 250), sequence_of([31] * 250)
    assert await guess(drafter, sequence_of([30] * MAX_LEN)) is None
    assert await guess(drafter, first)
    assert await guess(drafter, second) is None
    drafter.release(first)
    assert await guess(drafter, second)
    drafter.release(second)

    guesses = await drafter.propose([sequence_of([30]) for _ in range(SEQUENCES + 1)], 2)
    assert [bool(each) for each in guesses] == [True] * SEQUENCES + [False]


async def test_tokens_that_only_the_served_model_has_do_no_harm(tiny_llama, cpu):
    sampling = Sampling(9, logit_bias={9000: 1}, stop_token_ids=(9000,), min_tokens=3)
    assert await guess(drafter_of(tiny_llama, cpu), sequence_of([30, 9000], sampling))


def test_a_draft_with_another_tokenizer_is_refused_with_the_cause(tiny_vlm, tiny_llama, tmp_path):
    served = open_model(str(tiny_vlm))
    with pytest.raises(StartupError, match=r"--speculative-model .*token 1 is '<\|im_end\|>' in"):
        with_fetched_draft(with_draft(tiny_llama), served, None)
    with pytest.raises(StartupError, match=r"--speculative-model .*config\.json"):
        with_fetched_draft(with_draft(tmp_path), served, None)
    unused = with_fetched_draft(with_draft(tiny_llama, speculation=False), served, None)
    assert Draft.of(unused) is None

    def add_token(description):
        added = description["added_tokens"]
        added.append(added[-1] | {"id": len(description["model"]["vocab"]), "content": "<more>"})

    checkpoints.edit_json(checkpoints.llama(tmp_path) / "tokenizer.json", add_token)
    assert Draft.of(with_fetched_draft(with_draft(tiny_llama), open_model(str(tmp_path)), None))


@pytest.mark.parametrize("name", ["llama3", "qwen3_5", "gemma4"])
def test_the_estimate_counts_its_weights_and_pool_where_a_worker_decodes(name, tmp_path, cpu):
    model = open_model(str(folder := families.MAKERS[name](tmp_path)))

    def added(roles, ranks=1, on_gpu=False):
        both = (
            Footprint.estimate(model, c, on_gpu=on_gpu) for c in (with_draft(folder), Compute())
        )
        with_it, without = (each.device_bytes(roles, MAX_LEN, ranks) for each in both)
        return with_it - without

    stores = load_draft_runner(Draft.of(with_draft(folder)), MAX_LEN, cpu).stores
    pool = sum(len(store.memory) for store in (stores.kv, stores.tail) if store)
    weights = Footprint.estimate(model, Compute(), on_gpu=False).language_bytes
    assert added(Roles.DECODE) == added(Roles.DECODE, ranks=2)
    assert added(Roles.DECODE) - weights == pytest.approx(pool, rel=0.05)
    assert added(Roles.DECODE, on_gpu=True) > added(Roles.DECODE)
    assert added(Roles.PREFILL) == added(Roles.PREFILL, on_gpu=True) == 0
