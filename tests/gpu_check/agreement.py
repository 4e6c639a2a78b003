"""Compares a server's logprobs with transformers', which computes in float32 on the CPU."""

import statistics
from dataclasses import dataclass

from tests.support.clips import body_of

_TOP = 5


@dataclass(frozen=True)
class Tolerance:
    """For the differences between the two sides' logprobs in one reply."""

    name: str
    median: float
    largest: float

    def admits(self, gaps):
        """Written so that a NaN is not admitted."""
        return all(gap <= self.largest for gap in gaps) and statistics.median(gaps) <= self.median


# Each is about twice the worst that the reference kernels give in that type, on any tiny model.
BFLOAT16 = Tolerance("bfloat16", median=0.07, largest=0.6)
# Rounding can tip a near tie between two experts, which moves one token's logprobs a long way.
BFLOAT16_EXPERTS = Tolerance("bfloat16 with experts", median=0.04, largest=3)
FLOAT16 = Tolerance("float16", median=0.01, largest=0.06)
FLOAT32 = Tolerance("float32", median=1e-4, largest=1e-3)


def question(parts, tokens):
    """A greedy request whose reply names its tokens by id."""
    options = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return body_of(parts, max_tokens=tokens, top_logprobs=_TOP, **options)


def ask(server, body):
    response = server.post(body)
    assert response.status_code == 200, response.text
    assert response.json()["usage"]["completion_tokens"] == body["max_tokens"], "it is cut short"
    return response.json()


def gaps_in_reply(oracle, parts, reply):
    """For each of the likeliest tokens at each place, how far its logprob is from transformers'.

    transformers is made to follow the server's answer, so that a near tie cannot part the two.
    """
    inputs, (choice,) = oracle.inputs(parts), reply["choices"]
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist(), "the prompts differ"
    gaps, expected = [], oracle.logprobs(inputs, choice["token_ids"])
    for entry, row in zip(choice["logprobs"]["content"], expected, strict=True):
        ranked = zip(entry["top_logprobs"], row.topk(_TOP).values.tolist(), strict=True)
        assert entry["logprob"] == entry["top_logprobs"][0]["logprob"], "the reply is not greedy"
        for top, of_that_rank in ranked:
            of_that_token = float(row[int(top["token"].removeprefix("token_id:"))])
            gaps.append(max(abs(top["logprob"] - x) for x in (of_that_token, of_that_rank)))
    return gaps


def check_agreement(bench, oracle, messages, replies, tolerance):
    """Each reply is judged alone, or right answers to texts would hide a wrong one to a picture."""
    gaps = [gaps_in_reply(oracle, *pair) for pair in zip(messages, replies, strict=True)]
    median, largest = max(map(statistics.median, gaps)), max(map(max, gaps))
    found = f"median {median:.2g} of {tolerance.median:g}, "
    found += f"largest {largest:.2g} of {tolerance.largest:g}"
    bench.check(
        f"within the {tolerance.name} tolerance of transformers",
        all(map(tolerance.admits, gaps)),
        found,
    )
