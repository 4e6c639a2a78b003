"""The sampler, on logits that a test makes up."""

import struct
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epd.engine.sampler import Sampler
from epd.engine.step import NO_DECODES, Decodes, FirstToken
from epd.keys import digest, noise_keys
from epd.plan import Sampling

VOCABULARY = 40


def first(output_len=0, mask=None, seat=0, history=(), **options):
    return FirstToken(Sampling(max_tokens=99, **options), seat, history, output_len, mask)


def samples(sampler, logits, *firsts):
    return list(sampler(logits, NO_DECODES, None, list(firsts)))


def decode(sampler, logits, seated, output_len):
    decodes = Decodes(np.array([seated.seat]), output_lens=np.array([output_len]))
    decodes = decodes._replace(samplings=[seated.sampling])
    return list(sampler(logits, decodes, sampler.latest_tokens(decodes), []))


def logits_of(seed, rows=1):
    return torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(seed))


def descending():
    return -torch.arange(VOCABULARY, dtype=torch.float32)[None]


@pytest.fixture
def sampler(cpu):
    return Sampler(4, VOCABULARY, cpu)


def test_bias_min_tokens_and_a_mask_each_change_the_choice(sampler):
    def token(**options):
        return samples(sampler, descending(), first(**options))[0].token

    assert token() == 0
    assert token(logit_bias={7: 7.5}) == 7
    ending = {"min_tokens": 2, "stop_token_ids": (0, 1)}
    assert [token(output_len=length, **ending) for length in (1, 2)] == [2, 0]
    mask = np.packbits(np.isin(np.arange(VOCABULARY), [1, 11]), bitorder="little")
    assert token(mask=mask, **ending) == 1  # the grammar may have ended
    assert token(mask=mask, logit_bias={0: 100, 1: -50}) == 11


def test_logprobs_are_of_the_logits_as_they_came(sampler):
    logits = logits_of(0, 2)
    changed = first(1, history=(1, 2, 3), logit_bias={3: 50}, presence_penalty=2, logprobs=3)
    sample, plain = samples(sampler, logits, changed, first(seat=1))
    expected = logits[0].log_softmax(0)
    assert (sample.token, sample.logprob) == (3, pytest.approx(expected[3].item()))
    assert [token for token, _ in sample.top_logprobs] == expected.topk(3).indices.tolist()
    assert (plain.logprob, plain.top_logprobs) == (None, ())


def test_noise_follows_from_the_seed_the_choice_and_the_position_in_any_batch(sampler):
    cases = [
        first(position, temperature=5, seed=seed, choice=choice)
        for seed in (1, 2)
        for choice in (0, 1)
        for position in range(6)
    ]
    logits = logits_of(0).repeat(len(cases), 1)
    together = [sample.token for sample in samples(sampler, logits, *cases)]
    assert together == [samples(sampler, logits[:1], case)[0].token for case in cases]
    assert len({tuple(together[start : start + 6]) for start in range(0, 24, 6)}) == 4


def test_a_noise_key_is_the_start_of_a_digest():
    key = digest("noise", struct.pack("<3Q", 2**64 - 1, 2, 3))
    assert noise_keys([Sampling(1, seed=2**64 - 1, choice=2)], [3]).tobytes() == key[:8]


@settings(max_examples=30)
@given(
    prompt=st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=20),
    output=st.lists(st.integers(0, 5), min_size=1, max_size=20),
    repeats=st.integers(1, 2),
)
def test_counts_kept_token_by_token_are_those_of_a_sequence_that_resumes(
    cpu, prompt, output, repeats
):
    """Also if each step runs twice, as after a failure, in a seat that another has used."""
    sampler, logits = Sampler(2, VOCABULARY, cpu), logits_of(1)
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.2}
    forcing = 1e4 * torch.eye(VOCABULARY)[output, None]
    samples(sampler, logits, first(30, history=(7, *[8] * 30), **options))
    samples(sampler, forcing[0], seated := first(history=tuple(prompt), **options))
    with patch.object(cpu.kernels, "sample", wraps=cpu.kernels.sample) as sample:
        for output_len, row in enumerate([*forcing[1:], logits], start=1):
            for _ in range(repeats):
                decode(sampler, row, seated, output_len)
        samples(sampler, logits, first(len(output), None, 1, (*prompt, *output), **options))
    stepwise, resumed = (call.args[0] for call in sample.call_args_list[-2:])
    assert torch.equal(stepwise, resumed)

    expected = logits[0].clone()
    for token in {*prompt, *output}:
        expected[token] *= 1 / 1.3 if expected[token] > 0 else 1.3
        expected[token] -= 0.7 * output.count(token) - 0.2 * (token in output)
    torch.testing.assert_close(stepwise[0], expected)


def test_what_a_penalised_step_uploads_does_not_grow_with_the_context(cpu, monkeypatch):
    def uploaded_bytes(context):
        sampler, sizes = Sampler(1, VOCABULARY, cpu), []
        seated = first(history=tuple(n % VOCABULARY for n in range(context)), frequency_penalty=1)
        samples(sampler, logits_of(0), seated)
        monkeypatch.setattr(cpu, "upload", lambda tensor: sizes.append(tensor.nbytes) or tensor)
        decode(sampler, logits_of(0), seated, 1)
        return sum(sizes)

    assert uploaded_bytes(3) == uploaded_bytes(8000) == 28
