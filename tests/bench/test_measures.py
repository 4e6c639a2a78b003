"""The benchmark's arithmetic, and its reading of other servers' streams."""

import asyncio
import base64
import io
import json
import time

import av
import httpx
import pytest

from epd_cli.bench import exactness, sweep, traffic, workloads
from epd_cli.bench.client import Answer, Client, Failure, Reply, Unsupported
from epd_cli.bench.content import Content
from epd_cli.bench.recorded import Recorded
from epd_cli.bench.round import Round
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
        ([{"error": {"message": "no\x1b[2J\ntype\x9b"}}], 200, r"^no\[2J type$"),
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
    values = {
        f.name: f.value for f in traffic.figures("Mix", traffic.Outcome(replies), LoadSettings())
    }
    assert values["Mix: goodput (5 s, 100 ms a token)"] == 0.2
    assert values["Mix: requests within those limits"] == 50
    assert values["Mix: throughput"] == 1.2
    assert (values["Mix: median first token"], values["Mix: p99 first token"]) == (1, 6)
    assert values["Mix: longest gap"] == 1000


def test_the_mix_follows_its_seed_and_only_its_content_follows_the_nonce():
    def arrivals(seed, nonce):
        round = Round(None, Content(seed, nonce), LoadSettings(seed=seed))
        return traffic.mix_arrivals(round, 8, 0.6)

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

    figures = await workloads.pause(Round(Stalling(), Content(0), LoadSettings()))
    longest_ms, first_token_s = (figure.value for figure in figures[-2:])
    assert longest_ms >= first_token_s * 1e3


def test_the_video_is_four_seconds_of_distinct_frames():
    data = base64.b64decode(Content(0).video()["video_url"]["url"].partition(",")[2])
    with av.open(io.BytesIO(data)) as video:
        assert video.duration == 4 * av.time_base
        assert len({frame.to_ndarray().tobytes() for frame in video.decode()}) == 32


async def test_completions_tool_calls_and_several_choices_are_timed_by_their_tokens():
    def text(words, index, finish=None):
        return {"choices": [{"text": words, "index": index, "finish_reason": finish}]}

    tokens = [text("a", 0), text("b", 1), text("", 0), text("c", 1)]
    reply = await chat(*tokens, text("", 0, "length"), USAGE)
    assert (len(reply.arrivals), reply.text, reply.choices) == (4, "abc", 2)
    assert reply.token_s == reply.arrivals[-1] - reply.arrivals[0]  # two tokens each: one step
    assert len((await chat(chunk(tool_calls=[{}]), chunk(tool_calls=[{}]), USAGE)).arrivals) == 2


class Recording:
    """Refuses the bodies that ask for it."""

    def __init__(self):
        self.bodies = []

    async def stream(self, route, body):
        self.bodies.append(body)
        if body.get("refuse"):
            raise Unsupported("HTTP 400: no")
        return Reply(0, [1], "", 5, 1)


async def test_each_pass_over_a_file_has_its_own_salt_and_keeps_the_users_apart():
    file = [Recorded(name, "completions", {"cache_salt": name[:1]}) for name in ("a1", "a2", "b")]
    round = Round(Recording(), Content(0), LoadSettings(), file)
    for _ in range(2):
        for _, ask in traffic.recorded(round, 6, 1):
            await ask()
    salts = [body["cache_salt"] for body in round.client.bodies]
    assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 3, 5, 6, 6, 8, 9, 9, 11]


async def test_a_refused_request_of_a_replay_is_named_and_counts_as_late(capsys):
    file = [Recorded("fine", "completions", {}), Recorded("bad", "completions", {"refuse": True})]
    round = Round(Recording(), Content(0), LoadSettings(mix_rate=1000), file)
    values = {figure.name: figure.value for figure in await traffic.replay(round)}
    assert (values["Replay: failed"], values["Replay: requests within those limits"]) == (1, 50)
    assert "'bad': HTTP 400: no" in capsys.readouterr().err


@pytest.mark.parametrize("capacity", [0.13, 0.5, 1, 1.01, 7, 99])
async def test_a_sweep_ends_within_a_tenth_below_the_capacity(capacity):
    tried = []

    async def passes(rate):
        tried.append(rate)
        return rate <= capacity

    assert capacity / 1.1 <= await sweep.highest_passing(passes, 1, 100) <= capacity
    assert len(tried) == len(set(tried)) <= 11


async def test_a_sweep_stops_at_its_bounds():
    async def passes(rate):
        return rate < 0.1 or rate >= 2

    assert await sweep.highest_passing(passes, 2, 5) == 5
    with pytest.raises(Failure, match=r"even at 0\.125 requests a second"):
        await sweep.highest_passing(passes, 1, 5)


async def test_exactness_counts_what_a_cache_and_a_batch_change():
    class Drifting:
        """A cache changes the logprobs of long prompts, and company changes every text."""

        def __init__(self):
            self.seen, self.running = [], 0

        async def answer(self, messages, tokens):
            if len(messages[0]["content"]) > 1:
                raise Unsupported("text only")
            self.running += 1
            await asyncio.sleep(0)
            is_cached = messages in self.seen and len(messages[0]["content"][0]["text"]) > 600
            answer = Answer("crowded" if self.running > 1 else "alone", (-1 - 1e-7 * is_cached,))
            await asyncio.sleep(0)
            self.running -= 1
            self.seen.append(messages)
            return answer

    figures = await exactness.exactness(Round(Drifting(), Content(0), LoadSettings()))
    assert [figure.value for figure in figures] == [32, 0, 0, 8, 32, 32]


def test_a_server_without_logprobs_is_not_credited_with_equal_ones():
    answers = [Answer("a", ())]
    assert [each.name for each in exactness.changes("X", answers, answers)] == ["X: changed text"]
