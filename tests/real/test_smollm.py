from tests.support.oracle import Oracle
from tests.support.requests import chat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_published_llama_agrees_with_transformers(new_fleet, weights):
    fleet = new_fleet("p/d", MODEL, max_local_prefill_tokens=0)
    question = "What is the capital of France?"
    reply = fleet.ask(chat(question, max_tokens=24, ignore_eos=False))
    assert "Paris" in reply.text
    Oracle(weights).assert_agrees(reply, [question])
