import pytest

from tests.kernels import cut_cases
from tests.kernels.cpu.cases import kernels, variants


@pytest.fixture(params=range(1 + len(variants())))
def backend(request):
    return [kernels(), *variants()][request.param]


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("form", cut_cases.FORMATS)
def test_some_outputs_have_the_bits_that_they_have_among_all(backend, form, tokens):
    cut_cases.check_linear(backend, form, tokens)


@pytest.mark.parametrize("queries", [1, 7, 90])
def test_so_do_some_heads_of_attention_however_many_share_a_key(backend, queries):
    cut_cases.check_attention(backend, queries, context=1100)


def test_so_do_some_recurrent_heads_and_their_states(backend):
    cut_cases.check_recurrence(backend, tokens=40)
