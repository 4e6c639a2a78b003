"""A program that compiles one grammar. Its arguments are seconds of CPU, niceness and bytes.

It reads [kind, text, probes] and writes [grammar, error, faults], as JSON. The probes are JSON
schemas, which are tried if the grammar fails, and the faults are their errors.

llguidance recurses along a grammar's references, so a long chain of them overflows the stack and
ends the process. What compiles here, on a small stack, is safe to give to a worker.
"""

import contextlib
import json
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import stack_size
from typing import Any

from llguidance import LLMatcher, LLParserLimits, grammar_from

_STACK_BYTES = 1 << 20


def _compile(kind: Any, text: str) -> tuple[str, str]:
    try:
        grammar = grammar_from(kind, text)
        error = LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))
    except ValueError as invalid:
        error = str(invalid) or "it is not valid"
    return ("", _reason(error)) if error else (grammar, "")


def _reason(error: str) -> str:
    """The other lines quote the grammar, which may be our own text and not the client's."""
    first, *others = error.strip().splitlines()
    details = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return "".join([first, *details[:1]])[:500]


def _judge(kind: str, text: str, probes: list[str]) -> tuple[str, str, dict[str, str]]:
    grammar, error = _compile(kind, text)
    faults = {probe: _fault(probe) for probe in probes} if error else {}
    return grammar, error, {probe: fault for probe, fault in faults.items() if fault}


def _fault(probe: str) -> str:
    schema = json.loads(probe) | {"x-guidance": {"coerce_one_of": True}}
    return _compile("json_schema", json.dumps(schema))[1]


if __name__ == "__main__":
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, int(sys.argv[3]))):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (value, value))
    os.nice(int(sys.argv[2]))
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # whose signal ends the process
    stack_size(_STACK_BYTES)
    json.dump(ThreadPoolExecutor().submit(_judge, *json.load(sys.stdin)).result(), sys.stdout)
