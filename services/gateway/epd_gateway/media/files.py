"""Reads file:// URLs, under one directory only."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit

from epd.errors import InvalidRequest, StartupError
from epd.tasks import in_thread
from epd_gateway.budget import Account
from epd_gateway.media.limits import FILE, check_bytes

_FLAG = "--allowed-local-media-path"
# O_NONBLOCK, because opening a FIFO would otherwise wait for a writer.
_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class LocalFiles:
    def __init__(self, root: Path | None, max_bytes: int) -> None:
        if root is not None and not root.is_dir():
            raise StartupError(f"{_FLAG} names {root}, which is not a directory.")
        self._root = None if root is None else root.resolve()
        self._max_bytes = max_bytes

    async def read(self, url: str, account: Account) -> bytes:
        """A refusal never tells whether a path outside the directory exists."""
        if self._root is None:
            raise InvalidRequest(f"file:// URLs are refused unless the server has {_FLAG}.")
        try:
            with ExitStack() as opened:
                file, size = await in_thread(_open_beneath, self._root, url, opened)
                check_bytes(size, self._max_bytes)
                account.take(size, FILE)
                return await in_thread(file.read, size)
        except ValueError:
            raise InvalidRequest("The file URL is malformed.") from None
        except OSError as error:
            raise InvalidRequest(f"The file cannot be read: {error.strerror}.") from None


def _open_beneath(root: Path, url: str, opened: ExitStack) -> tuple[BinaryIO, int]:
    """The file and its size."""
    path = Path(os.path.realpath(_path_of(url)))
    if not path.is_relative_to(root):
        raise InvalidRequest(f"The file is outside the directory that {_FLAG} allows.")
    # `path` had no links when it was checked. Opening it a name at a time, following none,
    # keeps a link that was swapped in since then from leading outside.
    descriptor = None
    for name in (str(root), *path.relative_to(root).parts):
        descriptor = os.open(name, _OPEN_FLAGS, dir_fd=descriptor)
        opened.callback(os.close, descriptor)
    assert descriptor is not None
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise InvalidRequest("The file URL does not name a regular file.")
    return opened.enter_context(os.fdopen(descriptor, "rb", closefd=False)), status.st_size


def _path_of(url: str) -> str:
    parts = urlsplit(url)
    if parts.netloc.lower() not in ("", "localhost") or not parts.path.startswith("/"):
        raise InvalidRequest("A file URL needs an absolute path, as in file:///data/cat.jpg.")
    return os.fsdecode(unquote_to_bytes(parts.path))
