"""A worker that Compose or the chart starts has no `epd serve` to shorten its context for it."""

from epd import host
from epd.memory import Footprint
from epd.models.registry import open_model
from epd.roles import Roles
from epd.settings import Compute
from tests.support import checkpoints, stubs
from tests.support.client import eventually
from tests.support.requests import completion

LONGEST, FITTING = 65536, 16384


def test_workers_shorten_a_context_that_does_not_fit_unless_it_was_asked_for(new_fleet, tmp_path):
    wide = {"num_attention_heads": 18, "num_key_value_heads": 18, "head_dim": 128}
    folder = checkpoints.llama(tmp_path, max_position_embeddings=LONGEST, **wide)
    footprint = Footprint.estimate(open_model(str(folder)), Compute(), on_gpu=False)
    share = (footprint.total_bytes(Roles.DECODE, 2 * FITTING) - (1 << 20)) / host.memory_bytes()
    fleet = new_fleet("p/d", folder, gpu_memory_utilization=share)
    assert [worker["max_model_len"] for worker in fleet.workers()] == [FITTING] * 2
    assert fleet.http.get("/v1/models").json()["data"][0]["max_model_len"] == FITTING
    assert f"Using --max-model-len {FITTING}: with a context of {LONGEST}" in fleet.one("d").log()
    assert f"runs decode on cpu, with a context of {FITTING}" in fleet.one("d").log()

    body = completion([30] * 100)
    fitted = fleet.cold(body)
    fleet.one("d").kill()
    assert stubs.describe(fleet.add("d", max_model_len=200)).max_model_len == 200
    assert fleet.cold(body).bits == fitted.bits

    insisting = fleet.start("d", max_model_len=LONGEST)
    eventually(lambda: insisting.exit_code == 1, timeout_s=120)
    assert "lower --max-model-len" in insisting.log()
