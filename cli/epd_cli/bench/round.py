"""What a workload is given: a server, content that it has not seen, and the settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from epd_cli.bench.client import Client, Failure, Message, Part, Reply, user
from epd_cli.bench.content import Content
from epd_cli.bench.recorded import Recorded
from epd_cli.bench.settings import LoadSettings


@dataclass(frozen=True)
class Round:
    client: Client
    content: Content
    load: LoadSettings
    recorded: Sequence[Recorded] = ()  # the requests of --requests

    def story(self, words: int = 16) -> list[Message]:
        """The new words come first, so that no cached prefix helps."""
        return [user(f"{self.content.words(words)}. Tell a long story with these words.")]

    def question(self, media: Part) -> list[Message]:
        return [user(media, f"{self.content.words(6)}: which of these do you see?")]

    async def timed(self, messages: list[Message]) -> Reply:
        reply = await self.client.chat(messages, self.load.output_tokens)
        if reply.output_tokens != self.load.output_tokens:
            raise Failure(
                f"a reply had {reply.output_tokens} tokens of {self.load.output_tokens}: "
                "the server must honour ignore_eos"
            )
        return reply

    async def first_token_s(self, messages: list[Message]) -> float:
        return (await self.client.chat(messages, 1)).first_token_s
