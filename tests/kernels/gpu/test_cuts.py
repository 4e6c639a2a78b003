import pytest

from tests.kernels import cut_cases
from tests.kernels.gpu.rig import DTYPES, ON_CARD, backend

each_dtype = pytest.mark.parametrize("dtype", DTYPES if ON_CARD else DTYPES[:1], ids=str)


@each_dtype
@pytest.mark.parametrize("form", cut_cases.FORMATS)
def test_some_outputs_have_the_bits_that_they_have_among_all(dtype, form):
    cut_cases.check_linear(backend(dtype), form, tokens=300 if ON_CARD else 3)


@each_dtype
@pytest.mark.parametrize("queries", [1, 70])
def test_so_do_some_heads_of_attention_however_many_share_a_key(dtype, queries):
    cut_cases.check_attention(backend(dtype), queries, context=1100 if ON_CARD else 80)


@each_dtype
def test_so_do_some_recurrent_heads_and_their_states(dtype):
    cut_cases.check_recurrence(backend(dtype), tokens=70 if ON_CARD else 3)
