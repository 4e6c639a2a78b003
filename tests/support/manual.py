"""The manual's pages, as their links, headings and blocks of code."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    marks: tuple[str, ...]
    """The words behind the language, as `run` in "```sh run"."""
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page):
    for token in _tokens(page):
        if token.type == "fence":
            language, *marks = token.info.split() or [""]
            yield Block(page, token.map[0] + 1, language, tuple(marks), token.content)


def links(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [
        token.attrs.get("href") or token.attrs["src"]
        for token in inline
        if token.type in ("link_open", "image")
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, seen = _tokens(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1
