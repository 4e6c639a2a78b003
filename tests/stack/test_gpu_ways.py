"""Workers on a CPU that step as those on a GPU do: two steps in flight, and all in graphs."""

import pytest

from epd.models.registry import open_model
from epd.pool_size import PoolNeeds
from tests.support import families
from tests.support.hooks import AsOnGpu, Poison
from tests.support.requests import chat, letters, picture
from tests.support.speculating import speculate_in_spells
from tests.support.stack import Fleet

FLAGS = {"max_model_len": 512, "max_num_batched_tokens": 40, "max_num_seqs": 6}
SAMPLED = {"temperature": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
STOPPING = {"stop_token_ids": list(range(40, 250, 9)), "min_tokens": 2, "max_tokens": 60}


def bodies():
    pattern = {"structured_outputs": {"regex": "[a-f]{9}"}, "ignore_eos": False, "max_tokens": 12}
    return [
        *(chat(letters(i, 50 * i + 1), seed=i, max_tokens=150, **SAMPLED) for i in range(4)),
        *(chat(letters(i, 9), picture(i, 64, 64), "?", max_tokens=30) for i in range(3)),
        *(chat(letters(i, 20), seed=i, **SAMPLED, **STOPPING) for i in range(4)),
        chat("One token", max_tokens=1),
        chat("A grammar", **pattern),
    ]


def harness():
    AsOnGpu()()
    Poison("raise")()
    speculate_in_spells()


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen3_5", "gemma4"])
def served(request, tmp_path_factory):
    """Media that feeds later layers, recurrent layers, and sliding ones with two-way spans."""
    folder = families.MAKERS[request.param](tmp_path_factory.mktemp(request.param))
    with Fleet(folder).with_workers("epd", enforce_eager=True, speculation=False, **FLAGS) as plain:
        expected = [plain.cold(body) for body in bodies()]
    assert "stop" in {reply.choices[0]["finish_reason"] for reply in expected[7:11]}
    return folder, [reply.bits for reply in expected]


@pytest.mark.parametrize("topology", ["epd", "e/p/d"])
def test_the_bits_are_those_of_one_eager_step_at_a_time(served, new_fleet, background, topology):
    """The split workers have the smallest pools that start, and a failing step harms no other."""
    folder, expected = served
    flags = FLAGS | {"async_scheduling": True, "enforce_eager": False}
    if topology == "e/p/d":
        needs = PoolNeeds.of(
            open_model(str(folder)).language, 4, 16, max_model_len=512, step_tokens=40
        )
        flags |= {"kv_cache_memory_bytes": needs.least_bytes, "max_local_prefill_tokens": 0}
    fleet = new_fleet(topology, folder, hooks=dict.fromkeys(("p", "d", "epd"), harness), **flags)
    for _ in ("cold", "warm"):
        replies = background(fleet.ask_together, bodies())
        fleet.refusal(chat(letters(0, 100), cache_salt="poison"), 500)
        assert [reply.bits for reply in replies.result()] == expected
    fleet.assert_drains()
    assert fleet.counters()["proposed_tokens"] > 0
    log = "".join(service.log() for service in fleet.services)
    assert AsOnGpu.LOOKED_AHEAD in log
    assert AsOnGpu.EAGER not in log
