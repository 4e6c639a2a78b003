"""Reads a request's JSON within the limits. Each piece is counted and charged as it arrives."""

import asyncio
import codecs
import contextlib
import io
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeVar

import pydantic_core
from fastapi import Request

from epd.errors import InvalidRequest
from epd.status import TooLarge
from epd_gateway.api.extent import Extent
from epd_gateway.budget import Account
from epd_gateway.pipeline import Pipeline
from epd_gateway.settings import LimitSettings

T = TypeVar("T")

_PIECE_BYTES = 256 << 10
_SHORT_BYTES = 8 << 10
"""Every connection may hold this much of a body that is unfinished."""
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_WHAT = "the body"


@contextlib.asynccontextmanager
async def admitted(
    request: Request, pipeline: Pipeline, convert: Callable[[Any], T]
) -> AsyncIterator[tuple[T, Account]]:
    """Yields what `convert` makes of the JSON. The request takes its place once it is all here."""
    limits = pipeline.limits
    pipeline.check_place()
    with pipeline.budget.account() as account:
        extent = Extent(pipeline.most_values)
        text = await _read(request, limits, account, extent)
        with pipeline.place():
            with text:
                parsed = await extent.parse(
                    account, lambda: convert(parse_json(text.getvalue(), limits)), extent.bytes
                )
            yield parsed, account


async def _read(
    request: Request, limits: LimitSettings, account: Account, extent: Extent
) -> io.BytesIO:
    declared = int(request.headers.get("content-length", 0))
    _check_size(declared, limits)
    account.check(declared, _WHAT)  # not taken: an upload that stalls holds only what it has sent
    text, decoder = io.BytesIO(), codecs.getincrementaldecoder("utf-8-sig")()
    try:
        async with contextlib.aclosing(_pieces(request, limits)) as pieces:
            async for piece in pieces:
                _check_size(extent.bytes + len(piece), limits)
                extent.add_json(checked := decoder.decode(piece).encode())
                if extent.bytes > _SHORT_BYTES and extent.bytes != declared:
                    to_come = max(declared - extent.bytes, 0)
                    account.check(len(checked) + to_come, _WHAT, unfinished=True)
                account.take(len(checked), _WHAT)
                text.write(checked)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"the body is not UTF-8, as JSON must be: {error.reason} near byte "
            f"{extent.bytes + error.start}. Send it as UTF-8, and not as Latin-1 or UTF-16"
        ) from None
    except zlib.error as error:
        raise InvalidRequest(f"the body is not what its Content-Encoding says: {error}") from None
    return text


async def _pieces(request: Request, limits: LimitSettings) -> AsyncGenerator[bytes]:
    coding = request.headers.get("content-encoding", "").strip().lower()
    if coding in ("br", "zstd", "compress") or "," in coding:
        raise InvalidRequest(f"Content-Encoding {coding[:40]} is not supported; use gzip or none")
    if coding not in ("gzip", "x-gzip", "deflate"):  # some clients put a charset there
        async for chunk in request.stream():
            yield chunk
        return
    inflater, received = zlib.decompressobj(_GZIP_OR_ZLIB), 0
    async for chunk in request.stream():
        _check_size(received := received + len(chunk), limits)
        while piece := inflater.decompress(chunk, _PIECE_BYTES):
            yield piece
            chunk = inflater.unconsumed_tail
            await asyncio.sleep(0)
        if inflater.unused_data:
            raise zlib.error("more data follows its end")
    if not inflater.eof:
        raise zlib.error("it is cut off")


def _check_size(size: int, limits: LimitSettings) -> None:
    if size > limits.max_body_bytes:
        raise TooLarge(f"the body is more than {limits.max_body_bytes} bytes (--max-body-bytes)")


def parse_json(text: str | bytes, limits: LimitSettings, param: str | None = None) -> Any:
    subject = param or "the body"
    too_deep = f"{subject} is nested more than {limits.max_json_depth} deep (--max-json-depth)"
    try:
        data = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        reason, _, place = str(error).partition(" at ")
        if "recursion limit" in reason:
            raise InvalidRequest(too_deep, param) from None
        if "hex escape" in reason:
            raise InvalidRequest(
                f"{subject} has half a character at {place}: a \\u escape lacks the other half of "
                "its surrogate pair, as when a text is cut in the middle of an emoji",
                param,
            ) from None
        raise InvalidRequest(f"{subject} is not valid JSON: {error}", param) from None
    if _is_deeper([data], limits.max_json_depth):
        raise InvalidRequest(too_deep, param)
    return data


def _is_deeper(values: list[Any], levels: int) -> bool:
    for _ in range(levels):
        values = [
            child
            for value in values
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
            if type(child) is dict or type(child) is list
        ]
        if not values:
            return False
    return True
