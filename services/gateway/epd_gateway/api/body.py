"""Reads a request's JSON within the limits."""

import asyncio
import codecs
from typing import Any

import pydantic_core
from fastapi import Request

from epd.errors import InvalidRequest
from epd.status import TooLarge
from epd_gateway.api.schema import Body, validate
from epd_gateway.settings import LimitSettings

_INLINE_BYTES = 256 << 10
"""A larger body is checked on a thread, between whose turns the streams go on."""


async def read_body(kind: type[Body], request: Request, limits: LimitSettings) -> Body:
    too_large = TooLarge(f"the body is more than {limits.max_body_bytes} bytes (--max-body-bytes)")
    if int(request.headers.get("content-length", 0)) > limits.max_body_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.max_body_bytes:
            raise too_large

    def parse() -> Body:
        return validate(kind, parse_json(body.removeprefix(codecs.BOM_UTF8), limits))

    return parse() if len(body) <= _INLINE_BYTES else await asyncio.to_thread(parse)


def parse_json(text: str | bytearray, limits: LimitSettings, param: str | None = None) -> Any:
    subject = param or "the body"
    too_deep = InvalidRequest(
        f"{subject} is nested more than {limits.max_json_depth} deep (--max-json-depth)", param
    )
    try:
        data = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidRequest(f"{subject} is not valid JSON: {error}", param) from None
    if _is_deeper(data, limits.max_json_depth):
        raise too_deep
    return data


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)
