import pytest

from epd.engine.memory import Memory, pool_blocks
from epd.errors import StartupError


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
    assert pool_blocks(memory, requested, block_bytes=10, least=20) == blocks


@pytest.mark.parametrize(("used", "requested"), [(900, None), (1200, None), (0, 199)])
def test_a_pool_that_cannot_hold_the_longest_sequence_is_refused(used, requested):
    with pytest.raises(StartupError, match="needs 200: lower --max-model-len"):
        pool_blocks(Memory(1000, used, 900), requested, block_bytes=10, least=20)
