"""The budget's rules, and the counting that comes before a request is parsed."""

import asyncio
import json
import threading
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from epd.errors import InvalidRequest, Overloaded
from epd.status import TooLarge
from epd.v1 import gateway_pb2 as pb
from epd_gateway.api.extent import Extent
from epd_gateway.api.pieces import Large, json_fragments
from epd_gateway.api.transcript import Transcripts
from epd_gateway.budget import Account, MemoryBudget, default_capacity
from epd_gateway.output import CallDelta, Delta, Started
from epd_gateway.settings import LimitSettings
from tests.gateway.dispatch.fakes import settle

MIB = 1 << 20


@pytest.fixture
def budget():
    return MemoryBudget(256 * MIB)


def test_a_refusal_says_whether_a_retry_can_help(budget):
    with budget.account() as first, budget.account() as second:
        with pytest.raises(TooLarge, match=r"--request-memory-bytes.*the cat"):
            first.take(97 * MIB, "the cat")
        first.take(60 * MIB, "the cat")
        with pytest.raises(Overloaded, match=r"--request-memory-bytes.*the dog"):
            second.take(60 * MIB, "the dog")
        assert budget.used == 60 * MIB
    assert budget.used == 0


def test_large_requests_leave_room_for_small_ones_and_cannot_fail_a_stream(budget):
    stream = Account(budget)
    stream.take(2 * MIB, "")
    Account(budget).take(budget.room(), "")
    with pytest.raises(Overloaded):
        Account(budget).take(2 * MIB, "")
    for _ in range(32):
        Account(budget).take(MIB, "")
    with pytest.raises(Overloaded):
        Account(budget).take(1, "")
    stream.overdraw(MIB, "")
    with pytest.raises(TooLarge):
        stream.overdraw(budget.most_held, "")


def test_unfinished_uploads_leave_room_for_whole_requests(budget):
    Account(budget).take(budget.room(), "")
    for _ in range(16):
        (upload := Account(budget)).check(MIB, "", unfinished=True)
        upload.take(MIB, "")
    with pytest.raises(Overloaded):
        Account(budget).check(1, "", unfinished=True)
    Account(budget).take(MIB, "")


async def test_loans_wait_and_a_small_one_passes_a_large_one(budget):
    order = []

    async def borrow(mib):
        async with budget.borrow(mib * MIB, ""):
            order.append(mib)

    async with budget.borrow(100 * MIB, ""):
        waiting = [asyncio.create_task(borrow(mib)) for mib in (128, 2)]
        await settle()
        assert order == [2]
    await asyncio.gather(*waiting)
    assert (order, budget.used) == ([2, 128], 0)
    with pytest.raises(TooLarge):
        await borrow(129)


async def test_a_loan_outlasts_a_caller_that_leaves_and_holds_up_no_short_work(budget):
    ends = threading.Event()
    work = asyncio.create_task(budget.run(100 * MIB, "", ends.wait))
    try:
        await settle()
        work.cancel()
        assert await budget.run(2 * MIB, "", lambda: 7) == 7
        assert budget.used == 100 * MIB
    finally:
        ends.set()
    await asyncio.wait([work])
    assert budget.used == 0


@pytest.mark.parametrize(
    ("memory_mib", "processes", "capacity_mib"),
    [(1024, 1, 416), (4096, 4, 416), (65536, 1, 4096), (256, 1, 128)],
)
def test_the_default_follows_the_memory(monkeypatch, memory_mib, processes, capacity_mib):
    monkeypatch.setattr("epd.host.memory_bytes", lambda: memory_mib * MIB)
    monkeypatch.setattr("epd_gateway.budget.resident_bytes", lambda: 200 * MIB)
    assert default_capacity(processes, 256 * MIB) == capacity_mib * MIB


def counted(text, piece_bytes, max_values=2000):
    extent = Extent(max_values)
    for start in range(0, len(text), piece_bytes):
        extent.add_json(text[start : start + piece_bytes])
    return extent


