import pytest

from epd.errors import StartupError
from epd.pool_size import Memory, PoolNeeds, PoolSize

DENSE = PoolNeeds(block_bytes=10, least_blocks=20)
HYBRID = PoolNeeds(
    10, 200, tail_block_bytes=100, least_tail_blocks=8, most_tail_blocks=72, most_tail_share=0.5
)


@pytest.mark.parametrize(
    ("memory", "requested", "blocks"),
    [
        (Memory(allowance=1000, used=400, free=900), None, 60),
        (Memory(allowance=1000, used=400, free=250), None, 25),  # another worker is on the card
        (Memory(allowance=1000, used=400, free=900, enough=300), None, 30),
        (Memory(allowance=1000, used=400, free=900, enough=100), None, 20),  # one sequence
        (Memory(allowance=1000, used=400, free=900), 205, 20),
    ],
)
def test_the_pool_takes_what_is_left(memory, requested, blocks):
    assert DENSE.fit(memory, requested) == PoolSize(blocks, tail_blocks=0)


@pytest.mark.parametrize(("used", "requested"), [(900, None), (1200, None), (0, 199)])
def test_a_pool_that_cannot_hold_the_longest_sequence_is_refused(used, requested):
    with pytest.raises(StartupError, match="needs 200: lower --max-model-len"):
        DENSE.fit(Memory(1000, used, 900), requested)


@pytest.mark.parametrize(
    ("free", "enough", "expected"),
    [
        (100_000, None, PoolSize(9280, 72)),  # two for each sequence, and the snapshots
        (10_000, None, PoolSize(500, 50)),  # half
        (3000, None, PoolSize(200, 10)),  # what the longest sequence leaves
        (100_000, 3000, PoolSize(300, 30)),
        (100_000, 100, PoolSize(200, 8)),
    ],
)
def test_states_take_their_share_of_the_pool(free, enough, expected):
    assert HYBRID.fit(Memory(10**6, 0, free, enough), None) == expected


def test_a_pool_without_room_for_a_few_states_is_refused():
    with pytest.raises(StartupError, match="needs 2800"):
        HYBRID.fit(Memory(10**6, 0, 10**6), 2799)
