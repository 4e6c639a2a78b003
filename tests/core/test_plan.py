import numpy as np
import pytest

from epd.errors import InvalidRequest
from epd.plan import Plan, Span, Unit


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
