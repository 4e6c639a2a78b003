"""Counts the answers that change when the same requests are sent again."""

from collections.abc import Sequence

from epd.tasks import task_group
from epd_cli.bench.client import Answer, Message, Unsupported
from epd_cli.bench.results import Figure, figure
from epd_cli.bench.round import Round
from epd_cli.console import say

_PHOTO_EVERY = 16
_LENGTHS = (8, 24, 60, 150)
"""In words: from a prompt that fills no block to one that fills many."""


async def exactness(round: Round) -> list[Figure]:
    """Each request goes alone and unseen, then alone again, and then with all the others."""

    async def ask(messages: list[Message]) -> Answer:
        return await round.client.answer(messages, round.load.output_tokens)

    count = round.load.exactness_requests
    chats: list[list[Message]] = []
    cold: list[Answer] = []
    try:
        for _ in range(count // _PHOTO_EVERY):
            question = round.question(round.content.photo())
            cold.append(await ask(question))
            chats.append(question)
    except Unsupported as refusal:
        say(f"  Text alone is sent, since a photo was refused: {refusal}")
    photos = len(chats)
    chats += [round.story(_LENGTHS[n % len(_LENGTHS)]) for n in range(count - photos)]
    cold += [await ask(chat) for chat in chats[photos:]]

    warm = [await ask(chat) for chat in chats]
    async with task_group() as group:
        batched = [group.create_task(ask(chat)) for chat in chats]
    return [
        figure("Exactness: sent", count, "requests", None),
        figure("Exactness: with a photo", photos, "requests", None),
        *changes("Sent again", cold, warm),
        *changes("Sent together", cold, [task.result() for task in batched]),
    ]


def changes(name: str, before: Sequence[Answer], after: Sequence[Answer]) -> list[Figure]:
    pairs = list(zip(before, after, strict=True))
    texts = sum(old.text != new.text for old, new in pairs)
    figures = [figure(f"{name}: changed text", texts, "answers")]
    if all(old.logprobs for old in before):
        changed = sum(old != new for old, new in pairs)
        figures.append(figure(f"{name}: changed text or logprobs", changed, "answers"))
    return figures
