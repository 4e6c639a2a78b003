"""Chat and completions, as OpenAI's and vLLM's clients use them."""

import json
import math

import pytest

from epd_gateway.api.schema import ChatBody
from tests.api.gateways import prompt_of, saying, token, tokens_of
from tests.support.client import Reply
from tests.support.requests import chat, completion, letters, picture, user

HELLO = [{"role": "user", "content": "Hello"}]


def first_choice(client, body):
    response = client.post({**body, "return_token_ids": True})
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def test_the_sdk_gets_one_answer_whole_and_streamed(sdk):
    request = {"model": "tiny", "messages": [user(picture(1), "What is it?")], "seed": 3}
    request |= {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3}
    whole = sdk.chat.completions.create(**request)
    chunks = list(sdk.chat.completions.create(**request, stream=True))

    (choice,) = whole.choices
    assert choice.message.role == "assistant"
    assert len(chunks) == whole.usage.completion_tokens == len(choice.logprobs.content)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [c.choices[0].logprobs.content[0] for c in chunks] == choice.logprobs.content
    assert [c.choices[0].delta.role for c in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert len({chunk.id for chunk in chunks}) == 1
    for entry in choice.logprobs.content:
        top = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and entry.logprob <= top[0]
        assert sum(map(math.exp, top)) <= 1


def test_a_stream_is_one_event_per_token(api):
    text = api.post(chat("Hi", stream=True, return_stats=False, max_tokens=5)).text
    *events, done, rest = text.split("\n\n")
    assert (len(events), done, rest) == (5, "data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [c["choices"][0]["finish_reason"] for c in chunks] == [None] * 4 + ["length"]
    assert not any("usage" in chunk for chunk in chunks)


def test_usage_comes_in_one_last_chunk_when_asked_for(api):
    body = chat("Hi", return_stats=False, max_tokens=3, n=2)
    *tokens, last = api.events({**body, "stream_options": {"include_usage": True}})
    assert [chunk["usage"] for chunk in tokens] == [None] * 6
    assert last["choices"] == []
    prompt = len(tokens_of(api, body))
    assert (last["usage"]["prompt_tokens"], last["usage"]["total_tokens"]) == (prompt, prompt + 6)

    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = api.events({**body, "stream_options": options})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 6, 6]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "a 🙂👍🏽 fox\u2028 JUMPS é!", "stop"),
        ({"stop": "JUMP"}, "a 🙂👍🏽 fox\u2028 ", "stop"),
        ({"stop": ["é", "👍"]}, "a 🙂", "stop"),
        ({"stop": "JUMP", "include_stop_str_in_output": True}, "a 🙂👍🏽 fox\u2028 JUMP", "stop"),
        ({"stop": ["JUMPED", "é!?", ""]}, "a 🙂👍🏽 fox\u2028 JUMPS é!", "stop"),
        ({"stop": "a 🙂?", "max_tokens": 6}, "a 🙂", "length"),
        ({"max_tokens": 4}, "a ", "length"),
        ({"stop": ["🙂", "JUMP"], "min_tokens": 7}, "a 🙂👍🏽 fox\u2028 ", "stop"),
    ],
)
def test_stop_strings_and_characters_that_span_tokens(api, stream, options, text, reason):
    reply = api.ask(saying("a 🙂👍🏽 fox\u2028 JUMPS é!", stream=stream, **options))
    assert (reply.text, reply.choices[0]["finish_reason"]) == (text, reason)


