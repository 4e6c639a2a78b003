import functools

import pytest

from tests.support import families
from tests.support.oracle import Oracle


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A family's tiny checkpoint, by name. Tests must not change it."""
    return functools.cache(lambda name: families.MAKERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def oracle_of(folder_of):
    return functools.cache(lambda name: Oracle(folder_of(name)))
