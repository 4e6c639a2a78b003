"""However a reply is cut into tokens, its events are valid and add up to the whole reply.

The SDKs' own types and accumulators are the judges.
"""

import asyncio
import json
from dataclasses import fields
from types import SimpleNamespace

import anthropic.types
import openai.types.responses
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from hypothesis import given
from hypothesis import strategies as st
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from pydantic import TypeAdapter

from epd.errors import Unavailable
from epd.status import TooLarge
from epd_gateway.api.anthropic.answer import MessageAnswer
from epd_gateway.api.anthropic.schema import MessagesBody
from epd_gateway.api.pieces import json_fragments
from epd_gateway.api.responses.answer import ResponseAnswer
from epd_gateway.api.responses.schema import ResponsesBody
from epd_gateway.api.sse import EventStream
from epd_gateway.api.transcript import Transcripts
from epd_gateway.budget import Account, MemoryBudget
from epd_gateway.output import CallDelta, Delta, Origin, Started, Summary
from epd_gateway.request import Function
from epd_gateway.text.calls.json_calls import TAGGED
from epd_gateway.text.calls.parser import CallParser

TOKENIZER = SimpleNamespace(token_bytes=lambda token: b"%d" % token)
ORIGIN = Origin("fp", (7,))
RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
ARGUMENTS = '{"a": [1, "é\u2028"], "b": {}}'
CALL = f"{TAGGED.header('look')}{ARGUMENTS}{TAGGED.footer}"
HI = [{"role": "user", "content": "Hi"}]


def token(number, text="", calls=(), finish=None, thought=None):
    return Delta(0, number, text, calls, -0.5, ((1, -0.25),), finish, None, thought)


@st.composite
def replies(draw):
    """Thoughts, then a text and calls that are cut anywhere and may end anywhere."""
    thoughts = draw(st.lists(st.sampled_from(["", "Hm", "\n"]), max_size=3))
    deltas = [token(number, thought=thought) for number, thought in enumerate(thoughts)]
    said = draw(st.sampled_from(["", "Yes\u2029."])) + CALL * draw(st.integers(0, 2))
    left = said[: draw(st.just(len(said)) | st.integers(0, len(said)))]
    is_whole, parser = left == said, CallParser(TAGGED, [Function(name="look")])
    while left:
        size = draw(st.sampled_from([0, 1, 3, 9, 70]))
        deltas.append(token(len(deltas), *parser.push(left[:size])))
        left = left[size:]
    finish = "length" if not is_whole else "tool_calls" if parser.ended_with_calls else "stop"
    return [*deltas, token(len(deltas), parser.finish(), finish=finish)]


class Run:
    """One answer to a pipeline that gives `deltas`, and then fails with `error` if there is one."""

    def __init__(self, answer, body, deltas, error=None, memory=1 << 30):
        self.answer = answer("id", "tiny", TOKENIZER, body)
        self.budget = MemoryBudget(memory)
        self.deltas, self.error = deltas, error

    async def generate(self, take):
        for output in (ORIGIN, Started(((1, 2, 3),)), *self.deltas):
            await take(output)
        if self.error:
            raise self.error
        known = {"origin": ORIGIN, "prompt_tokens": 3, "completion_tokens": len(self.deltas)}
        return Summary(**{field.name: 1 for field in fields(Summary)} | known)

    def whole(self):
        transcripts = Transcripts(Account(self.budget), 1)
        reply = asyncio.run(self.answer.collect(self.generate, transcripts))
        return json.loads(b"".join(json_fragments(reply)))

    def events(self):
        async def send(message):
            sent.append(message)

        async def stream():
            events, account = EventStream(send, send), Account(self.budget)
            try:
                transcripts = Transcripts(account, 1, streamed=True)
                await self.answer.stream(self.generate, transcripts, events)
            except Unavailable as error:
                await self.answer.break_off(error, events)

        sent = []
        asyncio.run(stream())
        assert [each["more_body"] for each in sent[1:]] == [True] * (len(sent) - 2) + [False]
        lines = b"".join(each["body"] for each in sent[1:]).decode().splitlines()
        events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
        assert lines[::3] == [f"event: {event['type']}" for event in events]
        return events


def said_in(deltas):
    """The thought, the text and each call's arguments."""
    calls = {}
    for call in (call for delta in deltas for call in delta.tool_calls):
        calls[call.index] = calls.get(call.index, "") + call.arguments
    thought = "".join(delta.reasoning or "" for delta in deltas)
    return thought, "".join(delta.text for delta in deltas), list(calls.values())


def timeless(response):
    return {k: v for k, v in response.items() if k not in ("created_at", "completed_at")}


