"""A program that compiles one grammar: [kind, text] in, and [grammar, error] out, as JSON.

llguidance recurses along a grammar's references, so a long chain of them overflows the stack and
ends the process. What compiles here, on a small stack, is safe to give to a worker.
"""

import contextlib
import json
import resource
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, grammar_from

_STACK_BYTES = 1 << 20
_MEMORY_BYTES = 2 << 30


def _compile() -> None:
    kind, text = json.load(sys.stdin)
    try:
        grammar = grammar_from(kind, text)
        error = LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))
    except ValueError as invalid:
        grammar, error = "", str(invalid)
    json.dump([grammar, error], sys.stdout)


if __name__ == "__main__":
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_compile)
    thread.start()
    thread.join()
