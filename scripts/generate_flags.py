"""Writes docs/flags.md from the commands, or with --check fails if that page is out of date."""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer.main

from epd_cli.flags import ENV_PREFIX
from epd_cli.line.command import ServerCommand
from epd_cli.main import app

TARGET = Path(__file__).resolve().parent.parent / "docs/flags.md"

INTRODUCTION = """\
# Flags

<!-- Written by `make docs` from the flags' help texts. Change those, and not this page. -->

This page lists every flag of every command. `epd COMMAND --help` prints the same text. A setting
can be given in three ways, and these three do the same:

```sh
epd serve --max-model-len 4096
EPD_MAX_MODEL_LEN=4096 epd serve
echo 'max-model-len: 4096' > serve.yaml; epd serve --config serve.yaml
```

The command line wins over the file, and the file wins over variables. Only the commands that start
a server read a file, and they also understand the flags of `vllm serve`.
[Moving from vLLM](from-vllm.md) lists those, and describes the file and shorthands such as `32K`.

A flag's variable is `EPD_` and the flag's name in capitals, and `EPD_MODEL` stands for the argument
`MODEL`. A variable takes plain numbers, and `true` or `false` for a switch.
"""

OTHER_VARIABLES = """\
## Other variables

| Variable | Effect |
|---|---|
| `HF_TOKEN`, `HF_HOME`, `HF_HUB_OFFLINE` | Hugging Face's own settings apply to downloads |
| `OTEL_EXPORTER_OTLP_ENDPOINT` and other `OTEL_*` | Send [traces](monitoring.md) to a collector |
| `XDG_CONFIG_HOME` | Replaces `~/.config` as the place of `epd/cluster-token` |
| `XDG_CACHE_HOME` | Replaces `~/.cache` as the place where epd keeps checkpoints' digests |
| `UCX_TLS`, `UCX_NET_DEVICES` | Choose the network of [`--transport nixl`](transport.md) |
"""

_FLAG = re.compile(r"`[^`]*`|(?<![\w-])(--[a-z][a-z-]*[a-z])")


@dataclass(frozen=True)
class Row:
    group: str
    flag: str
    default: str
    description: str


def markdown(help: str) -> str:
    """A help text as a table's cell, with the flags that it names set as code."""
    text = _FLAG.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], help)
    pieces = text.split("`")
    pieces[::2] = [re.sub(r"([*<])", r"\\\1", prose) for prose in pieces[::2]]
    return " ".join("`".join(pieces).replace("|", r"\|").split())


def default_of(parameter: Any) -> str:
    value = parameter.default
    if parameter.required:
        return "Required"
    if value is None:
        return ""
    if isinstance(value, bool):
        return "On" if value else "Off"
    if parameter.name.endswith("_bytes") and value and value % 2**20 == 0:
        return f"{value >> 30} GiB" if value % 2**30 == 0 else f"{value >> 20} MiB"
    if isinstance(value, int | float):
        return str(int(value) if value == int(value) else value)
    return f"`{value}`"


def row_of(parameter: Any) -> Row:
    if parameter.param_type_name == "argument":
        names = [parameter.name.upper()]
    else:
        names = [*parameter.opts, *parameter.secondary_opts]
    notes = [markdown(parameter.help or "")]
    if choices := parameter.type_descriptor.choices:
        notes.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if parameter.param_type_name == "option" and not parameter.envvar:
        notes.append("It has no variable.")
    elif parameter.envvar not in (None, ENV_PREFIX + parameter.name.upper()):
        notes.append(f"Its variable is `{parameter.envvar}`.")
    panel = parameter.rich_help_panel
    return Row(
        panel if isinstance(panel, str) else "General",
        ", ".join(f"`{name}`" for name in names),
        default_of(parameter),
        " ".join(notes),
    )


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"


def commands_section(commands: dict[str, Any]) -> list[str]:
    rows = []
    for name, command in commands.items():
        anchor = "servers" if isinstance(command, ServerCommand) else f"epd-{name}"
        rows.append([f"[`epd {name}`](#{anchor})", markdown(command.help.split("\n\n")[0])])
    return [table(["Command", "What it does"], rows)]


def servers_section(servers: dict[str, Any]) -> list[str]:
    """The servers share most of their flags, so each is listed once, with those that take it."""
    takers = defaultdict[Row, list[str]](list)
    for name, command in servers.items():
        for parameter in command.params:
            takers[row_of(parameter)].append(name)
        for flag, help in command.undeclared:
            takers[Row("General", f"`{flag.split()[0]}`", "", markdown(help))].append(name)
    groups = defaultdict[str, list[list[str]]](list)
    for row, names in takers.items():
        commands = "All" if len(names) == len(servers) else ", ".join(names)
        groups[row.group].append([row.flag, row.default, row.description, commands])
    parts = ["## Servers\n", "The last column says which of the server commands take the flag.\n"]
    for group, rows in groups.items():
        parts += [f"### {group}\n", table(["Flag", "Default", "Description", "Commands"], rows)]
    return parts


def command_section(name: str, command: Any) -> list[str]:
    rows = [[row.flag, row.default, row.description] for row in map(row_of, command.params)]
    return [
        f"## epd {name}\n",
        markdown(command.help) + "\n",
        table(["Flag", "Default", "Description"], rows),
    ]


def page() -> str:
    program: Any = typer.main.get_command(app)
    commands = program.commands
    servers = {name: each for name, each in commands.items() if isinstance(each, ServerCommand)}
    parts = [INTRODUCTION, *commands_section(commands), *servers_section(servers)]
    for name, command in commands.items():
        if name not in servers:
            parts += command_section(name, command)
    return "\n".join([*parts, OTHER_VARIABLES])


def main() -> None:
    if "--check" not in sys.argv:
        TARGET.write_text(page())
    elif page() != TARGET.read_text():
        sys.exit("docs/flags.md is out of date: run `make docs`")


if __name__ == "__main__":
    main()
