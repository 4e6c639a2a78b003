"""Writes a file so that another process sees all of it or none."""

import secrets
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def write_atomically(
    path: Path, *parts: bytes | memoryview, mode: int = 0o666, replace: bool = True
) -> None:
    """Without `replace`, raises FileExistsError if another writer was first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(secrets.token_hex(8) + PARTIAL_SUFFIX)
    try:
        partial.touch(mode)
        with partial.open("wb") as file:
            file.writelines(parts)
        if replace:
            partial.replace(path)
        else:
            path.hardlink_to(partial)
    finally:
        partial.unlink(missing_ok=True)
