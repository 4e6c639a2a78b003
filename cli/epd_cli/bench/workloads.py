"""The workloads. Each sends one round of requests, and returns its figures."""

import asyncio
import bisect
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable

from epd.tasks import race, task_group
from epd_cli.bench.client import Failure, Reply, user
from epd_cli.bench.content import ROUND_WORDS
from epd_cli.bench.exactness import exactness
from epd_cli.bench.foreseeable import copy, form, prose
from epd_cli.bench.results import Figure, figure
from epd_cli.bench.round import Round
from epd_cli.bench.sweep import sweep
from epd_cli.bench.timings import gap_figures, span_s
from epd_cli.bench.traffic import mix, replay


async def text(round: Round) -> list[Figure]:
    reply = await round.timed(round.story())
    return [
        figure("One stream: time per token", reply.token_s * 1e3, "ms", headline=True),
        figure("One stream: first token", reply.first_token_s * 1e3, "ms"),
        *gap_figures("One stream", reply.gaps_s),
    ]


async def streams(round: Round) -> list[Figure]:
    name, prompts = (
        f"{round.load.streams} streams",
        [round.story() for _ in range(round.load.streams)],
    )
    async with task_group() as group:
        tasks = [group.create_task(round.timed(prompt)) for prompt in prompts]
    replies = [task.result() for task in tasks]
    rate = sum(reply.output_tokens for reply in replies) / span_s(replies)
    first_s = statistics.median(reply.first_token_s for reply in replies)
    return [
        figure(f"{name}: throughput", rate, "tokens/s", "higher", headline=True),
        figure(f"{name}: median first token", first_s * 1e3, "ms"),
        *gap_figures(name, [gap for reply in replies for gap in reply.gaps_s]),
    ]


async def context(round: Round) -> list[Figure]:
    """Only the server knows its tokenizer, so two short prompts measure it."""
    one, three = [await round.client.chat(round.story(n * ROUND_WORDS), 1) for n in (1, 3)]
    if three.prompt_tokens <= one.prompt_tokens:
        raise Failure("usage.prompt_tokens does not grow with the prompt")
    words_per_token = 2 * ROUND_WORDS / (three.prompt_tokens - one.prompt_tokens)
    wanted = round.load.context_tokens - round.load.output_tokens // 2
    words = ROUND_WORDS + int((wanted - one.prompt_tokens) * words_per_token)
    reply = await round.timed(round.story(max(words, 1)))
    name = f"Context of {round.load.context_tokens:,}"
    return [
        figure(f"{name}: time per token", reply.token_s * 1e3, "ms", headline=True),
        figure(f"{name}: first token", reply.first_token_s, "s"),
        figure(f"{name}: prompt", reply.prompt_tokens, "tokens", None),
    ]


async def photo(round: Round) -> list[Figure]:
    picture = round.content.photo()
    opening = round.question(picture)
    cold = await round.client.chat(opening, 16)
    seen_s = statistics.median(
        [await round.first_token_s(round.question(picture)) for _ in range(3)]
    )
    answer = {"role": "assistant", "content": [{"type": "text", "text": cold.text}]}
    turn_s = await round.first_token_s([*opening, answer, user("Why do you say so?")])
    return [
        figure("Unseen photo: first token", cold.first_token_s, "s", headline=True),
        figure("Unseen photo: prompt", cold.prompt_tokens, "tokens", None),
        figure("Seen photo, new question: first token", seen_s * 1e3, "ms", headline=True),
        figure("Seen photo, new question: against cold", cold.first_token_s / seen_s, "x", None),
        figure("Seen photo, next turn: first token", turn_s * 1e3, "ms"),
    ]


async def screenshot(round: Round) -> list[Figure]:
    cold_s, changed_s = [
        await round.first_token_s([user(screen, "What should I click next?")])
        for screen in round.content.screenshots()
    ]
    return [
        figure("Unseen screenshot: first token", cold_s, "s"),
        figure("Changed screenshot: first token", changed_s, "s", headline=True),
        figure("Changed screenshot: against cold", cold_s / changed_s, "x", None),
    ]


async def pause(round: Round) -> list[Figure]:
    """Two streams run from before an unseen photo is sent until after its first token."""
    question = round.question(round.content.photo())
    lanes: list[list[float]] = [[], []]
    replies: list[Reply] = []

    async def keep_streaming(lane: list[float]) -> None:
        while True:
            await round.client.chat(round.story(), round.load.context_tokens // 2, lane.append)

    async def until_all_stream(tokens: int) -> None:
        now = time.perf_counter()
        while any(len(lane) - bisect.bisect(lane, now) < tokens for lane in lanes):
            await asyncio.sleep(0.01)

    async def interrupt() -> None:
        await until_all_stream(8)
        replies.append(await round.client.chat(question, 1))
        await until_all_stream(1)

    await race(interrupt(), *map(keep_streaming, lanes))
    (reply,) = replies
    gaps_s = [
        after - before
        for lane in lanes
        for before, after in itertools.pairwise(lane)
        if after > reply.sent and before < reply.arrivals[0]
    ]
    name = "Streams beside a photo"
    return [
        *gap_figures(name, gaps_s, headline=True),
        figure("Photo beside streams: first token", reply.first_token_s, "s"),
    ]


async def video(round: Round) -> list[Figure]:
    clip = round.content.video()
    cold_s, seen_s = [await round.first_token_s(round.question(clip)) for _ in range(2)]
    return [
        figure("Unseen video: first token", cold_s, "s"),
        figure("Seen video, new question: first token", seen_s * 1e3, "ms"),
    ]


_USUAL = (text, streams, context, photo, screenshot, pause, video, mix)
DEFAULT_WORKLOADS = tuple(workload.__name__ for workload in _USUAL)
WORKLOADS: dict[str, Callable[[Round], Awaitable[list[Figure]]]] = {
    workload.__name__: workload
    for workload in (*_USUAL, copy, form, prose, replay, sweep, exactness)
}
