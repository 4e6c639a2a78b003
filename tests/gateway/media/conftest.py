from contextlib import AsyncExitStack

import pytest

from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.sources import MediaSources


@pytest.fixture
async def make_sources():
    async with AsyncExitStack() as stack:

        def make(**settings):
            sources = MediaSources(MediaSettings(**settings))
            stack.push_async_callback(sources.aclose)
            return sources

        yield make
