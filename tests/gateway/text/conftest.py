import pytest

from epd.models.registry import open_model
from epd_decode.grammar import Grammars
from epd_gateway.text.tokenizer import Tokenizer
from tests.support import thinkers


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return open_model(str(thinkers.thinker(tmp_path_factory.mktemp("thinker"))))


@pytest.fixture(scope="session")
def words(thinker):
    return Tokenizer(thinker.checkpoint)


@pytest.fixture(scope="session")
def grammars(thinker):
    return Grammars(thinker)
