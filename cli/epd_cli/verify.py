"""`epd verify`."""

from pathlib import Path
from typing import Annotated

import typer

from epd.settings import DeviceSettings, ModelSettings
from epd_cli import process
from epd_cli.flags import with_settings
from epd_cli.help import GroupedHelp

app = typer.Typer()


@app.command(cls=GroupedHelp)
@with_settings
def verify(
    *,
    model: Annotated[
        str, typer.Argument(envvar="EPD_MODEL", help="A Hugging Face model's name, or its folder.")
    ],
    prompt: Annotated[
        str, typer.Option(help="The question, asked alone and then about the pictures.")
    ] = "Describe what you see, in detail.",
    image: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="A picture; may be repeated. Default: a cat."
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens to compare in each answer.")] = 32,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0, help="Largest difference in a logprob. Default: 0.001 in float32, else 0.25."
        ),
    ] = None,
    naming: ModelSettings,
    devices: DeviceSettings,
) -> None:
    """Compare a model's token ids and logprobs with transformers'.

    Exits with 1 if they differ. transformers runs on the CPU in float32, at 4 bytes a parameter.
    """
    from epd_cli.verification import Questions, agrees

    with process.reporting("verify", "warning"):
        questions = Questions(prompt, image or [], max_tokens)
        if not agrees(model, naming, devices, questions, tolerance):
            raise typer.Exit(1)