@given(deltas=replies(), top_logprobs=st.integers(0, 1))
def test_a_responses_events_add_up_to_it(deltas, top_logprobs):
    body = ResponsesBody(input="Hi", top_logprobs=top_logprobs, return_token_ids=True)
    whole = Run(ResponseAnswer, body, deltas).whole()
    events = Run(ResponseAnswer, body, deltas).events()
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(RESPONSE_EVENT.validate_python(event))

    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert timeless(events[-1]["response"]) == timeless(whole)
    assert (whole["status"] == "incomplete") == (deltas[-1].finish_reason == "length")
    assert whole["token_ids"] == [delta.token for delta in deltas]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == whole["output"] != []

    texts = {"reasoning": [], "message": [], "function_call": []}
    for index, item in enumerate(done):
        own = [event for event in events if event.get("output_index") == index]
        assert (own[0]["type"], own[-1]["item"]) == ("response.output_item.added", item)
        assert own == events[own[0]["sequence_number"] : own[-1]["sequence_number"] + 1]
        part = item["content"][0] if "content" in item else {"text": item["arguments"]}
        grown = [event for event in own if "delta" in event]
        assert "".join(event["delta"] for event in grown) == part["text"]
        assert [p for e in grown for p in e.get("logprobs", [])] == part.get("logprobs", [])
        texts[item["type"]].append(part["text"])
    thoughts, messages, calls = texts.values()
    assert ("".join(thoughts), "".join(messages), calls) == said_in(deltas)


@given(deltas=replies())
def test_a_messages_events_add_up_to_it(deltas):
    body = MessagesBody(messages=HI)
    whole = anthropic.types.Message.model_validate(Run(MessageAnswer, body, deltas).whole())
    events, snapshot, buffers = Run(MessageAnswer, body, deltas).events(), None, {}
    for event in map(MESSAGE_EVENT.validate_python, events):
        snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=buffers)

    assert snapshot.to_dict() == whole.to_dict()
    frame = [event["type"] for event in events if event["type"] != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * len(whole.content)
    assert frame == ["message_start", *blocks, "message_delta", "message_stop"]
    thought, text, calls = said_in(deltas)
    assert "".join(block.thinking for block in whole.content if block.type == "thinking") == thought
    assert "".join(block.text for block in whole.content if block.type == "text") == text
    inputs = [block.input for block in whole.content if block.type == "tool_use"]
    for sent, arguments in zip(inputs, calls, strict=True):
        assert arguments != ARGUMENTS or sent == json.loads(ARGUMENTS)
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (2, 1)


@pytest.mark.parametrize("arguments", ["{oops}", '{"a": NaN}', "[1]"])
def test_arguments_that_are_no_object_do_not_break_the_message(arguments):
    deltas = [token(0, calls=(CallDelta(0, "id", "look", arguments),), finish="tool_calls")]
    (call,) = Run(MessageAnswer, MessagesBody(messages=HI), deltas).whole()["content"]
    assert call["input"] == {"arguments": arguments}


def test_a_text_has_the_logprobs_of_its_silent_tokens_and_none_of_the_thinking():
    deltas = [token(0, thought="Hm"), token(1), token(2, "é"), token(3, finish="stop")]
    _, message = Run(ResponseAnswer, ResponsesBody(input="a", top_logprobs=1), deltas).whole()[
        "output"
    ]
    assert [entry["token"] for entry in message["content"][0]["logprobs"]] == ["1", "2", "3"]


def test_an_event_that_goes_out_in_pieces_is_still_one():
    deltas = [token(number, "é\u2028" * 999) for number in range(99)] + [token(0, finish="stop")]
    *_, last = Run(ResponseAnswer, ResponsesBody(input="Hi"), deltas).events()
    assert last["response"]["output"][0]["content"][0]["text"] == "é\u2028" * 999 * 99


def test_the_text_that_a_stream_keeps_is_charged():
    deltas = [token(number, "a" * 999) for number in range(999)]
    with pytest.raises(TooLarge, match="the answer"):
        Run(ResponseAnswer, ResponsesBody(input="Hi"), deltas, memory=4 << 20).events()


def test_a_stream_that_fails_ends_as_its_api_says():
    deltas, error = [token(0, "So")], Unavailable("no worker")
    *_, told, failed = Run(ResponseAnswer, ResponsesBody(input="Hi"), deltas, error).events()
    assert RESPONSE_EVENT.validate_python(told).message == told["error"]["message"] == "no worker"
    response = RESPONSE_EVENT.validate_python(failed).response
    assert (response.status, response.error.code) == ("failed", "server_error")
    assert (response.output_text, response.output[0].status) == ("So", "incomplete")

    *_, last = Run(MessageAnswer, MessagesBody(messages=HI), deltas, error).events()
    assert last == {"type": "error", "error": {"type": "overloaded_error", "message": "no worker"}}
