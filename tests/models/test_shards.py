"""How rows and heads are dealt to ranks, and that a rank's rows have the whole layer's bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from epd.errors import StartupError
from epd.models.networks.matrices import read_matrix
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd.models.shards import Shard
from epd_kernels.quantization import widen
from tests.support.quantised import FORMATS


def held(split):
    return [[index for run in runs for index in run] for runs in split.by_rank]


@given(st.integers(1, 5000), st.integers(1, 9))
def test_rows_are_dealt_once_each_in_order_and_evenly(total, size):
    parts = held(Shard(0, size).rows(total))
    if total < size:
        assert parts == [list(range(total))] * size
    else:
        assert [row for part in parts for row in part] == list(range(total))
        assert 0 < min(map(len, parts)) <= max(map(len, parts)) <= 1.15 * total / size + 1


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_each_head_is_on_one_rank_with_its_key_head(key_heads, group, data):
    size = data.draw(st.integers(1, key_heads * group))
    queries, keys = map(held, Shard(0, size).heads(key_heads * group, key_heads))
    assert [head for part in queries for head in part] == list(range(key_heads * group))
    for own, own_keys in zip(queries, keys, strict=True):
        # This is how a kernel finds a head's key head, among those that it is given.
        found = [own_keys[i // (len(own) // len(own_keys))] for i in range(len(own))]
        assert found == [head // group for head in own] != []
    assert sum(map(len, keys)) == max(size, key_heads)


def test_a_size_beyond_the_heads_is_refused_with_those_that_work(folder_of):
    language = open_model(str(folder_of("qwen3_5"))).language
    language.check_ranks(4)
    with pytest.raises(StartupError, match=r"size of 5 cannot work.* from 1 to 4"):
        language.check_ranks(5)


@pytest.mark.parametrize("form", FORMATS)
def test_a_cut_may_go_through_any_formats_blocks_and_words(form, tmp_path):
    tensors, _ = FORMATS[form].write(torch.randn(203, 328).bfloat16())
    save_file(
        {f"w.{part}": x.contiguous() for part, x in tensors.items()}, tmp_path / "w.safetensors"
    )
    weights = Weights([tmp_path / "w.safetensors"])
    whole = widen(read_matrix(weights, "w.weight", 203, (328,)).weight)
    for shard in (Shard(rank, 3) for rank in range(3)):
        rows = shard.rows(100).then(shard.rows(103))
        own = widen(read_matrix(weights, "w.weight", rows, (328,)).weight)
        assert torch.equal(own, whole[held(rows)[shard.rank]])
