"""The `cpu` kernels give the release's tokens and logprobs. tests/real has the default model's."""

import json

import pytest

from tests.release import questions

FAMILIES = "idefics3 smolvlm qwen2_vl qwen2_5_vl qwen3_vl llava_onevision llama3 qwen2 qwen3"
CASES = {
    **{name: (name, questions.of_family(name), {}) for name in FAMILIES.split()},
    "int8": ("idefics3", questions.of_family("idefics3"), {"quantization": "int8"}),
    "sampling": ("idefics3", questions.of_sampling(), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_answers_are_the_releases(recorded, model_of, new_fleet, case):
    family, bodies, flags = CASES[case]
    topology = "ep/d" if "picture" in bodies else "p/d"
    fleet = new_fleet(topology, model_of(family), redis=False, **flags)
    expected = json.loads((recorded / "answers" / f"{case}.json").read_text())
    assert questions.answers(fleet, bodies) == expected
