"""The benchmark's arithmetic, and its reading of other servers' streams."""

import asyncio
import base64
import io
import json
import time

import av
import httpx
import pytest

from epd_cli.bench import workloads
from epd_cli.bench.client import Client, Failure, Reply, Unsupported
from epd_cli.bench.content import Content
from epd_cli.bench.settings import LoadSettings

USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 4}}


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}], "usage": None}


async def chat(*events, status=200):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    transport = httpx.MockTransport(lambda request: httpx.Response(status, text=body))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1/v1/") as http:
        return await Client(http, "model").chat([], 4)


async def test_chunks_of_only_a_role_or_a_finish_reason_are_not_tokens():
    tokens = [chunk(content="a"), chunk(content=""), chunk(content="bc")]
    reply = await chat(chunk(role="assistant", content=""), *tokens, chunk("length"), USAGE)
    assert (len(reply.arrivals), reply.text, reply.output_tokens) == (3, "abc", 4)
    assert len((await chat(chunk("length", role="assistant", content=""), USAGE)).arrivals) == 1


@pytest.mark.parametrize(
    ("events", "status", "message"),
    [
        ([chunk(content="a")], 200, "without usage"),
        ([USAGE], 200, "without a token"),
        ([chunk(content="a"), {"error": {"message": "it broke"}}], 200, "^it broke$"),
        ([["a"]], 200, "not in OpenAI's shape"),
        ([], 503, "HTTP 503"),
    ],
)
async def test_a_broken_stream_is_a_failure(events, status, message):
    with pytest.raises(Failure, match=message) as failure:
        await chat(*events, status=status)
    assert not isinstance(failure.value, Unsupported)


def test_goodput_counts_requests_within_both_limits():
    replies = [
        Reply(0, [1, 1.1, 1.2], "", 5, 5),  # two tokens a chunk
        Reply(0, [6, 6.05], "", 5, 2),  # starts late
        Reply(8, [9, 10], "", 5, 3),  # runs slowly
        Reply(2, [3, 3.05], "", 5, 2),
    ]
    values = {f.name: f.value for f in workloads.mix_figures(replies, LoadSettings())}
    assert values["Mix: goodput (5 s, 100 ms a token)"] == 0.2
    assert values["Mix: requests within those limits"] == 50
    assert values["Mix: throughput"] == 1.2
    assert (values["Mix: median first token"], values["Mix: p99 first token"]) == (1, 6)
    assert values["Mix: longest gap"] == 1000


def test_the_mix_follows_its_seed_and_only_its_content_follows_the_nonce():
    def arrivals(seed, nonce):
        load = LoadSettings(seed=seed, mix_requests=8)
        return workloads.mix_arrivals(workloads.Round(None, Content(seed, nonce), load))

    def shape(arrivals):
        return [(at_s, len(chat[0]["content"][-1]["text"].split())) for at_s, chat in arrivals]

    first, other = arrivals(0, 1), arrivals(0, 2)
    assert first == arrivals(0, 1)
    assert shape(first) == shape(other) != shape(arrivals(1, 1))
    assert all(a != b for a, b in zip(first, other, strict=True))


async def test_the_pause_includes_a_stall_that_ends_after_the_photos_first_token():
    class Stalling:
        running = asyncio.Lock()

        async def chat(self, messages, tokens, on_token=None):
            while on_token:
                async with self.running:
                    on_token(time.perf_counter())
                await asyncio.sleep(0.001)
            async with self.running:
                sent = time.perf_counter()
                await asyncio.sleep(0.2)
                return Reply(sent, [time.perf_counter()], "", 5, 1)

    figures = await workloads.pause(workloads.Round(Stalling(), Content(0), LoadSettings()))
    longest_ms, first_token_s = (figure.value for figure in figures[-2:])
    assert longest_ms >= first_token_s * 1e3


def test_the_video_is_four_seconds_of_distinct_frames():
    data = base64.b64decode(Content(0).video()["video_url"]["url"].partition(",")[2])
    with av.open(io.BytesIO(data)) as video:
        assert video.duration == 4 * av.time_base
        assert len({frame.to_ndarray().tobytes() for frame in video.decode()}) == 32
