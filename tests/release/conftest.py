import functools
import json
from pathlib import Path

import pytest

from tests.release import models


@pytest.fixture(scope="package")
def recorded():
    """The folder that `record.py` wrote at the release."""
    return Path(__file__).with_name("47e392e")


@pytest.fixture(scope="package")
def model_of(recorded, tmp_path_factory):
    @functools.cache
    def build(name):
        description = json.loads((recorded / "models" / f"{name}.json").read_text())
        return models.build(description, tmp_path_factory.mktemp(name))

    return build
