"""The shapes in which a prompt's logprobs come, and their values beside transformers'."""

import pytest
import torch

import epd
from tests.api.gateways import KEY, second_gateway
from tests.support.oracle import Oracle
from tests.support.requests import chat, completion, file_of, letters, picture
from tests.support.scoring import Answer, posted

TRANSFORMERS_TOLERANCE = 1e-3
"""Of a logprob, against transformers in float32."""


@pytest.fixture(scope="module")
def oracle(tiny_vlm):
    return Oracle(tiny_vlm)


def ids_of(api, text):
    body = {"prompt": text, "add_special_tokens": False}
    return api.http.post("/tokenize", json=body).json()["tokens"]


@torch.inference_mode()
def test_a_chat_with_a_picture_is_scored_as_by_transformers(api, oracle):
    parts = "Look:", picture(1), "What is it?"
    reply = posted(api, chat(*parts, prompt_logprobs=3, max_tokens=0, return_token_ids=True))
    inputs = oracle.inputs(parts)
    tokens, expected = inputs["input_ids"][0].tolist(), oracle.model(**inputs).logits[0]
    assert reply["prompt_token_ids"] == tokens
    first, *entries = reply["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(tokens[1:], entries, expected.log_softmax(-1)[:-1], strict=True):
        if token == oracle.model.config.image_token_id:
            assert entry is None
            continue
        assert list(entry) == list(dict.fromkeys(map(str, [token, *row.topk(3).indices.tolist()])))
        for id, found in entry.items():
            logprob = row[int(id)].item()
            assert found["logprob"] == pytest.approx(logprob, abs=TRANSFORMERS_TOLERANCE)
            surely, maybe = ((row > logprob + s * TRANSFORMERS_TOLERANCE).sum() for s in (1, -1))
            assert surely < found["rank"] <= maybe
        assert entry[str(token)]["decoded_token"] == oracle.tokenizer.decode([token])
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")
    assert (choice["token_ids"], reply["usage"]["completion_tokens"]) == ([], 0)


def test_echo_puts_the_prompts_logprobs_before_those_of_an_unchanged_answer(api):
    prompt = ids_of(api, letters(0, 90))
    body = completion(prompt, temperature=1, seed=5, return_token_ids=True)
    plain, echoed = api.ask(body), api.ask(body | {"echo": True})
    assert (echoed.text, echoed.tokens[len(prompt) :]) == (
        letters(0, 90) + plain.text,
        plain.tokens,
    )
    assert (echoed.tokens[0]["logprob"], echoed.tokens[0]["top_logprobs"]) == (None, None)

    answer = posted(api, body)["choices"][0]["token_ids"]
    scored = api.ask(completion(prompt + answer, echo=True, max_tokens=0))
    assert (scored.tokens, scored.usage["completion_tokens"]) == (echoed.tokens, 0)


def test_offsets_count_the_characters_of_the_echoed_text(sdk):
    text = "Héllo, wörld ☃ and all"
    (choice,) = sdk.completions.create(
        model="tiny", prompt=text, echo=True, logprobs=0, max_tokens=1, temperature=0
    ).choices
    *spelt, last = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    whole = [(token, at) for token, at in spelt if not token.startswith(("bytes:", "<"))]
    assert len(whole) > 10
    assert [text[at : at + len(token)] for token, at in whole] == [token for token, _ in whole]
    assert last[1] == len(text)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_stream_of_several_prompts_adds_up_to_the_whole_reply(api, max_tokens):
    body = completion([letters(0, 200), [30], letters(1, 5)], n=2, echo=True, prompt_logprobs=4)
    body |= {"max_tokens": max_tokens, "temperature": 1, "seed": 1}
    whole, events = posted(api, body)["choices"], list(api.events(body))
    assert len(whole) == 6
    for choice in whole:
        parts = [c for event in events for c in event["choices"] if c["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]
        listed = [part.get("prompt_logprobs", []) for part in parts]
        assert max(map(len, listed)) <= 64
        assert [entry for piece in listed for entry in piece] == choice["prompt_logprobs"]
        for name, column in choice["logprobs"].items():
            assert [x for part in parts for x in (part["logprobs"] or {}).get(name, [])] == column
    first = whole[0]
    assert {len(each) for each in first["prompt_logprobs"][1:]} <= {4, 5}
    assert {len(each) for each in first["logprobs"]["top_logprobs"][1:]} <= {2, 3}
    assert whole[2]["prompt_logprobs"] == [None]


def test_a_chats_stream_begins_with_its_prompts_logprobs(api):
    body = chat(letters(0, 100), prompt_logprobs=0, max_tokens=2)
    *scored, first, last, _ = api.events(body)
    entries = [entry for event in scored for entry in event["prompt_logprobs"]]
    assert entries == api.ask(body).prompt_logprobs
    assert (len(first["choices"]), last["choices"][0]["finish_reason"]) == (1, "length")


def test_the_most_prompts_at_once_are_each_scored_as_if_alone(api):
    prompts = [[30 + number, 40, 50 + number % 7] for number in range(128)]
    together = api.ask(completion(prompts, echo=True, max_tokens=1))
    for index in (0, 77, 127):
        alone = api.cold(completion(prompts[index], echo=True, max_tokens=1))
        assert together.choices[index] == alone.choices[0]


def test_an_echo_of_no_tokens_needs_no_worker(api):
    with api.counting() as work:
        reply = api.ask({"prompt": "As it came", "echo": True, "max_tokens": 0})
    assert (reply.text, reply.tokens, work["computed_tokens"]) == ("As it came", [], 0)


def test_grpc_scores_an_answer_with_its_bits_and_as_rest_does(api, grpc_address):
    parts = file_of(picture(2)), "What?"
    with epd.Client(grpc_address, KEY) as client:
        (choice,) = client.chat(*parts, max_tokens=80, ignore_eos=True, top_logprobs=2).choices
        reply = client.chat(*parts, answer_token_ids=choice.token_ids, prompt_logprobs=2)
        texts = client.complete("abc", [30, 31], prompt_logprobs=0, max_tokens=0)
    entries = reply.prompt_logprobs[0]
    assert [(e.token, e.logprob, e.top_logprobs) for e in entries] == [
        (delta.token, delta.logprob, delta.top_logprobs) for delta in choice.deltas
    ]
    assert entries[-1].index == reply.usage.prompt_tokens - 1
    assert (reply.choices[0].token_ids, reply.choices[0].finish_reason) == ([], "length")

    (rest,) = posted(api, completion([30, 31], prompt_logprobs=0))["choices"]
    (entry,), expected = texts.prompt_logprobs[1], rest["prompt_logprobs"][1]["31"]
    assert (entry.index, entry.logprob, entry.rank) == (1, expected["logprob"], expected["rank"])


def test_an_answer_that_ends_with_its_stop_token_is_scored_with_it(api):
    body = chat("Hi", temperature=1, seed=2, stop_token_ids=list(range(40, 250, 5)), max_tokens=200)
    answer = Answer.generated(api, body)
    assert answer.ids[-1] in body["stop_token_ids"]
    answer.assert_scores_alike(api)


@torch.inference_mode()
def test_what_lm_eval_sends_for_a_log_likelihood_task(api, oracle):
    """As its `local-completions` model does, which first looks for a tokenizer on the server."""
    assert api.http.get("/tokenizer_info").status_code == 404
    api = second_gateway(api, enable_tokenizer_info_endpoint=True)
    info = api.http.get("/tokenizer_info").json()
    assert ids_of(api, info["eos_token"]) == [oracle.tokenizer.eos_token_id]
    assert info["chat_template"]
    context = ids_of(api, "Question: what is it?\nAnswer:")
    greedy = posted(api, completion(context, max_tokens=3, return_token_ids=True))["choices"][0]
    prompts = [context + ids_of(api, " a cat"), context + greedy["token_ids"]]
    body = {"model": "tiny", "prompt": prompts, "temperature": 0, "max_tokens": 1}
    reply = posted(api, body | {"logprobs": 1, "seed": 1234, "echo": True})

    is_greedy = []
    for choice, prompt in zip(reply["choices"], prompts, strict=True):
        own, top = (
            choice["logprobs"][name][len(context) : -1]
            for name in ("token_logprobs", "top_logprobs")
        )
        rows = oracle.logprobs({"input_ids": torch.tensor([context])}, prompt[len(context) :])
        expected = [row[t].item() for row, t in zip(rows, prompt[len(context) :], strict=True)]
        assert own == pytest.approx(expected, abs=TRANSFORMERS_TOLERANCE)
        is_greedy.append(own == [max(each.values()) for each in top])
    assert is_greedy == [False, True]
