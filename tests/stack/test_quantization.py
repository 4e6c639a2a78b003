"""With `--quantization` or `--vision-quantization` it is another model, as exact with itself."""

import pytest

from epd.memory import Footprint
from epd.models.registry import open_model
from epd.settings import Compute, DeviceSettings
from tests.support.oracle import Oracle
from tests.support.requests import chat, completion, letters, picture
from tests.support.stack import Fleet

REQUESTS = [
    chat(picture(1), "Describe it."),
    chat(letters(1, 300), temperature=0.9, seed=3),
    *(completion(letters(seed, 1 + 40 * seed)) for seed in range(4)),
]


@pytest.fixture(scope="module")
def alone(tiny_vlm):
    flags = {"quantization": "int8", "enable_prefix_caching": False}
    with Fleet(tiny_vlm).with_workers("epd", **flags) as fleet:
        yield fleet


def test_the_bits_are_the_same_in_any_batch_chunk_and_topology(alone, new_fleet):
    references = [alone.ask(body).bits for body in REQUESTS]
    fleet = new_fleet(quantization="int8", threads=2, max_num_batched_tokens=7)
    for _ in ("cold", "warm"):
        assert [reply.bits for reply in fleet.ask_together(REQUESTS)] == references


def assert_is_transformers_with_rounded_weights(fleet, quantization):
    oracle, parts = Oracle(fleet.model), [picture(2), "Describe the image."]
    reply = fleet.ask(chat(*parts, max_tokens=32))
    with pytest.raises(AssertionError):
        oracle.assert_agrees(reply, parts)
    oracle.round_language_weights(quantization)
    oracle.assert_agrees(reply, parts)


def test_it_is_transformers_model_with_the_language_weights_rounded(alone):
    assert_is_transformers_with_rounded_weights(alone, "int8")


def test_fp8_is_too_and_has_the_same_bits_alone_batched_and_warm(tiny_vlm):
    flags = {"quantization": "fp8", "max_num_batched_tokens": 37}
    with Fleet(tiny_vlm).with_workers("epd", **flags) as fleet:
        assert_is_transformers_with_rounded_weights(fleet, "fp8")
        references = [fleet.cold(body).bits for body in REQUESTS]
        fleet.reset()
        for _ in ("cold", "warm"):
            assert [reply.bits for reply in fleet.ask_together(REQUESTS)] == references


def test_only_the_language_fingerprint_changes(alone):
    alone.add("d", quantization="none")
    alone.add("e", quantization="none")
    fingerprints = {"+".join(w["roles"]): w["fingerprints"] for w in alone.workers()}
    int8 = fingerprints["encoder+prefill+decode"]
    assert fingerprints["encoder"]["vision"] == int8["vision"]
    assert int8["language"] == fingerprints["decode"]["language"] | {"quantization": "int8"}
    assert fingerprints["decode"]["language"]["quantization"] == "none"


@pytest.mark.parametrize("on_gpu", [False, True])
def test_placement_counts_a_byte_for_each_quantised_weight(tiny_vlm, on_gpu):
    model = open_model(str(tiny_vlm))
    plain, int8 = (
        Footprint.estimate(model, Compute(DeviceSettings(quantization=name)), on_gpu=on_gpu)
        for name in ("none", "int8")
    )
    table = model.language.vocab_size * model.language.hidden_size
    assert int8.language_bytes == pytest.approx(model.language.parameters + table, rel=0.05)
    assert int8.vision_bytes == plain.vision_bytes
