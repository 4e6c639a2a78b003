"""Published weights are downloaded before a test's time limit starts: a slow hub is no hang."""

from pathlib import Path

import pytest

from epd.models.registry import open_model


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(func_only=True))


@pytest.fixture(scope="module", autouse=True)
def weights(request):
    """The folder of the model that the test's module names as `MODEL`."""
    return open_model(request.module.MODEL).checkpoint.folder
