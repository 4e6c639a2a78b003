"""Builds gateway.proto's requests from plain Python values."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from epd.v1 import gateway_pb2 as pb

Part = str | bytes | Path | pb.Image | pb.Video
"""Text, the bytes or path of a picture or a PDF, or media with a URL or a `detail`."""

_JSON_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "chat_template_kwargs")


class Options(TypedDict, total=False):
    """The fields of `Options` in gateway.proto."""

    model: str
    max_tokens: int
    min_tokens: int
    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    system_fingerprint: str
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    top_logprobs: int
    prompt_logprobs: int
    prompt_logprobs_from: int
    prediction: str
    priority: int
    cache_salt: str
    structured_outputs: pb.StructuredOutputs
    mm_processor_kwargs: Mapping[str, Any]
    media_io_kwargs: Mapping[str, Any]
    return_token_ids: bool


class ChatOptions(Options, total=False):
    """And those of `ChatRequest`."""

    tools: Sequence[pb.Tool]
    tool_choice: Literal["auto", "none", "required"]
    tool_name: str
    parallel_tool_calls: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    thinking_token_budget: int
    include_reasoning: bool
    answer_token_ids: Sequence[int]


def message(role: str, *parts: Part, tool_call_id: str = "") -> pb.Message:
    return pb.Message(role=role, parts=map(_part, parts), tool_call_id=tool_call_id)


def chat_request(items: Sequence[Part | pb.Message], options: ChatOptions) -> pb.ChatRequest:
    """Parts that follow one another make a user's message."""
    fields = _fields(options)
    sampling = {name: fields.pop(name) for name in Options.__optional_keys__ if name in fields}
    request = pb.ChatRequest(options=pb.Options(**sampling), **fields)
    user = None
    for item in items:
        if isinstance(item, pb.Message):
            request.messages.append(item)
            user = None
        else:
            user = request.messages.add(role="user") if user is None else user
            user.parts.append(_part(item))
    return request


def complete_request(
    prompts: Sequence[str | Sequence[int]], options: Options
) -> pb.CompleteRequest:
    return pb.CompleteRequest(
        prompts=[pb.Prompt(text=p) if isinstance(p, str) else pb.Prompt(tokens=p) for p in prompts],
        options=pb.Options(**_fields(options)),
    )


def _fields(options: Options) -> dict[str, Any]:
    fields: dict[str, Any] = dict(options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return fields | {name: json.dumps(fields[name]) for name in _JSON_FIELDS if name in fields}


def _part(part: Part) -> pb.Part:
    match part:
        case str():
            return pb.Part(text=part)
        case bytes():
            return pb.Part(image=pb.Image(data=part))
        case Path():
            return _part(part.read_bytes())
        case pb.Image():
            return pb.Part(image=part)
        case pb.Video():
            return pb.Part(video=part)
    raise TypeError(f"a part must be text, bytes, a Path, an Image or a Video, not {type(part)}")
