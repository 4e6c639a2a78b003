"""The sampler, on logits that a test makes up."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epd.engine.sampler import Sampler
from epd.engine.step import NO_PENALTY, Chunk, History, NextToken
from epd.plan import Sampling

VOCABULARY = 40


def chunk(position=0, last=0, mask=None, row=NO_PENALTY, history=None, **options):
    request = NextToken(Sampling(max_tokens=99, **options), position, mask, row, history)
    return Chunk(0, (last,), None, None, (), request)


def logits_of(seed, rows=1):
    return torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(seed))


def descending():
    return -torch.arange(VOCABULARY, dtype=torch.float32)[None]


@pytest.fixture
def sampler(cpu):
    return Sampler(4, VOCABULARY, cpu)


def test_bias_min_tokens_and_a_mask_each_change_the_choice(sampler):
    def token(**options):
        return sampler(descending(), [chunk(**options)])[0].token

    assert token() == 0
    assert token(logit_bias={7: 7.5}) == 7
    ending = {"min_tokens": 2, "stop_token_ids": (0, 1)}
    assert [token(position=position, **ending) for position in (1, 2)] == [2, 0]
    mask = np.packbits(np.isin(np.arange(VOCABULARY), [1, 11]), bitorder="little")
    assert token(mask=mask, **ending) == 1  # the grammar may have ended
    assert token(mask=mask, logit_bias={0: 100, 1: -50}) == 11


def test_logprobs_are_of_the_logits_as_they_came(sampler):
    logits, history = logits_of(0, 2), History((1, 2), (3,))
    changed = chunk(row=0, history=history, logit_bias={3: 50}, presence_penalty=2, logprobs=3)
    sample, plain = sampler(logits, [changed, chunk()])
    expected = logits[0].log_softmax(0)
    assert (sample.token, sample.logprob) == (3, pytest.approx(expected[3].item()))
    assert [token for token, _ in sample.top_logprobs] == expected.topk(3).indices.tolist()
    assert (plain.logprob, plain.top_logprobs) == (None, ())


def test_noise_follows_from_the_seed_the_choice_and_the_position_in_any_batch(sampler):
    cases = [
        chunk(position, temperature=5, seed=seed, choice=choice)
        for seed in (1, 2)
        for choice in (0, 1)
        for position in range(6)
    ]
    logits = logits_of(0).repeat(len(cases), 1)
    together = [sample.token for sample in sampler(logits, cases)]
    assert together == [sampler(logits[:1], [case])[0].token for case in cases]
    assert len({tuple(together[start : start + 6]) for start in range(0, 24, 6)}) == 4


@settings(max_examples=30)
@given(
    prompt=st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=20),
    output=st.lists(st.integers(0, 5), min_size=1, max_size=20),
    repeats=st.integers(1, 2),
)
def test_counts_kept_token_by_token_are_those_of_a_sequence_that_resumes(
    cpu, prompt, output, repeats
):
    """Also if each step runs twice, as after a failure, in a row that another has used."""
    penalties, logits = Sampler(2, VOCABULARY, cpu).penalties, logits_of(1)
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.2}

    def apply(*arguments, **fields):
        step = chunk(*arguments, **fields, **options)
        return penalties.apply(logits, [step], [step.next_token])

    apply(30, row=0, history=History((7,), (8,) * 30))
    apply(0, row=0, history=History(tuple(prompt), ()))
    for position, token in enumerate(output, start=1):
        for _ in range(repeats):
            stepwise = apply(position, token, row=0)
    assert torch.equal(stepwise, apply(len(output), row=1, history=History(prompt, output)))

    expected = logits[0].clone()
    for token in {*prompt, *output}:
        expected[token] *= 1 / 1.3 if expected[token] > 0 else 1.3
        expected[token] -= 0.7 * output.count(token) - 0.2 * (token in output)
    torch.testing.assert_close(stepwise[0], expected)


def test_what_a_penalised_step_uploads_does_not_grow_with_the_context(cpu, monkeypatch):
    def uploaded_bytes(context):
        sampler, sizes = Sampler(1, VOCABULARY, cpu), []
        history = History(tuple(n % VOCABULARY for n in range(context)), ())
        sampler(logits_of(0), [chunk(row=0, history=history, frequency_penalty=1)])
        monkeypatch.setattr(cpu, "upload", lambda tensor: sizes.append(tensor.nbytes) or tensor)
        sampler(logits_of(0), [chunk(1, row=0, frequency_penalty=1)])
        return sum(sizes)

    assert uploaded_bytes(3) == uploaded_bytes(8000) == 8
