import pytest

from epd.errors import InvalidRequest
from epd.memory import EmbeddingBudget, Footprint
from epd.models.registry import open_model
from epd.roles import Roles
from epd.settings import Compute, EmbeddingSettings, EngineSettings

GIB = 1 << 30
LONGEST_PROMPT_BYTES = 262_144 * 4 * 4096 * 4  # Qwen3-VL-8B's: 16 GiB


def test_a_long_context_does_not_grow_the_default_embedding_cache_past_two_gibibytes():
    budget = EmbeddingBudget.of(None, LONGEST_PROMPT_BYTES)
    assert budget.capacity_bytes == 2 * GIB
    assert budget.charge(GIB, "media") == GIB
    assert budget.charge(LONGEST_PROMPT_BYTES, "media") == 2 * GIB  # served, with none beside it
    assert EmbeddingBudget.of(None, 1000).capacity_bytes == 256 << 20


def test_a_given_embedding_cache_is_a_limit():
    budget = EmbeddingBudget.of(8 * GIB, LONGEST_PROMPT_BYTES)
    assert budget.charge(8 * GIB, "media") == 8 * GIB
    with pytest.raises(InvalidRequest, match=r"media needs \d+ bytes.*--embedding-cache-bytes"):
        budget.charge(8 * GIB + 1, "media")


@pytest.mark.parametrize(("roles", "caches"), [("e", 1), ("p", 1), ("d", 0), ("epd", 2)])
def test_the_estimate_counts_each_embedding_cache_on_a_host_and_none_on_a_card(
    tiny_vlm, roles, caches
):
    def total(cache_bytes, on_gpu):
        compute = Compute(embeddings=EmbeddingSettings(cache_bytes))
        footprint = Footprint.estimate(open_model(str(tiny_vlm)), compute, on_gpu=on_gpu)
        return footprint.total_bytes(Roles.from_initials(roles), 2048)

    assert total(1 + GIB, False) - total(1, False) == caches * GIB
    assert total(None, False) == total(256 << 20, False)
    assert total(1 + GIB, True) == total(1, True)


@pytest.mark.parametrize(("roles", "ranks", "caches"), [("e", 1, 0), ("pd", 1, 1), ("d", 2, 1)])
def test_the_estimate_counts_one_kv_host_cache_for_a_worker_with_a_pool(
    tiny_vlm, roles, ranks, caches
):
    def total(cache_bytes, on_gpu):
        compute = Compute(engine=EngineSettings(kv_host_cache_bytes=cache_bytes))
        footprint = Footprint.estimate(open_model(str(tiny_vlm)), compute, on_gpu=on_gpu)
        return footprint.device_bytes(Roles.from_initials(roles), 2048, ranks)

    assert total(GIB, False) - total(0, False) == caches * GIB
    assert total(GIB, True) == total(0, True)
