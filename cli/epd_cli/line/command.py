"""Rewrites a server's command line in the one form that Typer reads."""

from typing import Any

from epd_cli.help import GroupedHelp
from epd_cli.line.words import Takes, group, trailing_model


class ServerCommand(GroupedHelp):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            name: _takes(parameter)
            for parameter in self.get_params(ctx)
            if parameter.param_type_name == "option"
            for name in (*parameter.opts, *parameter.secondary_opts)
        }
        models, flags = group(args, lambda name: own.get(name, Takes.NOTHING))
        if not models:
            models, flags = trailing_model(flags)
        for flag in flags:
            if not flag.values and own.get(flag.name, Takes.NOTHING) is not Takes.NOTHING:
                ctx.fail(f"{flag.name} needs a value")
        words = [word for flag in flags for word in flag.words()]
        return super().parse_args(ctx, [*words, "--", *models])


def _takes(option: Any) -> Takes:
    return Takes.NOTHING if option.is_flag else Takes.SEVERAL if option.multiple else Takes.ONE
