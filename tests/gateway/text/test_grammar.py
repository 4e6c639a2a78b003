import asyncio
from threading import Event

from epd_gateway.text import grammar


async def test_a_retry_joins_the_compile_that_its_first_try_left(monkeypatch):
    trials, proceed = [], Event()

    def slow_trial(source):
        trials.append(source)
        proceed.wait()
        return "compiled"

    monkeypatch.setattr(grammar, "_try", slow_trial)
    compiler, source = grammar.Compiler(100), grammar.GrammarSource("regex", "a+", "regex")
    first = asyncio.create_task(compiler.compile(source))
    while not trials:
        await asyncio.sleep(0.001)
    first.cancel()
    await asyncio.wait([first])
    proceed.set()
    assert (await compiler.compile(source), trials) == ("compiled", [source])
