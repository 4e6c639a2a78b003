from contextlib import AsyncExitStack
from functools import partial

import pytest

from epd_gateway.budget import Account, MemoryBudget
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.sources import MediaSources


@pytest.fixture
def budget():
    return MemoryBudget(1 << 30)


@pytest.fixture
def account(budget):
    return Account(budget)


@pytest.fixture
async def make_sources(account):
    """They charge `account`, unless a call names another."""
    async with AsyncExitStack() as stack:

        def make(**settings):
            sources = MediaSources(MediaSettings(**settings))
            stack.push_async_callback(sources.aclose)
            sources.read = partial(sources.read, account=account)
            sources.read_video = partial(sources.read_video, account=account)
            return sources

        yield make
