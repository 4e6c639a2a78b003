"""Two releases exchange blocks during a rolling upgrade, so they must name them alike."""

from epd.keys import PrefixKeys
from epd.plan import Plan, Span, Unit, text_positions

IN_47E392E = "06f0872b15db00f676b29a4963ade549c3602c7f10c2d94f28a82638cfe46eaf"


def test_a_prefix_with_a_picture_has_the_key_that_it_had_in_the_release():
    tokens, span = tuple(range(40)), Span(10, 9, (Unit(b"unit", 9),), (2, 3))
    plan = Plan(b"fingerprint", "salt", tokens, text_positions(40, 3), (span,))
    assert PrefixKeys(plan, tokens, 16).at(37).hex() == IN_47E392E
