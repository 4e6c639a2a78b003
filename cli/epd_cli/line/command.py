"""A command whose line may be written for vLLM. Typer is given it in the one form that it reads."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import typer

from epd.errors import StartupError
from epd.telemetry import logs
from epd_cli.flags import ENV_PREFIX
from epd_cli.help import GroupedHelp
from epd_cli.line.reading import Reader
from epd_cli.line.variables import unknown_variables
from epd_cli.line.words import Flag, Takes, sized

log = logging.getLogger(__name__)

_NOTICES = "epd.notices"
_LOG_FORMAT = "--log-format"


class ServerCommand(GroupedHelp):
    undeclared = (
        (
            "--config <path>",
            "A YAML file of flags, as in `max-model-len: 32k`. The command line wins over it, "
            "and it wins over variables.",
        ),
        ("--model <str>", "Another way to give MODEL."),
    )

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [p for p in self.get_params(ctx) if p.param_type_name == "option"]
        commands = getattr(ctx.find_root().command, "commands", {}).values()
        servers = (each for each in commands if isinstance(each, ServerCommand))
        reader = Reader(_takes(options), _takes(p for each in servers for p in each.params))
        log_format = _log_format(args)
        try:
            try:
                given = reader.gather(args)
                log_format = _log_format(_words([*given.filed, *given.typed]))
                line = reader.translate(given)
            except StartupError as error:
                ctx.fail(str(error))
            ctx.meta[_NOTICES] = line.notices
            numbers = {name for each in options if each.min is not None for name in each.opts}
            flags = (_sized(flag) if flag.name in numbers else flag for flag in line.flags)
            return super().parse_args(ctx, [*_words(flags), "--", *line.model])
        except typer.TyperException as error:
            if log_format != "json":
                raise
            logs.configure(str(self.name), "error", log_format)
            log.error("%s", error.format_message())
            raise typer.Exit(error.exit_code) from None

    def invoke(self, ctx: Any) -> Any:
        flags = {"log_level": "info", "log_format": "text", **ctx.params}
        logs.configure(str(self.name), flags["log_level"], flags["log_format"])
        for notice in ctx.meta[_NOTICES]:
            log.info("%s", notice)
        for warning in unknown_variables(ctx.find_root().command):
            log.warning("%s", warning)
        if os.environ.get("VLLM_API_KEY") and not flags.get("api_key", True):
            log.warning("VLLM_API_KEY is not read, so no key is demanded. Set EPD_API_KEY")
        return super().invoke(ctx)


def _takes(parameters: Iterable[Any]) -> dict[str, Takes]:
    return {
        name: Takes.NOTHING if each.is_flag else Takes.SEVERAL if each.multiple else Takes.ONE
        for each in parameters
        if each.param_type_name == "option"
        for name in (*each.opts, *each.secondary_opts)
    }


def _words(flags: Iterable[Flag]) -> list[str]:
    return [word for flag in flags for word in flag.words()]


def _sized(flag: Flag) -> Flag:
    return replace(flag, values=tuple(map(sized, flag.values)))


def _log_format(words: list[str]) -> str | None:
    """Looked for by itself, since a line that cannot be read must be refused in that format."""
    pieces = [piece for word in words for piece in word.replace("_", "-").split("=", 1)]
    given = [value for name, value in pairwise(pieces) if name == _LOG_FORMAT]
    return given[-1] if given else os.environ.get(f"{ENV_PREFIX}LOG_FORMAT")