@pytest.mark.parametrize("piece_bytes", [1, 7, 4096, MIB])
class TestCounting:
    @pytest.mark.parametrize("digit", ["A", "\\/", "\\u002B", "\\n"])
    def test_a_data_url_is_free_beside_any_text(self, piece_bytes, digit):
        url = "data:video/mp4;base64," + ("A" * 63 + digit) * 400
        text = '{"a": "😀 \\"q\\" \\\\", "url": "' + url + '", "b": "\\u4e2d"}'
        assert counted(text.encode(), piece_bytes, 300).parsing_bytes < 3 * len(text)

    @pytest.mark.parametrize(
        "text",
        [
            "[" + "1," * 2001,
            "[" + "{}," * 250,
            "[" + '"",' * 250,
            "[" + "9" * 17_000,
            '"' + "a" * 17_000 + '😀"',
            '"' + "a" * 17_000 + '\\ud83d\\ude00"      ',
            '"' + "\\n" * 8100 + '"',
            json.dumps(json.dumps([1] * 2001)),
            '"' + "1\\u002c" * 2001 + '"',
        ],
        ids=lambda text: text[:6],
    )
    def test_all_that_is_slow_or_large_to_parse_counts(self, piece_bytes, text):
        with pytest.raises(InvalidRequest, match="--max-json-values"):
            counted(text.encode(), piece_bytes)


@pytest.mark.parametrize("context", [1 << 18, 1 << 20])
@pytest.mark.parametrize(
    ("text", "characters_per_token"),
    [("Привет, как дела? ", 3.5), ("中文的句子。", 1.7), ("[[1,2],[3,4]],", 1.3), ('{"a":1},', 2)],
    ids=range(4),
)
def test_a_text_that_fills_the_context_is_within_the_default(context, text, characters_per_token):
    body = json.dumps({"prompt": text * int(context * characters_per_token / len(text))}).encode()
    assert counted(body, MIB, LimitSettings().most_values(context)).bytes == len(body)


@pytest.mark.parametrize(
    ("message", "fits"),
    [
        (pb.ChatRequest(messages=[{"parts": [{"image": {"data": b",[\xff" * 9000}}]}]), True),
        (pb.CompleteRequest(prompts=[{"tokens": [70_000] * 1900}]), True),
        (pb.CompleteRequest(prompts=[{"tokens": [1] * 2001}]), False),
        (pb.ChatRequest(messages=[{"parts": [{}] * 251}]), False),
        (pb.ChatRequest(chat_template_kwargs=json.dumps([1] * 2001)), False),
    ],
    ids=range(5),
)
async def test_a_messages_fields_are_counted_unparsed(budget, message, fits):
    count = Extent.of_message(
        message.SerializeToString(), message.DESCRIPTOR, 2000, Account(budget)
    )
    if fits:
        assert (await count).bytes > 0
    else:
        with pytest.raises(InvalidRequest, match="--max-json-values"):
            await count


json_values = st.recursive(
    st.none() | st.integers() | st.text() | st.just('😀"\n' * 9000) | st.just([1] * 70),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(json_values)
def test_fragments_add_up_to_the_json(value):
    lazy = {"a": value, "b": (Large(c=iter([value])) for _ in range(2))}
    assert b"".join(json_fragments(lazy)) == to_json({"a": value, "b": [{"c": [value]}] * 2})


async def test_a_transcript_gives_back_what_was_streamed_and_is_charged_first(budget):
    (logprob,) = array("f", [-0.1])
    deltas = [
        Delta(0, 5, "é", (), logprob, ((5, logprob), (6, -9999.0)), None, None, "hm"),
        Delta(0, 7, "!", (CallDelta(0, "id", "f", "{"),), 0.0, (), None, None),
        Delta(0, 8, "", (CallDelta(0, arguments="}"),), -1.0, ((8, -1.0),), "tool_calls", None),
    ]
    transcripts = Transcripts(Account(budget), 2)
    with pytest.raises(TooLarge, match="max_tokens"):
        await transcripts.add(Started(((1,),), 10**7))
    for output in (Started(((1,),), 3), *deltas):
        await transcripts.add(output)
    (transcript,) = transcripts.by_choice.values()
    assert [delta[4:6] for delta in transcript] == [delta[4:6] for delta in deltas]
    assert transcript.merged() == deltas[-1]._replace(
        text="é!", reasoning="hm", tool_calls=(CallDelta(0, "id", "f", "{}"),)
    )
