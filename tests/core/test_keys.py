from dataclasses import replace

import numpy as np
import pytest

from epd import keys, wire
from epd.plan import Plan, Span, Unit, text_positions

UNIT, OTHER_UNIT = Unit(b"a" * 32, 10), Unit(b"b" * 32, 10)
SPAN = Span(20, 10, (UNIT,))
PLAN = Plan(b"fingerprint", "", tuple(range(50)), text_positions(50), (SPAN,))


def all_keys(plan):
    prefixes = keys.PrefixKeys(plan, plan.tokens, 16)
    return [prefixes.at(length) for length in range(1, len(plan.tokens) + 1)]


def shifted_from(index):
    positions = text_positions(50)
    positions[index:] -= 1
    return positions


@pytest.mark.parametrize(
    ("change", "first_changed_token"),
    [
        ({"fingerprint": b"another"}, 0),
        ({"cache_salt": "salt"}, 0),
        ({"tokens": (*range(17), 99, *range(18, 50))}, 17),
        ({"positions": shifted_from(33)}, 33),
        ({"spans": ()}, 20),
        ({"spans": (replace(SPAN, units=(OTHER_UNIT,)),)}, 20),
        ({"spans": (replace(SPAN, units=(UNIT, OTHER_UNIT)),)}, 20),
        ({"spans": (replace(SPAN, recipe=(1,)),)}, 20),
        ({"spans": (replace(SPAN, start=21),)}, 20),
        ({"spans": (replace(SPAN, length=9),)}, 20),
    ],
)
def test_a_change_renames_exactly_the_prefixes_that_hold_it(change, first_changed_token):
    same = [a == b for a, b in zip(all_keys(PLAN), all_keys(replace(PLAN, **change)), strict=True)]
    assert same == [index < first_changed_token for index in range(50)]


def test_generated_tokens_have_the_keys_that_they_have_in_a_resumed_plan():
    positions = np.stack([shifted_from(25)[:, 0], np.minimum(np.arange(50), 30)], axis=1)
    plan = replace(PLAN, positions=positions.astype(np.int32))
    resumed = wire.plan_from_proto(wire.plan_to_proto(plan.extended(range(40))), axes=2)
    growing = keys.PrefixKeys(plan, [*plan.tokens, *range(40)], 16)
    assert [growing.at(length) for length in range(1, 91)] == all_keys(resumed)
    assert resumed.positions[50].tolist() == [49, 49]


def test_fields_cannot_run_into_each_other():
    assert keys.digest("k", "ab", "c") != keys.digest("k", "a", "bc") != keys.digest("ka", "bc")
    pixels = memoryview(bytes(40 * 160 * 3))
    shapes = [(1, 40, 160, 3), (1, 160, 40, 3)]
    assert len({keys.unit_key(b"f", "", shape, pixels) for shape in shapes}) == 2


def test_a_lookup_grows_with_the_logarithm_of_the_prompt_and_finds_most_of_any_prefix():
    tokens = 128_000
    lengths = keys.lookup_lengths(Plan(b"", "", (0,) * tokens, text_positions(tokens)), 16)
    assert len(lengths) < 140
    for shared in range(16, tokens, 16 * 37):
        assert max(length for length in lengths if length <= shared) > 0.88 * shared
