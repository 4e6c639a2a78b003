"""Thinking, and Qwen3.5's and Gemma 4's calls, through the services. The model is noise."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

import epd
from epd_cli.main import app
from epd_cli.terminal.gateway import printable
from tests.api.gateways import anthropic_for, prompt_of, sdk_for, second_gateway, token
from tests.api.test_resumption import PLENTY, rationed
from tests.api.test_structure import ASK, TOOLS, Click, calls_of, named
from tests.support import thinkers
from tests.support.client import eventually
from tests.support.stack import Fleet

SHAPED = {"type": "json_schema", "json_schema": {"schema": TOOLS[0]["function"]["parameters"]}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = thinkers.thinker(tmp_path_factory.mktemp("thinker"))
    with Fleet(folder).with_workers("pd", reasoning_parser="qwen3") as fleet:
        yield fleet


@pytest.fixture(scope="module")
def gemma(qwen):
    return second_gateway(qwen, reasoning_parser="gemma4", chat_template=thinkers.GEMMA_TEMPLATE)


def thinking(client, budget, **fields):
    """A request that thinks "z" until its budget is spent, however the model would end it."""
    bias = {"<|channel>": 100, "z": 50} if not isinstance(client, Fleet) else {"z": 50}
    return {
        "reasoning_effort": "high",
        "thinking_token_budget": budget,
        "logit_bias": {token(client, text): value for text, value in bias.items()},
        **fields,
    }


def test_thinking_is_apart_counted_and_sent_back_over_rest_and_grpc(qwen):
    fields = thinking(qwen, 4, max_tokens=8, temperature=0)
    asked = {"model": "tiny", "messages": ASK, "extra_body": fields}
    whole = sdk_for(qwen).chat.completions.create(**asked)
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("zzzz", "zzz")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4

    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = qwen.events({"messages": ASK, "stream_options": usage, **fields})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [delta.get("reasoning_content") for delta in deltas] == ["z"] * 4 + [None] * 4
    assert [delta["content"] for delta in deltas] == [""] * 5 + ["z"] * 3
    for chunk in (chunks[-1], last):
        assert chunk["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}

    with epd.Client(qwen.http.get("/cluster").json()["grpc_address"]) as client:
        reply = client.chat("Go.", **fields)
        again = client.chat(
            "Go.", reply.choices[0].message, "?", max_tokens=1, return_token_ids=True
        )
        prompt = client.detokenize(again.prompt_token_ids[0])
        direct = client.chat("Go.", **fields | {"reasoning_effort": "none"})
    assert (reply.reasoning_content, reply.text, reply.usage.reasoning_tokens) == ("zzzz", "zzz", 4)
    assert (direct.reasoning_content, direct.text) == ("", "z" * 8)
    history = [*ASK, message.model_dump(), {"role": "user", "content": "?"}]
    assert "<think>\nzzzz\n</think>" in prompt == prompt_of(qwen, {"messages": history})


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_thinking_and_a_call_that_are_sent_back_give_one_prompt_in_every_api(request, family):
    client = request.getfixturevalue(family)
    sdk, messages = sdk_for(client), anthropic_for(client).messages
    fields = thinking(client, 3, seed=2, parallel_tool_calls=False, return_token_ids=True)
    function = TOOLS[0]["function"]
    flat = {"model": "tiny", "tools": [{"type": "function", **function}], "extra_body": fields}
    custom = flat | {"tools": [dict(function)], "max_tokens": 200}

    asked = flat | {"tools": TOOLS[:1]}
    said = sdk.chat.completions.create(**asked, messages=ASK, tool_choice="required").choices[0]
    result = {"role": "tool", "tool_call_id": said.message.tool_calls[0].id, "content": "Done."}
    chat = sdk.chat.completions.create(**asked, messages=[*ASK, said.message, result], max_tokens=1)
    prompt = client.http.post("/detokenize", json={"tokens": chat.prompt_token_ids}).json()[
        "prompt"
    ]
    thoughts = ["zzz"] if family == "qwen" else []  # the other thinks only of its opening tag
    assert "Done." in prompt and all(f"\n{thought}\n" in prompt for thought in thoughts)

    with sdk.responses.stream(**flat, input=ASK, tool_choice="required") as stream:
        first = stream.get_final_response()
    *items, call = first.output
    assert ([item.content[0].text for item in items], first.token_ids) == (thoughts, said.token_ids)
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    second = sdk.responses.create(**flat, input=[*ASK, *first.output, result], max_output_tokens=1)
    assert second.prompt_token_ids == chat.prompt_token_ids

    with messages.stream(**custom, messages=ASK, tool_choice={"type": "any"}) as stream:
        first = stream.get_final_message()
    *blocks, call = first.content
    assert [block.thinking for block in blocks] == thoughts
    assert first.usage.output_tokens_details.thinking_tokens == 3
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Done."}
    history = [*ASK, first.to_param(), {"role": "user", "content": [result]}]
    second = messages.create(**custom | {"max_tokens": 1}, messages=history)
    assert second.prompt_token_ids == chat.prompt_token_ids


@pytest.mark.parametrize("family", ["qwen", "gemma"])
@pytest.mark.parametrize("tool_choice", ["required", named("Write")], ids=["required", "named"])
def test_a_demanded_call_follows_the_thinking_whole_and_streamed(request, family, tool_choice):
    client = request.getfixturevalue(family)
    sdk, fields = sdk_for(client), thinking(client, 1, seed=2, parallel_tool_calls=False)
    asked = {"model": "tiny", "messages": ASK, "tools": TOOLS, "tool_choice": tool_choice}
    asked |= {"n": 3, "max_tokens": 200, "extra_body": fields}
    whole = sdk.chat.completions.parse(**asked)
    with sdk.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()

    assert whole.usage.completion_tokens_details.reasoning_tokens == 3
    for choice, twin in zip(whole.choices, streamed.choices, strict=True):
        assert choice.finish_reason == twin.finish_reason == "tool_calls"
        assert choice.message.content is None and calls_of(choice.message) == calls_of(twin.message)
        (call,) = choice.message.tool_calls
        assert type(call.function.parsed_arguments).__name__ == call.function.name


def test_the_terminal_shows_and_keeps_thinking(qwen, tmp_path, monkeypatch):
    def run(*words, **options):
        return CliRunner().invoke(app, [*words, "--url", qwen.url], **options)

    def reply(*messages):
        body = {"messages": messages, "max_tokens": 9, "temperature": 0}
        return qwen.post(body).json()["choices"][0]["message"]

    first = reply(*ASK)
    second = reply(*ASK, first, *ASK)
    chat = run("chat", "--max-tokens", "9", input="Go.\nGo.\n")
    assert chat.stdout == "\n\n"
    assert all(printable(each["reasoning_content"]) in chat.stderr for each in (first, second))
    assert run("chat", "Go.", "--max-tokens", "9", "--reasoning-effort", "none").stdout.strip()

    monkeypatch.chdir(tmp_path)
    body = {"messages": ASK, "max_tokens": 9, "temperature": 0}
    (tmp_path / "in.jsonl").write_text(json.dumps({"body": body}))
    run("batch", "in.jsonl")
    result = json.loads((tmp_path / "in.results.jsonl").read_text())
    assert result["response"]["body"]["choices"][0]["message"] == first


def test_a_budget_and_a_grammar_outlive_their_worker_in_every_phase(qwen, new_fleet, tmp_path):
    fleet = new_fleet("", qwen.model, reasoning_parser="qwen3", max_local_prefill_tokens=2048)
    fleet.admit(doomed := rationed(fleet, "pd", tmp_path / "first", 0))
    endless = {token(qwen, text): -100 for text in ("</think>", "<|im_end|>")}
    common = {"messages": ASK, "seed": 5, "logprobs": True, "return_stats": True}
    common |= {"logit_bias": endless, "max_tokens": 90}
    # The worker dies after about 12 tokens: in the answer, around the closing marker, or before it.
    bodies = [
        *(
            {**common, "response_format": SHAPED, "thinking_token_budget": n}
            for n in (3, 10, 11, 30)
        ),
        {**common, "thinking_token_budget": 20, "max_tokens": 30},
    ]
    seen = [[] for _ in bodies]
    with ThreadPoolExecutor(len(bodies)) as threads:
        streams = [
            threads.submit(lambda b=body, s=events: [s.append(e) for e in fleet.events(b)])
            for body, events in zip(bodies, seen, strict=True)
        ]
        eventually(lambda: fleet.load("running") == len(bodies))
        (tmp_path / "first").write_text("13")
        eventually(lambda: min(map(len, seen)) >= 10)
        fleet.admit(rationed(fleet, "pd", tmp_path / "second", PLENTY))
        doomed.kill()
        for stream in streams:
            stream.result()

    for body, (*chunks, last) in zip(bodies, seen, strict=True):
        assert last["stats"]["recoveries"] >= 1
        thought = last["usage"]["completion_tokens_details"]["reasoning_tokens"]
        assert thought == body["thinking_token_budget"]
        assert [c["choices"] for c in chunks] == [c["choices"] for c in qwen.events(body)][:-1]
        if "response_format" in body:
            Click.model_validate_json("".join(c["choices"][0]["delta"]["content"] for c in chunks))
