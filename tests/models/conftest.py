import functools

import pytest

from tests.support import families, quantised
from tests.support.oracle import Oracle

MAKERS = families.MAKERS | quantised.MAKERS


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A family's or a format's tiny checkpoint, by name. Tests must not change it."""
    return functools.cache(lambda name: MAKERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def oracle_of(folder_of):
    def oracle(name):
        return Oracle(folder_of(name) / (quantised.TWIN if name in quantised.MAKERS else ""))

    return functools.cache(oracle)
