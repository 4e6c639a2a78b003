import math
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epd.role_policy import Peer, next_move
from epd.roles import Roles


def fleet(layout, encoder=0.0, prefill=0.0, decode=0.0):
    """A worker in capitals does not switch. Only the sums of the demands matter."""
    demand = {Roles.ENCODER: encoder, Roles.PREFILL: prefill, Roles.DECODE: decode}
    return [
        Peer(str(n), Roles.from_initials(kind.lower()), {} if n else demand, kind.islower())
        for n, kind in enumerate(layout.split("/"))
    ]


def settle(peers, roles=Roles.ALL):
    """Makes every move that is due, and returns them. `peers` is changed."""
    moves = []
    while move := next_move(peers, roles):
        before = peers[number := int(move.worker)]
        peers[number] = replace(before, accepting=move.accepting)
        assert before.switches
        assert all(any(role in peer.accepting for peer in peers) for role in before.accepting)
        moves.append(move)
        assert len(moves) <= 3 * len(peers), moves
    return moves


def layout_of(peers):
    kinds = (p.accepting.initials if p.switches else p.accepting.initials.upper() for p in peers)
    return "/".join(sorted(kinds, key=lambda kind: "epd".index(kind[0].lower())))


@pytest.mark.parametrize(
    ("before", "demand", "after"),
    [
        ("epd", {"encoder": 3}, "epd"),
        ("epd/epd", {}, "ep/d"),
        ("ep/d", {"decode": 3}, "ep/d"),
        ("epd/epd/epd", {}, "e/p/d"),
        ("/".join(["epd"] * 8), {}, "e/e/p/p/p/d/d/d"),
        # A worker has died.
        ("p/d", {}, "ep/d"),
        ("ep", {}, "epd"),
        ("p/p/d/d", {"prefill": 1.8, "decode": 1.5}, "e/p/p/d"),
        # It is back.
        ("ep/d/epd", {}, "e/p/d"),
        ("e/p/d/epd", {"encoder": 0.5, "decode": 0.2}, "e/e/p/d"),
        # The load has turned.
        ("e/p/d/d/d/d/d/d", {"encoder": 2.3, "prefill": 2.6, "decode": 0.4}, "e/e/e/p/p/p/p/d"),
        ("e/e/e/p/p/p/p/d", {"prefill": 0.6, "decode": 4.5}, "e/p/d/d/d/d/d/d"),
        # Nobody waits, nobody can be spared, or little would be won.
        ("e/p/p/p/d", {"encoder": 0.4}, "e/p/p/p/d"),
        ("e/p/p/d", {"encoder": 3, "prefill": 1.0}, "e/p/p/d"),
        ("e/p/p/d", {"encoder": 0.9, "prefill": 0.7}, "e/p/p/d"),
        # Workers with fixed roles count, and stay.
        ("E/D/D/epd", {}, "E/p/D/D"),
        ("E/P/D/d", {"encoder": 1.0}, "E/e/P/D"),
    ],
)
def test_workers_go_where_they_are_needed(before, demand, after):
    settle(peers := fleet(before, **demand))
    assert layout_of(peers) == after


def test_a_model_without_a_tower_has_two_roles():
    settle(peers := fleet("pd/pd/pd", prefill=1.5), Roles.LANGUAGE)
    assert layout_of(peers) == "p/p/d"


def test_a_worker_that_rests_moves_only_for_a_role_that_has_none():
    def resting(peers):
        return [replace(peer, resting=True) for peer in peers]

    assert next_move(resting(fleet("e/p/d/d", encoder=3)), Roles.ALL) is None
    assert next_move(resting(fleet("p/d/d")), Roles.ALL).accepting == Roles.ENCODER


@given(
    st.lists(st.sampled_from(["e", "p", "d", "ep", "ed", "pd", "epd"]), min_size=1, max_size=10),
    st.lists(st.sampled_from(["E", "P", "D", "EP", "PD", "EPD"]), max_size=3),
    st.tuples(*[st.floats(0, 12)] * 3),
)
def test_under_any_steady_load_the_moves_end_with_every_role_served(switching, fixed, demand):
    peers = fleet("/".join(switching + fixed), *demand)
    assert next_move(peers, Roles.ALL) == next_move(peers[::-1], Roles.ALL)
    settle(peers)
    assert all(any(role in peer.accepting for peer in peers) for role in Roles)
    if len(switching) >= 3:
        assert all(len(peer.accepting) == 1 for peer in peers if peer.switches)


@pytest.mark.parametrize("seed", range(20))
def test_a_load_that_wavers_by_a_tenth_moves_no_worker_back(seed):
    draw = random.Random(seed)
    shares = [draw.random() for _ in Roles]
    total = draw.uniform(3, 9)
    means = [total * share / math.fsum(shares) for share in shares]
    layout, moves = "e/e/p/p/p/d/d/d", []
    for _ in range(200):
        peers = fleet(layout, *(mean * draw.uniform(0.9, 1.1) for mean in means))
        before = [peer.accepting for peer in peers]
        settle(peers)
        moves += [(a, p.accepting) for a, p in zip(before, peers, strict=True) if a != p.accepting]
        layout = "/".join(peer.accepting.initials for peer in peers)
    assert not {left for left, _ in moves} & {taken for _, taken in moves}
