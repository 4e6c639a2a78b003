"""Reads a request's JSON within the limits."""

from typing import Any

import pydantic_core
from fastapi import Request

from epd.errors import InvalidRequest
from epd_gateway.api.errors import TooLarge
from epd_gateway.settings import LimitSettings


async def read_json(request: Request, limits: LimitSettings) -> Any:
    too_large = TooLarge(f"the body is more than {limits.max_body_bytes} bytes (--max-body-bytes)")
    if int(request.headers.get("content-length", 0)) > limits.max_body_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.max_body_bytes:
            raise too_large

    too_deep = InvalidRequest(
        f"the JSON is nested more than {limits.max_json_depth} deep (--max-json-depth)"
    )
    if body.startswith(b"\xef\xbb\xbf"):
        del body[:3]
    try:
        data = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if _is_deeper(data, limits.max_json_depth):
        raise too_deep
    return data


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)
