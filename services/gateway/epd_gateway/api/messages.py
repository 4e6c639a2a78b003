"""Converts between gateway.proto and the pipeline's values, by the same rules as REST."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message as Proto

from epd import wire
from epd.errors import InvalidRequest
from epd.plan import MAX_LOGPROBS
from epd.v1 import decode_pb2
from epd.v1 import gateway_pb2 as pb
from epd_gateway.api.body import parse_json
from epd_gateway.api.chat_schema import MessageHead
from epd_gateway.api.prompt_logprobs import pieces
from epd_gateway.api.schema import CompletionBody
from epd_gateway.api.score_schema import ScoreFields
from epd_gateway.lenient import validate
from epd_gateway.output import Delta, Origin, PromptScores, Summary
from epd_gateway.request import ChatOptions, Image, Media, Message, Options, Request, Video
from epd_gateway.settings import LimitSettings

_JSON_FIELDS = {
    "chat_template_kwargs",
    "json",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "parameters",
}


def chat_request(request: pb.ChatRequest, limits: LimitSettings) -> Request:
    if not request.messages:
        raise InvalidRequest("messages must not be empty", "messages")
    messages = tuple(_message(m, f"messages[{i}]") for i, m in enumerate(request.messages))
    options = _fields(request.options, limits)
    chat = _fields(request, limits, skip=("messages", "options"))
    chat["tools"] = [{"function": _fields(tool, limits)} for tool in request.tools]
    if request.tool_name:
        chat["tool_choice"] = {"function": {"name": request.tool_name}}
    logprobs = options.get("top_logprobs")
    if (logprobs or 0) > MAX_LOGPROBS:
        raise InvalidRequest(f"top_logprobs must be at most {MAX_LOGPROBS}", "top_logprobs")
    scoring = validate(ScoreFields, options).scoring(answer=request.answer_token_ids)
    return Request(
        messages, validate(Options, options), logprobs, validate(ChatOptions, chat), scoring=scoring
    )


def completion_requests(request: pb.CompleteRequest, limits: LimitSettings) -> list[Request]:
    body = _fields(request.options, limits) | _fields(request, limits, ("prompts", "options"))
    body["prompt"] = [list(prompt.tokens) or prompt.text for prompt in request.prompts]
    body["logprobs"] = body.get("top_logprobs")
    if any(prompt.tokens and prompt.text for prompt in request.prompts):
        raise InvalidRequest("a prompt has either text or tokens", "prompts")
    return validate(CompletionBody, body).requests()


def _fields(message: Proto, limits: LimitSettings, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    fields = {name: value for name, value in wire.set_fields(message).items() if name not in skip}
    for name, value in fields.items():
        if name in _JSON_FIELDS:
            fields[name] = parse_json(value, limits, name)
        elif isinstance(value, Proto):
            fields[name] = _fields(value, limits)
    return fields


def _message(message: pb.Message, param: str) -> Message:
    head = wire.set_fields(message)
    head["tool_calls"] = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    parts = tuple(_part(part, f"{param}.parts[{j}]") for j, part in enumerate(message.parts))
    return validate(MessageHead, head, param).message(parts)


def _part(part: pb.Part, param: str) -> str | Media:
    if part.HasField("video"):
        return Video(part.video.url or part.video.data, f"{param}.video")
    if not part.HasField("image"):
        return part.text
    image, param = part.image, f"{param}.image"
    if image.detail not in ("", "auto", "low", "high", "original"):
        raise InvalidRequest(f"{param}.detail must be 'auto', 'low' or 'high'", f"{param}.detail")
    return Image(image.url or image.data, "low" if image.detail == "low" else "high", param)


def delta_message(delta: Delta, origin: Origin) -> pb.Delta:
    reason, stop = delta.finish_reason or "unspecified", delta.stop_reason
    return pb.Delta(
        system_fingerprint=origin.system_fingerprint,
        seed=origin.seeds[0],
        choice=delta.choice,
        text=delta.text,
        reasoning_content=delta.reasoning,
        token=delta.token,
        logprob=delta.logprob,
        top_logprobs=[decode_pb2.Logprob(token=t, logprob=p) for t, p in delta.top_logprobs],
        finish_reason=decode_pb2.FinishReason.Value(f"FINISH_REASON_{reason.upper()}"),
        stop_string=stop if isinstance(stop, str) else "",
        tool_calls=[
            pb.ToolCall(index=c.index, id=c.id or "", name=c.name or "", arguments=c.arguments)
            for c in delta.tool_calls
        ],
    )


def score_messages(scores: PromptScores) -> Iterator[pb.PromptLogprobs]:
    entries = (
        pb.PromptLogprobs.Entry(
            index=index,
            token=token,
            logprob=logprob,
            rank=rank,
            top_logprobs=[decode_pb2.Logprob(token=t, logprob=p) for t, p in top],
        )
        for index, (token, logprob, rank, top) in enumerate(scores)
        if logprob is not None
    )
    return (pb.PromptLogprobs(prompt=scores.prompt, entries=piece) for piece in pieces(entries))


def usage_message(summary: Summary) -> pb.Usage:
    return pb.Usage(
        system_fingerprint=summary.origin.system_fingerprint,
        seed=summary.origin.seeds[0],
        prompt_tokens=summary.prompt_tokens,
        completion_tokens=summary.completion_tokens,
        reasoning_tokens=summary.reasoning_tokens,
        accepted_prediction_tokens=summary.accepted_prediction_tokens,
        rejected_prediction_tokens=summary.rejected_prediction_tokens,
        speculated_tokens=summary.speculated_tokens,
        cached_tokens=summary.cached_tokens,
        units_encoded=summary.units_encoded,
        units_reused=summary.units_reused,
        recoveries=summary.recoveries,
        media_sizes=[pb.Usage.Size(width=w, height=h) for w, h in summary.media_sizes],
        stage_seconds=summary.stage_seconds,
        timeline=[pb.Usage.Event(**asdict(entry)) for entry in summary.timeline],
    )