def test_three_choices_share_one_encode_and_one_prefill(api):
    before = api.counters("prefill")["computed_tokens"]
    body = chat(picture(77), letters(77, 90), n=3, temperature=1, seed=1, cache_salt="three")
    reply = api.ask(body)
    prompt = len(tokens_of(api, body))
    assert [choice["finish_reason"] for choice in reply.choices.values()] == ["length"] * 3
    assert (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (prompt, 24)
    assert reply.encoded == 9
    assert api.counters("prefill")["computed_tokens"] - before == prompt - 1
    assert reply.stats["media_sizes"] == [{"width": 192, "height": 96}]


def test_choices_first_appear_in_order(api):
    events = api.events(chat("Hi", n=16, max_tokens=1, return_stats=False))
    assert [event["choices"][0]["index"] for event in events] == list(range(16))


def test_nulls_unknown_fields_and_either_limit_change_nothing(api):
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 6}
    expected = api.ask(body).bits
    nulls = dict.fromkeys([*ChatBody.model_fields, *ChatBody.unsupported])
    message = {**HELLO[0], "name": None, "tool_calls": None, "refusal": None, "audio": None}
    response = api.http.post("/v1/chat/completions", json={**nulls, **body, "messages": [message]})
    assert Reply().add(response.json()).bits == expected
    assert api.ask({**body, "user": "x", "store": True, "novelty": {"a": [1]}}).bits == expected
    assert api.ask({**body, "max_tokens": None, "max_completion_tokens": 6}).bits == expected
    assert api.ask({**body, "max_tokens": 2, "max_completion_tokens": 6}).bits == expected


def test_typed_markers_are_text_and_other_special_tokens_stay(api):
    typed = "<image><end_of_utterance><|im_start|><row_1_col_1><box>"
    body = chat(picture(1), typed, "<ima", "ge>")
    tokens, plain = tokens_of(api, body), tokens_of(api, chat(picture(1), "x"))
    for marker in ("<image>", "<end_of_utterance>", "<|im_start|>", "<row_1_col_1>"):
        assert tokens.count(token(api, marker)) == plain.count(token(api, marker))
    assert tokens.count(token(api, "<box>")) == 1
    assert typed + "<image>" in prompt_of(api, body)
    assert api.post({**body, "return_token_ids": True}).json()["prompt_token_ids"] == tokens


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    "content",
    ["Be brief.\nBe kind.", user("Be brief.\nBe kind.")["content"], ["Be brief.", "Be kind."]],
)
def test_every_form_of_a_system_prompt_is_one_prompt(api, role, content):
    prompt = prompt_of(api, {"messages": [{"role": role, "content": content}, *HELLO]})
    assert prompt == (
        "<|im_start|>System: Be brief.\nBe kind.<end_of_utterance>\n"
        "User: Hello<end_of_utterance>\nAssistant:"
    )


def test_a_final_message_can_be_continued(api):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "The quick"}]}
    assert prompt_of(api, {**body, "continue_final_message": True}).endswith("Assistant: The quick")
    assert prompt_of(api, {**body, "add_generation_prompt": False}).endswith("utterance>\n")
    spaced = {"logit_bias": {token(api, " "): 100}, "max_tokens": 1}
    assert api.ask({**body, **spaced, "continue_final_message": True}).text == " "
    assert api.ask({**body, **spaced}).text == ""


def test_template_arguments_reach_the_template_as_text(agent):
    body = {"messages": HELLO, "chat_template_kwargs": {"preamble": "See <image>. "}}
    assert prompt_of(agent, body).startswith("<|im_start|>See <image>. User:Hello")
    assert token(agent, "<image>") not in tokens_of(agent, body)


def test_defaults_come_from_the_generation_config(agent):
    body = {"messages": HELLO, "ignore_eos": True, "logprobs": True}
    assert agent.ask(body).bits == agent.ask({**body, "temperature": 0, "max_tokens": 5}).bits
    assert agent.ask(body).bits != agent.ask({**body, "top_k": -1, "seed": 0}).bits


def test_bias_bans_and_forces_tokens_but_leaves_logprobs_alone(api):
    plain = first_choice(api, chat("Hi", max_tokens=1))
    likeliest, second = plain["logprobs"]["content"][0]["top_logprobs"]
    banned = first_choice(api, chat("Hi", max_tokens=1, logit_bias={plain["token_ids"][0]: -100}))
    assert banned["logprobs"]["content"] == [{**second, "top_logprobs": [likeliest, second]}]
    assert api.ask(chat("Hi", max_tokens=3, logit_bias={token(api, "z"): 1e9})).text == "zzz"


