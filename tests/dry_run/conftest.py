import functools

import pytest

from tests.dry_run.workers import write_checkpoint
from tests.support import published


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """A published model by name, with all but the values of its weights."""
    folders = []

    @functools.cache
    def write(name):
        folders.append(tmp_path_factory.mktemp("published"))
        return write_checkpoint(published.MODELS[name], folders[-1])

    yield write
    for folder in folders:
        (folder / "model.safetensors").unlink()  # lest anything copy its gigabytes of zeros
