"""The commands that talk to a running gateway."""

import typer

app = typer.Typer()
