"""A grammar is compiled only while someone waits for it, and a slow one delays no other."""

import asyncio
import subprocess
import sys

import pytest

from epd.errors import InvalidRequest
from epd_gateway.budget import MemoryBudget
from epd_gateway.text import compiler
from epd_gateway.text.grammar import GrammarSource

# The real trial, but a grammar that says "slow" takes for ever, and one that says "stuck" waits.
# "mib5" takes five MiB.
TRIAL = """
import runpy, signal, llguidance
real = llguidance.grammar_from

def grammar_from(kind, text):
    while "slow" in text:
        pass
    if "stuck" in text:
        signal.pause()
    if text.startswith("mib"):
        bytes(int(text[3:]) << 20)
    return real(kind, text)

llguidance.grammar_from = grammar_from
runpy.run_path({path!r}, run_name="__main__")
"""


@pytest.fixture
def children(tmp_path, monkeypatch):
    (script := tmp_path / "trial.py").write_text(TRIAL.format(path=str(compiler._TRIAL)))
    monkeypatch.setattr(compiler, "_TRIAL", script)
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return started


@pytest.fixture
def gateways():
    return compiler.Compiler(1000, MemoryBudget(4 << 30))


@pytest.fixture
async def ask(gateways):
    tasks = []

    def ask(regex):
        source = GrammarSource("regex", regex, "regex")
        tasks.append(asyncio.create_task(gateways.compile(regex.encode(), lambda _: source)))
        return tasks[-1]

    yield ask
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def test_a_client_that_left_has_no_grammar_compiled(children, ask):
    running, queued = [ask("stuck1"), ask("stuck2")], [ask(f"stuck{n}") for n in range(3, 9)]
    await until(lambda: len(children) == 2)
    for task in (*queued, *running):
        task.cancel()
    await until(lambda: all(child.returncode is not None for child in children))
    assert "a+" in await ask("a+")
    assert len(children) == 3


async def test_a_grammar_is_compiled_once_for_all_who_still_wait(children, ask):
    leaver, stayer = ask("a+"), ask("a+")
    await asyncio.sleep(0)
    leaver.cancel()
    assert await stayer == await ask("a+")
    assert len(children) == 1


async def test_a_burst_of_slow_grammars_does_not_hold_up_the_next(children, ask, gateways):
    gateways._slow.cpu_s = 300
    slow = [ask(f"slow{n}") for n in range(100)]
    await until(lambda: children)
    assert "a+" in await ask("a+")
    assert len(children) < 50 and not any(task.done() for task in slow)


async def test_a_slow_grammar_gets_a_longer_trial_and_then_a_refusal(children, ask, gateways):
    gateways._quick.cpu_s, gateways._slow.cpu_s = 0.05, 0.1
    with pytest.raises(InvalidRequest, match=r"regex cannot be enforced: .* more than 0\.1 s"):
        await ask("slow")
    assert len(children) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's data")
async def test_a_trial_may_take_only_what_it_has_borrowed(children, ask):
    assert "mib100" in await ask("mib100")
    assert len(children) == 2
    with pytest.raises(InvalidRequest, match="--request-memory-bytes"):
        await ask("mib1100")
