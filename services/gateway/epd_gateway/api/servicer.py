"""GatewayService: the pipeline over gRPC."""

import asyncio
import secrets
from typing import Any

from epd import wire
from epd.errors import InvalidRequest
from epd.plan import MAX_LOGPROBS
from epd.v1 import decode_pb2, gateway_pb2
from epd.v1.gateway_pb2 import ChatRequest, ChatResponse
from epd_gateway.api.schema import Role, validate
from epd_gateway.pipeline import Pipeline
from epd_gateway.request import Delta, Image, Media, Message, Options, Request, Video

SERVICE = gateway_pb2.DESCRIPTOR.services_by_name["GatewayService"]


class GatewayServicer:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def Chat(self, request: ChatRequest, context: Any) -> None:
        writing = asyncio.Lock()  # gRPC allows one write at a time, and choices run together

        async def emit(delta: Delta) -> None:
            async with writing:
                await context.write(ChatResponse(delta=_delta(delta)))

        with self._pipeline.admit():
            summary = await self._pipeline.generate(_request(request), emit)
        usage = ChatResponse.Usage(
            prompt_tokens=summary.prompt_tokens,
            completion_tokens=summary.completion_tokens,
            cached_tokens=summary.cached_tokens,
        )
        await context.write(ChatResponse(usage=usage))


def _request(request: ChatRequest) -> Request:
    options = wire.set_fields(request.options)
    if not request.messages:
        raise InvalidRequest("messages must not be empty")
    if options.get("top_logprobs", 0) > MAX_LOGPROBS:
        raise InvalidRequest(f"top_logprobs must be at most {MAX_LOGPROBS}")
    messages = tuple(
        Message(
            validate(Role, {"role": message.role}).template_role,
            tuple(_part(p, f"messages[{i}].parts[{j}]") for j, p in enumerate(message.parts)),
        )
        for i, message in enumerate(request.messages)
    )
    request_id = f"grpc-{secrets.token_hex(12)}"
    return Request(request_id, messages, validate(Options, options), options.get("top_logprobs"))


def _part(part: gateway_pb2.Part, param: str) -> str | Media:
    if part.HasField("video"):
        return Video(part.video.data, f"{param}.video")
    if not part.HasField("image"):
        return part.text
    if part.image.detail not in ("", "auto", "low", "high"):
        raise InvalidRequest(f"{param}.image.detail must be 'auto', 'low' or 'high'")
    return Image(part.image.data, "low" if part.image.detail == "low" else "high", f"{param}.image")


def _delta(delta: Delta) -> ChatResponse.Delta:
    reason = delta.finish_reason or "unspecified"
    return ChatResponse.Delta(
        choice=delta.choice,
        text=delta.text,
        token=delta.token,
        logprob=delta.logprob,
        top_logprobs=[decode_pb2.Logprob(token=t, logprob=p) for t, p in delta.top_logprobs],
        finish_reason=decode_pb2.FinishReason.Value(f"FINISH_REASON_{reason.upper()}"),
    )
