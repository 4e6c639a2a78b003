"""Reads `--device` without torch, which `epd serve` itself never loads."""

import re

from epd.errors import StartupError


def named_cards(name: str) -> list[int]:
    """The GPUs in a name such as cuda:2,3. There are none in one that leaves the choice open."""
    if name in ("auto", "cuda"):
        return []
    if not re.fullmatch(r"cuda:\d+(,\d+)*", name):
        raise StartupError(f"--device must be cpu, cuda, cuda:N or cuda:N,M,..., not {name!r}")
    cards = [int(index) for index in name.removeprefix("cuda:").split(",")]
    if len(set(cards)) < len(cards):
        raise StartupError(f"--device {name} names a GPU twice")
    return cards
