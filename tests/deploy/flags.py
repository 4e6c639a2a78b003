"""Reads a container's arguments and variables as `epd` does, without starting it."""

import os
from unittest import mock

import typer.main

from epd_cli.main import app


def parse(arguments, variables):
    """The value of each flag. Fails on a variable that no service reads, which epd would ignore."""
    commands = typer.main.get_command(app).commands
    services = ("gateway", "worker", "encoder")
    known = {parameter.envvar for name in services for parameter in commands[name].params}
    assert {name for name in variables if name.startswith("EPD_")} <= known
    with mock.patch.dict(os.environ, variables, clear=True):
        return commands[arguments[0]].make_context(arguments[0], list(arguments[1:])).params
