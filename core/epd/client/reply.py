"""A whole reply, collected from its stream."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from epd.v1 import decode_pb2
from epd.v1 import gateway_pb2 as pb


@dataclass(frozen=True)
class Choice:
    deltas: tuple[pb.Delta, ...]  # one per token, with its id and logprobs

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas)

    @property
    def reasoning_content(self) -> str:
        return "".join(delta.reasoning_content for delta in self.deltas)

    @property
    def token_ids(self) -> list[int]:
        return [delta.token for delta in self.deltas if delta.token >= 0]

    @property
    def finish_reason(self) -> str:
        """One of "stop", "length" and "tool_calls"."""
        name = decode_pb2.FinishReason.Name(self.deltas[-1].finish_reason)
        return name.removeprefix("FINISH_REASON_").lower()

    @property
    def tool_calls(self) -> list[pb.ToolCall]:
        calls: dict[int, pb.ToolCall] = {}
        for piece in (piece for delta in self.deltas for piece in delta.tool_calls):
            first = pb.ToolCall(index=piece.index, id=piece.id, name=piece.name)
            calls.setdefault(piece.index, first).arguments += piece.arguments
        return list(calls.values())

    @property
    def message(self) -> pb.Message:
        """For the next turn's history."""
        return pb.Message(
            role="assistant",
            parts=[pb.Part(text=self.text)],
            reasoning_content=self.reasoning_content,
            tool_calls=self.tool_calls,
        )


@dataclass(frozen=True)
class Reply:
    choices: tuple[Choice, ...]
    usage: pb.Usage
    prompt_token_ids: tuple[tuple[int, ...], ...]  # under `return_token_ids`
    prompt_logprobs: Mapping[int, list[pb.PromptLogprobs.Entry]] = field(default_factory=dict)
    """By prompt, from 0: its tokens that were scored."""

    @property
    def system_fingerprint(self) -> str:
        return self.usage.system_fingerprint

    @property
    def seed(self) -> int:
        """The request's, or the one that was drawn for it."""
        return self.usage.seed

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning_content(self) -> str:
        return self.choices[0].reasoning_content


def collect(events: Iterable[pb.ChatResponse | pb.CompleteResponse]) -> Reply:
    deltas: dict[int, list[pb.Delta]] = {}
    scored: dict[int, list[pb.PromptLogprobs.Entry]] = {}
    prompts, usage = [], pb.Usage()
    for event in events:
        if event.HasField("delta"):
            deltas.setdefault(event.delta.choice, []).append(event.delta)
        elif event.HasField("prompt"):
            prompts.append(tuple(event.prompt.tokens))
        elif event.HasField("prompt_logprobs"):
            piece = event.prompt_logprobs
            scored.setdefault(piece.prompt, []).extend(piece.entries)
        elif event.HasField("usage"):
            usage = event.usage
    choices = tuple(Choice(tuple(deltas[index])) for index in sorted(deltas))
    return Reply(choices, usage, tuple(prompts), scored)
