"""An answer that is a list of blocks: the thinking, the text, and each tool call.

A whole reply is made of the same blocks as a streamed one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from epd.errors import RequestError
from epd_gateway.api.answer import Generate, Json
from epd_gateway.api.details import stats
from epd_gateway.api.schema import GenerationBody
from epd_gateway.api.sse import EventStream
from epd_gateway.api.transcript import Transcript, Transcripts
from epd_gateway.output import CallDelta, Delta, Origin, Output, Summary
from epd_gateway.text.tokenizer import Tokenizer

Body = TypeVar("Body", bound=GenerationBody)
Kind = Literal["thought", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: CallDelta | None  # the first piece, which has its id and name
    start: int  # its tokens are those from here
    end: int  # to here. They include the silent ones before its first text
    data: bytearray = field(default_factory=bytearray)  # its text, or the call's arguments
    is_cut: bool = True  # until the next block begins, or the model ends the reply

    @property
    def text(self) -> str:
        return self.data.decode()


class BlockAnswer(ABC, Generic[Body]):
    """An API says what its reply is, and which events tell of each change to the blocks.

    `Transcripts` charges for a text and for the copies that a reply makes, which these are.
    """

    _transcripts: Transcripts
    _origin: Origin
    _last: Delta

    def __init__(self, id: str, model: str, tokenizer: Tokenizer, body: Body) -> None:
        self._id = id
        self._model = model
        self._tokenizer = tokenizer
        self._body = body
        self._blocks: list[Block] = []
        self._placed = 0  # tokens that are in blocks, or that are thinking

    async def collect(self, generate: Generate, transcripts: Transcripts) -> Json:
        async def keep(output: Output) -> None:
            if delta := await self._take(output):
                for _ in self._changes(delta):
                    pass

        self._transcripts = transcripts
        return self._whole(await generate(keep))

    async def stream(
        self, generate: Generate, transcripts: Transcripts, events: EventStream
    ) -> None:
        async def write(output: Output) -> None:
            if not (delta := await self._take(output)):
                return
            if not events.begun:
                await self._write(events, self._began())
            for change in self._changes(delta):
                await self._write(events, change)

        self._transcripts = transcripts
        await self._write(events, self._ended(await generate(write)))
        await events.close()

    async def break_off(self, error: RequestError, events: EventStream) -> None:
        await self._write(events, self._failed(error))
        await events.close()

    @property
    def _tokens(self) -> Transcript:
        return self._transcripts.by_choice[0]

    def _causes(self) -> Json:
        return self._origin.fields()

    def _details(self, summary: Summary) -> Json:
        """What the request's `return_*` fields add."""
        details: Json = {"stats": stats(summary)} if self._body.return_stats else {}
        if self._body.return_token_ids:
            details["prompt_token_ids"] = self._transcripts.prompts[0]
            details["token_ids"] = (delta.token for delta in self._tokens)
        return details

    async def _take(self, output: Output) -> Delta | None:
        await self._transcripts.add(output)
        if isinstance(output, Origin):
            self._origin = output
        return output if isinstance(output, Delta) else None

    async def _write(self, stream: EventStream, events: Iterable[Json]) -> None:
        for event in events:
            await stream.write_named(event)

    def _changes(self, delta: Delta) -> Iterator[Iterator[Json]]:
        """Applies `delta`. The events of each change are made only if they are read, at once."""
        self._last = delta
        if delta.reasoning is not None:
            self._placed = len(self._tokens)
        pieces = list(_pieces(delta))
        block = self._blocks[-1] if self._blocks else None
        in_text = block is not None and block.kind == "text"
        if not pieces and (in_text or (block is None and delta.finish_reason)):
            pieces = [("text", "", None)]  # it has a logprob, or is all of an empty reply
        for kind, text, call in pieces:
            if block is None or kind != block.kind or call:
                if block:
                    block.is_cut = False
                    yield self._closed(block)
                block = Block(kind, len(self._blocks), call, self._placed, self._placed)
                self._blocks.append(block)
                yield self._opened(block)
            block.data += text.encode()
            first, block.end = block.end, len(self._tokens)
            self._placed = block.end
            yield self._grew(block, text, first)
        if block and delta.finish_reason:
            block.is_cut = delta.finish_reason == "length" or (
                block.kind == "call" and delta.finish_reason != "tool_calls"
            )
            yield self._closed(block)

    @abstractmethod
    def _whole(self, summary: Summary) -> Json: ...

    @abstractmethod
    def _began(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str, first: int) -> Iterator[Json]:
        """By `text`, which may be empty, and by the tokens from `first`."""

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self, summary: Summary) -> Iterator[Json]: ...

    @abstractmethod
    def _failed(self, error: RequestError) -> Iterator[Json]: ...


def _pieces(delta: Delta) -> Iterator[tuple[Kind, str, CallDelta | None]]:
    """In the order in which they were written. A piece that begins a call comes with it."""
    if delta.reasoning:
        yield "thought", delta.reasoning, None
    yield from (("call", call.arguments, None) for call in delta.tool_calls if not call.name)
    if delta.text:
        yield "text", delta.text, None
    yield from (("call", call.arguments, call) for call in delta.tool_calls if call.name)
