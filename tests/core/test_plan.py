import itertools

import numpy as np
import pytest

from epd.errors import InvalidRequest
from epd.plan import Plan, Span, Ticket, Unit


@pytest.mark.parametrize(
    ("tokens", "positions", "longest", "problem"),
    [
        ((1, 7, 7, 7, 2), (0, 1, 2, 3, 4), 2, "at most 2 tokens"),
        ((1, 7, 7, 8, 2), (0, 1, 2, 3, 4), 3, "repeats one token"),
        ((1, 7, 7, 7, 2), (0, 1, 2, 2, 3), 3, "positions in a row"),
    ],
)
def test_a_two_way_span_must_follow_from_its_first_token(tokens, positions, longest, problem):
    span = Span(1, 3, (Unit(b"unit", 3),))
    plan = Plan(b"", "", tokens, np.array(positions, np.int32)[:, None], (span,))
    with pytest.raises(InvalidRequest, match=problem):
        plan.check_two_way_spans(longest)


def test_waiting_makes_up_for_any_priority():
    def rank(priority, arrival_s):
        return Ticket("", priority, arrival_s * 10**9, priority_step_s=10).rank

    assert rank(0, 34) < rank(10, 0) < rank(0, 35)
    assert rank(-(2**63), 1259) < rank(2**63 - 1, 0) < rank(-(2**63), 1261)
    priorities = [-1000, -2, -1, 0, 1, 2, 100, 101]
    assert all(rank(a, 0) < rank(b, 0) for a, b in itertools.pairwise(priorities))


def test_without_a_step_priority_is_strict():
    assert Ticket("", 0, 10**18).rank < Ticket("", 1, 0).rank


def test_the_choices_of_a_request_go_in_their_order():
    assert Ticket("a.9.0").rank < Ticket("a.10.0").rank
