"""Scoring on the device: the sampler's bits, from a few rows of logits at a time."""

import pickle

import numpy as np
import pytest
import torch

from epd.engine import scorer
from epd.engine.scorer import Scorer
from epd.engine.step import Chunk, Scored, Step
from epd.plan import Plan, Span, Unit, text_positions
from epd.scoring import Scoring, rows_at_a_time
from tests.core.engine.test_runner import NEXT, new_runner  # noqa: F401


def chunk(tokens, start, end, table, indexes=(), top=3, first_token=None):
    indexes = np.array(indexes, np.int32)
    scored = Scored(indexes, np.array(tokens, np.int32)[indexes], top) if len(indexes) else None
    positions, table = text_positions(end)[start:], np.array(table, np.int32)
    return Chunk(start, tuple(tokens[start:end]), positions, table, (), first_token, scored=scored)


def run(runner, *chunks):
    return list(runner.start(pickle.loads(pickle.dumps(Step(chunks=chunks))))())


def rows(scores):
    tops = map(zip, scores.top_tokens.tolist(), scores.top_logprobs.tolist())
    return list(zip(scores.logprobs.tolist(), map(tuple, tops), strict=True))


@pytest.mark.parametrize("graphs", [[], [48]])
@pytest.mark.parametrize("samples", [True, False])
def test_a_scored_token_has_the_bits_that_it_was_sampled_with(
    new_runner,  # noqa: F811
    monkeypatch,
    graphs,
    samples,
):
    tokens, expected, maker = [3, 4, 5], [], new_runner()
    while len(tokens) < 24:
        (sample,) = run(maker, chunk(tokens, 0, len(tokens), [0, 1], first_token=NEXT))
        tokens.append(sample.token)
        expected.append((sample.logprob, sample.top_logprobs))

    monkeypatch.setattr(scorer, "rows_at_a_time", lambda _: 4)
    runner = new_runner()
    if not samples:
        runner.sampler = None
    runner.capture_graphs([], graphs)
    other = chunk([9] * 7, 0, 7, [5], first_token=NEXT if samples else None)
    beside, first = run(runner, other, chunk(tokens, 0, 13, [3, 2], range(3, 14)))
    (second,) = run(runner, chunk(tokens, 13, 23, [3, 2], range(14, 24)))
    assert rows(first) + rows(second) == expected
    assert {*first.ranks, *second.ranks} == {1}
    assert (beside is not None) == samples


def test_logits_are_made_a_few_rows_at_a_time_and_a_tie_goes_to_the_lower_id(cpu):
    made = []

    def logits(rows):
        made.append(len(rows))
        return torch.tensor([1.0, 3.0, 1.0, 3.0, 0.0]).repeat(len(rows), 1)

    tokens = [0, 1, 2, 3, 4] * 200
    step = Step(chunks=(chunk(tokens, 0, 999, [0], range(5, 1000), top=5),))
    (scores,) = Scorer(5, cpu)(step, logits, [None])
    assert (sum(made), max(made)) == (995, rows_at_a_time(5))
    assert scores.ranks[:5].tolist() == [3, 1, 4, 2, 5]
    assert scores.top_tokens[0].tolist() == [1, 3, 0, 2, 4]
    assert rows_at_a_time(262_144) * 262_144 * 4 <= 32 << 20


def test_spans_are_not_scored_so_a_hit_may_reach_their_last_token():
    spans = tuple(Span(start, 3, (Unit(b"k", 3),)) for start in (2, 5))
    plan = Plan(b"", "", (7,) * 11, text_positions(11), spans)
    assert Scoring(1, 0).indexes(plan, 1, 11).tolist() == [1, 8, 9, 10]
    assert Scoring(9, 0).indexes(plan, 4, 10).tolist() == [9]
    assert [Scoring(start, 0).reusable_len(plan) for start in (1, 2, 6, 8, 9)] == [0, 7, 7, 7, 8]
