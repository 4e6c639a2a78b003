"""The manual's examples parse. tests/real/test_manual.py runs those that are marked `run`."""

import ast
import os
import re
import shlex
import subprocess
from itertools import groupby, takewhile
from pathlib import Path
from unittest import mock

import pytest
import typer
import typer.main

from epd_cli.line.variables import unknown_variables
from epd_cli.main import app
from tests.support.manual import PAGES, blocks

BLOCKS = [block for page in PAGES for block in blocks(page)]
ASSIGNMENT = re.compile(r"[A-Z_]+=")


def written_in(*languages):
    return pytest.mark.parametrize("block", [b for b in BLOCKS if b.language in languages], ids=str)


def script_of(block):
    """In a `console` block, what has no prompt before it is output."""
    if block.language == "console":
        return "\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", block.code, re.MULTILINE))
    return block.code


def commands_in(script):
    """Each simple command's words, up to its first redirection."""
    script = re.sub(r"(?ms)<<\s*'?(\w+)'?([^\n]*).*?^\1$", r"\2", script)
    script = re.sub(r"(?m)(^|\s)#.*|\s\d(?=>)", " ", script.replace("\\\n", ""))
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    for is_separator, words in groupby(lexer, re.compile(r"[();|&\n]+").fullmatch):
        if not is_separator:
            yield list(takewhile(lambda word: not word.startswith(("<", ">")), words))


@pytest.fixture(scope="module")
def program():
    """The command line, which here does not ask for an example's files to exist."""
    program = typer.main.get_command(app)
    with pytest.MonkeyPatch.context() as patch:
        for command in program.commands.values():
            for parameter in command.params:
                if info := parameter.type_descriptor.parameter_info:
                    patch.setattr(info, "exists", False)
        yield program


@pytest.fixture
def parse(program, tmp_path, monkeypatch):
    """Reads each `epd` line of a script as the command would, and starts nothing."""
    monkeypatch.chdir(tmp_path)

    def parse(script):
        for name in re.findall(r"--config (\w[\w.-]*)", script):
            Path(name).write_text("{}")
        exported = {}
        for words in commands_in(script):
            if words[:1] == ["export"]:
                exported |= dict(word.split("=", 1) for word in words[1:])
            assigned = list(takewhile(ASSIGNMENT.match, words))
            match words[len(assigned) :]:
                case ["epd", name, *arguments] if name != "--version" and "--help" not in words:
                    variables = exported | dict(word.split("=", 1) for word in assigned)
                    with mock.patch.dict(os.environ, variables, clear=True):
                        assert list(unknown_variables(program)) == []
                        root = program.context_class(program)
                        program.commands[name].make_context(name, arguments, parent=root)

    return parse


@written_in("sh", "console")
def test_shell_examples_are_lines_that_bash_and_epd_accept(block, parse):
    subprocess.run(["bash", "-n"], input=script_of(block), text=True, check=True)
    parse(script_of(block))


@pytest.mark.parametrize(
    "script",
    [
        "epd status --no-such-flag",
        "ls | wc  # it's fine\nA=1 epd serve \\\n  --port many 2>&1 | cat",
        "cat <<EOF\nit's text\nEOF\nepd status & epd decode",
        "export EPD_MAX_MODEL_LENGTH=4096\nepd serve",
    ],
)
def test_a_wrong_line_is_noticed(script, parse):
    with pytest.raises((typer.TyperException, AssertionError)):
        parse(script)


@written_in("python")
def test_python_examples_are_python(block):
    compile(block.code, str(block), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def test_no_block_escapes_these_checks_by_its_spelling():
    known = {"sh", "console", "python", "text", "json", "yaml", "mermaid", "csv", "promql"}
    allowed = {(language, ()) for language in known} | {("sh", ("run",)), ("python", ("run",))}
    assert [str(block) for block in BLOCKS if (block.language, block.marks) not in allowed] == []
