import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from epd.options import Values, option
from epd.settings import EngineSettings, FleetSettings
from epd_cli.flags import environment, with_settings
from epd_cli.line.command import ServerCommand
from epd_cli.main import app
from epd_gateway.settings import GatewaySettings


def test_every_flag_has_a_variable_of_its_name():
    commands = typer.main.get_command(app).commands
    for name in ("serve", "gateway", "encoder", "prefill", "decode", "worker"):
        variables = {parameter.name: parameter.envvar for parameter in commands[name].params}
        assert len(variables) > 15
        assert variables == {flag: f"EPD_{flag.upper()}" for flag in variables}


def test_help_shows_every_flag_whole_and_in_its_group_in_eighty_columns():
    for name, command in typer.main.get_command(app).commands.items():
        text = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).output
        assert max(map(len, text.splitlines())) <= 80
        groups = {part.split(":")[0]: part.split() for part in text.split("\n\n")}
        for flag in command.params:
            if flag.param_type_name == "option":
                words = groups[flag.rich_help_panel or "Options"]
                assert {*flag.opts, *flag.secondary_opts} <= set(words)


def test_settings_reach_a_child_unchanged_and_a_flag_beats_its_variable():
    seen, probe = [], typer.Typer()

    @probe.command()
    @with_settings
    def command(*, gateway: GatewaySettings, engine: EngineSettings, fleet: FleetSettings):
        seen.extend((gateway, engine, fleet))

    given = [
        GatewaySettings(workers=("a:1", "[::1]:2"), api_key=("a b,c", "d"), worker_wait_s=0.25),
        EngineSettings(enable_prefix_caching=False, enforce_eager=False, block_size=64),
        FleetSettings(tls_cert=Path("/a folder/cert.pem"), log_level="debug"),
    ]
    env = environment(*given) | {"EPD_BLOCK_SIZE": "32"}
    assert CliRunner().invoke(probe, ["--block-size", "64"], env=env).exit_code == 0
    assert seen == given


def test_the_gateway_and_the_supervisor_import_no_torch(tiny_vlm):
    script = f"""
import sys, epd_cli.main, epd_cli.serve, epd_gateway.service
from epd.models.registry import open_model
from epd_gateway.text.tokenizer import Tokenizer
Tokenizer(open_model({str(tiny_vlm)!r}).checkpoint)
print("torch" in sys.modules)
"""
    from epd.models.registry import open_model

    open_model(str(tiny_vlm))
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@dataclass(frozen=True)
class Several:
    names: Values = option((), "")
    quiet: bool = option(False, "")


@pytest.mark.parametrize(
    ("line", "variable", "model", "names"),
    [
        ("m --names a b,c --quiet", None, "m", ("a", "b,c")),
        ("--names a --names=b c --quiet m", None, "m", ("a", "b", "c")),
        ("--names a org/m", None, "org/m", ("a",)),
        ("--names a b /models/m --quiet", None, "/models/m", ("a", "b")),
        ("--names a=/x b=/y", None, "default", ("a=/x", "b=/y")),
        ("m --names a org/b", None, "m", ("a", "org/b")),
        ("--names -a -- m", None, "m", ("-a",)),
        ("m", "a b,c", "m", ("a b,c",)),
        ("m", "[1]", "m", ("[1]",)),
        ("m", environment(Several(("a b", '["c"]')))["EPD_NAMES"], "m", ("a b", '["c"]')),
        ("m --names a", "b", "m", ("a",)),
    ],
)
def test_a_flag_takes_several_values_and_leaves_the_model(line, variable, model, names):
    seen, probe = [], typer.Typer()

    @probe.command(cls=ServerCommand)
    @with_settings
    def command(*, model: Annotated[str, typer.Argument()] = "default", several: Several):
        seen.extend((model, several.names))

    assert CliRunner().invoke(probe, line, env={"EPD_NAMES": variable}).exit_code == 0
    assert seen == [model, names]