@pytest.mark.parametrize("option", [{"top_k": 1}, {"min_p": 1}, {"top_p": 1e-6}, {"top_p": 0}])
def test_the_narrowest_filters_are_greedy(api, option):
    assert api.ask(chat("Hi", temperature=1, **option)).bits == api.ask(chat("Hi")).bits


@pytest.mark.parametrize(
    "option", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}]
)
def test_penalties_discourage_repetition(api, option):
    def distinct(**options):
        return len(set(first_choice(api, chat("Hi", max_tokens=60, **options))["token_ids"]))

    assert distinct(**option) > distinct()


def test_stop_tokens_wait_for_min_tokens(api):
    end, z = token(api, "<end_of_utterance>"), token(api, "z")
    eager = chat("Hi", ignore_eos=False, logit_bias={end: 100})
    assert first_choice(api, eager)["token_ids"] == [end]
    assert first_choice(api, {**eager, "min_tokens": 3})["token_ids"].index(end) == 3

    choice = first_choice(api, chat("Hi", logit_bias={z: 100}, stop_token_ids=[z], min_tokens=2))
    assert (choice["token_ids"].index(z), choice["finish_reason"]) == (2, "stop")
    assert choice["stop_reason"] == z


def test_special_tokens_show_when_asked_for(api):
    body = chat("Hi", max_tokens=2, logit_bias={token(api, "<box>"): 100})
    assert api.ask(body).text == ""
    assert api.ask({**body, "skip_special_tokens": False}).text == "<box><box>"


def test_completions_take_lists_of_texts_and_of_token_ids(api, sdk):
    prompts = ["The quick", "<box>lazy dog"]
    ids = [tokens_of(api, {"prompt": prompt}) for prompt in prompts]
    options = {"model": "tiny", "n": 2, "seed": 4, "extra_body": {"ignore_eos": True}}

    def texts(prompt, **more):
        return [c.text for c in sdk.completions.create(prompt=prompt, **options, **more).choices]

    expected = texts(prompts[0]) + texts(ids[1])
    assert texts(prompts) == texts(ids) == expected
    echoed = [prompts[index // 2] + text for index, text in enumerate(expected)]
    assert texts(prompts, echo=True) == texts(ids, echo=True) == echoed

    streamed = api.ask({"prompt": prompts, "n": 2, "seed": 4, "echo": True, "stream": True})
    assert streamed.choices[3]["text"].startswith(prompts[1])
    reply = api.post(completion(prompts, return_token_ids=True, max_tokens=None)).json()
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == ids
    assert reply["usage"]["prompt_tokens"] == len(ids[0]) + len(ids[1])
    assert reply["usage"]["completion_tokens"] == 2 * 16


def test_completion_logprobs_line_up_with_the_text(api):
    body = {"prompt": "x", "logprobs": 1, "structured_outputs": {"choice": ["The quick fox"]}}
    choice = first_choice(api, body)
    logprobs = choice["logprobs"]
    for spelt, offset in zip(logprobs["tokens"][:-1], logprobs["text_offset"], strict=False):
        assert choice["text"][offset:].startswith(spelt)
    assert logprobs["text_offset"][-1] == len("The quick fox")
    by_id = first_choice(api, {**body, "return_tokens_as_token_ids": True})
    assert by_id["logprobs"]["tokens"] == [f"token_id:{id}" for id in choice["token_ids"]]


def test_progress_precedes_the_first_token(api):
    first, *_ = api.events(chat(picture(78), "?", return_progress=True))
    assert first["choices"] == []
    assert first["progress"] == {"units_encoded": 0, "units": 9, "units_reused": 0}
