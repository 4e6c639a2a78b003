"""The same request gives the same bits, and they are transformers' to within rounding."""

import pytest

from tests.support import stubs
from tests.support.oracle import Oracle
from tests.support.requests import chat, completion, image_part, letters, picture


def mixed_requests():
    """Sixteen, of every length and kind."""
    sampled = {"temperature": 0.9, "top_p": 0.9, "max_tokens": 24}
    penalised = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
    return [
        *(chat(picture(i), f"Describe {letters(i, 9 * i)}", max_tokens=24) for i in range(4)),
        *(chat(letters(i, 70 * i), picture(i, 50, 190), "?", seed=i, **sampled) for i in range(4)),
        *(chat(letters(i, 1 + 150 * i), seed=i, **sampled, **penalised) for i in range(4)),
        chat(picture(1), "and", image_part(picture(2), "low"), "differ how?", max_tokens=24),
        chat(picture(3), "Again", n=3, seed=7, top_k=20, min_p=0.01, **sampled),
        completion("x", max_tokens=40),
        completion(letters(5, 300), seed=-3, **sampled),
    ]


@pytest.fixture(scope="module")
def references(cold):
    return [cold(body).bits for body in mixed_requests()]


@pytest.fixture(scope="module")
def oracle(tiny_vlm):
    return Oracle(tiny_vlm)


@pytest.mark.parametrize(
    ("parts", "detail"),
    [
        (["What is there to say?"], "auto"),
        ([picture(1, 200, 131), "Describe the image."], "auto"),
        ([picture(1, 200, 131), "Describe the image."], "low"),
        (["Compare", picture(2, 30, 100), "with", picture(3, 64, 64), "please"], "high"),
    ],
    ids=["text", "split", "unsplit", "two images"],
)
def test_agrees_with_transformers(fleet, oracle, parts, detail):
    sent = [part if isinstance(part, str) else image_part(part, detail) for part in parts]
    reply = fleet.ask(chat(*sent, max_tokens=32))
    oracle.assert_agrees(reply, parts, split=detail != "low")


def test_the_reference_kernels_agree_with_transformers(new_fleet, oracle):
    fleet = new_fleet(kernels="reference")
    parts = [picture(4), "Describe the image."]
    oracle.assert_agrees(fleet.ask(chat(*parts, max_tokens=16)), parts)
    assert {worker["kernels"] for worker in fleet.workers()} == {"reference"}


def test_a_text_model_agrees_with_transformers(new_fleet, tiny_llama):
    fleet = new_fleet("p/d", tiny_llama)
    parts = ["The quick brown fox", letters(0, 200)]
    Oracle(tiny_llama).assert_agrees(fleet.ask(chat(*parts, max_tokens=32)), parts)
    error = fleet.refusal(chat("What is this?", picture(0)))
    assert error["param"] == "messages[0].content[1].image_url"
    assert "text only" in error["message"]


@pytest.mark.parametrize(
    ("topology", "flags"),
    [
        ("e/p/d", {}),
        ("e/p/d", {"threads": 2, "max_batched_patches": 36 * 5}),
        ("e/p/d", {"max_num_batched_tokens": 1}),
        ("e/p/d", {"max_num_batched_tokens": 7}),
        ("e/p/d", {"max_num_batched_tokens": 33, "block_size": 32}),
        ("e/p/d", {"max_local_prefill_tokens": 0, "enable_prefix_caching": False}),
        ("e/p/d", {"max_local_prefill_tokens": 2048}),
        ("e/p/d", {"enforce_eager": False}),
        ("e/p/d", {"async_scheduling": True, "max_num_batched_tokens": 33}),
        ("epd", {"async_scheduling": True, "max_num_seqs": 5}),
        ("e/pd", {}),
        ("ep/d", {}),
        ("epd", {}),
        ("e/e/p/p/d/d/pd", {}),
    ],
    ids=str,
)
def test_a_batch_of_sixteen_gives_the_bits_of_each_alone(new_fleet, references, topology, flags):
    fleet = new_fleet(topology, **flags)
    for _ in ("cold", "warm"):
        assert [reply.bits for reply in fleet.ask_together(mixed_requests())] == references
    fleet.assert_drains()
    if flags.get("max_num_batched_tokens") != 1:
        assert fleet.counters("decode")["largest_step_sequences"] > 1


def test_kv_from_prefill_continues_as_kv_from_decode_does(new_fleet, tiny_llama):
    """Tokens that decode made are sent back as a prompt, which prefill then computes."""
    fleet = new_fleet("p/d", tiny_llama, max_local_prefill_tokens=0, enable_prefix_caching=False)
    prompt = list(range(5, 45))
    whole = stubs.generate(fleet, prompt, 60)
    for cut in (1, 7, 8, 9, 40):
        before = fleet.counters("prefill")["computed_tokens"]
        rest = stubs.generate(fleet, prompt + [token for token, _ in whole[:cut]], 60 - cut)
        assert rest == whole[cut:]
        assert fleet.counters("prefill")["computed_tokens"] - before == len(prompt) + cut - 1


def test_another_picture_of_the_same_size_never_gets_the_first_ones_answer(fleet, cold):
    first, second = (chat(picture(seed), "What is in this picture?") for seed in (100, 101))
    assert cold(first).bits != cold(second).bits
    for body in (first, second, first):
        assert fleet.ask(body).bits == cold(body).bits


def test_random_prompts_give_the_same_bits_with_and_without_prefix_caching(new_fleet, tiny_llama):
    bodies = [completion(letters(seed, 512), max_tokens=4) for seed in range(16)]
    caching = new_fleet("p/d", tiny_llama)
    first, second = caching.ask_together(bodies), caching.ask_together(bodies)
    plain = new_fleet("p/d", tiny_llama, enable_prefix_caching=False)
    plain.ask_together(bodies)
    third = plain.ask_together(bodies)

    assert [r.bits for r in first] == [r.bits for r in second] == [r.bits for r in third]
    assert all(reply.cached == reply.usage["prompt_tokens"] - 1 for reply in second)
    assert all(reply.cached == 0 for reply in first + third)


def test_a_seed_decides_a_sampled_answer(fleet):
    def ask(**options):
        return fleet.ask(chat("Say something", temperature=1, max_tokens=16, **options))

    assert ask(seed=1).bits == ask(seed=1).bits != ask(seed=2).bits
    assert ask().bits != ask().bits
    choices = ask(seed=1, n=3).choices
    assert choices[0] == ask(seed=1).choices[0]
    assert choices[0] != choices[1] != choices[2]
