"""Workloads for speculation: a copy and a form, which can be foreseen, and prose, which cannot.

A copy and a form end by themselves, and are checked, since a model that loops is foreseeable too.
"""

import contextlib
import difflib
import json
from typing import Any

from epd.tasks import task_group
from epd_cli.bench.client import CHAT, Message, Reply, user
from epd_cli.bench.results import Figure, figure
from epd_cli.bench.round import Round
from epd_cli.bench.timings import span_s

_MOST_TOKENS = 200

_NOTICE = (
    "The {building} on {street} Street will close for repairs on {day} March and open again at the "
    "end of April. During that time, visitors can leave their post at the town hall, where a box "
    "stands beside the main door. Nothing will be charged while the work goes on. The {hobby} club "
    "will meet in the school across the road, on the same day and at the same hour as usual."
)
_PERSON = (
    "{first_name} {last_name} is {age} years old and lives in {city}, {country}. She works as a "
    "{job_title} at the company {company}. She speaks {language}, her hobby is {hobby}, and she is "
    "married."
)
_HOBBIES = ("chess", "tennis", "cooking", "painting")
_PLACES = (("Oslo", "Norway"), ("Lyon", "France"), ("Porto", "Portugal"), ("Osaka", "Japan"))
_TYPES = {str: "string", int: "integer", bool: "boolean"}


async def copy(round: Round) -> list[Figure]:
    """The second request also gives the text as its `prediction`."""
    pick = round.content.pick
    text = _NOTICE.format(
        building=pick(("library", "museum", "theatre", "church")),
        street=pick(("Mill", "King", "Bridge", "Market")),
        day=pick(range(10, 29)),
        hobby=pick(_HOBBIES),
    )
    messages = [user(f'Repeat the following text exactly:\n\n"{text}"')]
    plain = await _finished(round, messages)
    predicted = await _finished(round, messages, prediction={"type": "content", "content": text})
    likeness = difflib.SequenceMatcher(None, text.split(), plain.text.strip('" ').split()).ratio()
    return [
        figure("Copy: time per token", plain.token_s * 1e3, "ms", headline=True),
        figure("Copy with a prediction: time per token", predicted.token_s * 1e3, "ms"),
        figure("Copy: reply", plain.output_tokens, "tokens", None),
        figure("Copy: words right", 100 * likeness, "%", None),
    ]


async def form(round: Round) -> list[Figure]:
    """Fills a JSON schema of ten fields from three sentences."""
    pick = round.content.pick
    city, country = pick(_PLACES)
    person = {
        "first_name": pick(("Anna", "Maria", "Sofia", "Laura")),
        "last_name": pick(("Berg", "Silva", "Martin", "Weber")),
        "age": pick(range(25, 65)),
        "city": city,
        "country": country,
        "job_title": pick(("nurse", "teacher", "designer", "chemist")),
        "company": pick(("Northfield", "Bluebird", "Redstone", "Greenway")),
        "language": pick(("English", "Spanish", "German", "Italian")),
        "hobby": pick(_HOBBIES),
        "is_married": True,
    }
    schema = {
        "type": "object",
        "properties": {name: {"type": _TYPES[type(value)]} for name, value in person.items()},
        "required": list(person),
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    ask = f"Extract the details of this person as JSON.\n\n{_PERSON.format(**person)}"
    reply = await _finished(round, [user(ask)], response_format=wanted)
    return [
        figure("JSON form: time per token", reply.token_s * 1e3, "ms", headline=True),
        figure("JSON form: whole reply", (reply.arrivals[-1] - reply.sent) * 1e3, "ms"),
        figure("JSON form: reply", reply.output_tokens, "tokens", None),
        figure("JSON form: right", fields_right(reply.text, person), "fields of 10", None),
    ]


async def prose(round: Round) -> list[Figure]:
    """Sampled stories, alone and together. The other workloads' greedy ones often loop."""

    def story() -> dict[str, Any]:
        length = {"max_tokens": round.load.output_tokens, "ignore_eos": True}
        seed = round.content.pick(range(2**31))
        return {"messages": round.story(), "temperature": 1, "seed": seed, **length}

    alone = await round.client.stream(CHAT, story())
    async with task_group() as group:
        bodies = [story() for _ in range(round.load.streams)]
        tasks = [group.create_task(round.client.stream(CHAT, body)) for body in bodies]
    replies = [task.result() for task in tasks]
    rate = sum(reply.output_tokens for reply in replies) / span_s(replies)
    return [
        figure("Prose: time per token", alone.token_s * 1e3, "ms", headline=True),
        figure(f"Prose, {len(replies)} streams: throughput", rate, "tokens/s", "higher"),
    ]


def fields_right(text: str, wanted: dict[str, object]) -> int:
    with contextlib.suppress(ValueError):
        if isinstance(given := json.loads(text), dict):
            return sum(str(given.get(k)).lower() == str(v).lower() for k, v in wanted.items())
    return 0


async def _finished(round: Round, messages: list[Message], **fields: object) -> Reply:
    body = {"messages": messages, "max_tokens": _MOST_TOKENS, "temperature": 0, **fields}
    return await round.client.stream(CHAT, body)
