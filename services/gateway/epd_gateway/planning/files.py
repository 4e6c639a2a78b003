"""Puts in the place of each attached file the picture, video or text that it turns out to be."""

import sys
from dataclasses import replace
from functools import partial
from itertools import chain

from epd.errors import InvalidRequest
from epd_gateway import costs
from epd_gateway.budget import Account
from epd_gateway.media import documents
from epd_gateway.media.limits import FILE
from epd_gateway.media.sources import MediaSources
from epd_gateway.request import File, Media, Message, Request

_Parts = tuple[str | Media, ...]

_MAX_FILES = 256
"""They are read one by one, before any limit on pictures or on tokens can count them."""


async def with_files_read(
    request: Request, sources: MediaSources, max_bytes: int, account: Account
) -> Request:
    """`max_bytes` is for all of them together."""
    if isinstance(messages := request.prompt, str):
        return request
    files = [part for message in messages for part in message.parts if isinstance(part, File)]
    if not files:
        return request
    if len(files) > _MAX_FILES:
        raise InvalidRequest(f"a request may have at most {_MAX_FILES} files", "messages")
    read: list[_Parts] = []
    total_bytes = 0
    for file in files:
        try:
            data = await sources.read(file.source, account)
            if (total_bytes := total_bytes + len(data)) > max_bytes:
                raise InvalidRequest(
                    f"the request's files are more than {max_bytes} bytes in all (--max-body-bytes)"
                )
            read.append(await _parts(file, data, account))
        except InvalidRequest as error:
            raise type(error)(f"{file.param}: {error}", file.param) from None
    in_order = iter(read)

    def changed(message: Message) -> Message:
        runs = (next(in_order) if isinstance(part, File) else (part,) for part in message.parts)
        return replace(message, parts=tuple(chain.from_iterable(runs)))

    return replace(request, prompt=tuple(map(changed, messages)))


async def _parts(file: File, data: bytes, account: Account) -> _Parts:
    """A text is charged in place of `data`."""
    if media := documents.as_media(file, data):
        return (media,)
    decode = partial(documents.as_text, data)
    text = await account.budget.run(len(data) * costs.DECODED_FILE_BYTE, FILE, decode)
    account.give_back(len(data))
    account.take(sys.getsizeof(text), FILE)
    return documents.enclosed(file.name, text)
