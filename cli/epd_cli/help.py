"""The layout of `--help`."""

import textwrap
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

_INDENT = " " * 6


class GroupedHelp(TyperCommand):
    """Each flag has a line to itself, since Typer's tables cut long ones short in 80 columns."""

    undeclared: tuple[tuple[str, str], ...] = ()
    """Flags that are read before Typer parses the line, each with its help."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict[str, list[tuple[str, str]]](list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = "Arguments" if parameter.param_type_name == "argument" else "Options"
                title = getattr(parameter, "rich_help_panel", None)
                groups[title if isinstance(title, str) else kind].append(record)
        groups["Options"] += self.undeclared
        wrapper = textwrap.TextWrapper(
            formatter.width, _INDENT, _INDENT, break_on_hyphens=False, break_long_words=False
        )
        for title, records in groups.items():
            with formatter.section(title):
                for flag, text in records:
                    formatter.write(f"  {flag.replace(' range>', '>')}\n{wrapper.fill(text)}\n")
