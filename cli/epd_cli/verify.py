"""`epd verify`."""

import typer

app = typer.Typer()
