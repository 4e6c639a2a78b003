"""What a request demands of its output's form, as a grammar that is known to compile."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from cachetools import LRUCache

from epd.errors import InvalidRequest
from epd.single_flight import SingleFlight
from epd_gateway.request import Options, StructuredOutputs

_TRIAL = Path(__file__).with_name("grammar_trial.py")
_TRIAL_TIMEOUT_S = 30
_PARALLEL_TRIALS = 2
_REMEMBERED_CHARACTERS = 16 << 20

# With free whitespace, a model that is unsure writes blanks until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class GrammarSource:
    kind: Literal["lark", "grammar", "regex", "choice"]  # llguidance's names
    text: str
    param: str


def json_rule(schema: Mapping[str, Any], **options: object) -> str:
    """A Lark expression for JSON that is valid under `schema`."""
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING | options})


def format_rule(options: Options) -> str | None:
    """The Lark expression for `response_format`, unless that is plain text."""
    wanted = options.response_format
    if wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return json_rule({"type": "object"})
    assert wanted.json_schema is not None
    return json_rule(wanted.json_schema.schema_)


def output_source(options: Options) -> GrammarSource | None:
    rule = format_rule(options)
    if rule and options.structured_outputs:
        raise InvalidRequest(
            "give either response_format or structured_outputs", "structured_outputs"
        )
    if options.structured_outputs:
        return _structured_source(options.structured_outputs)
    return GrammarSource("lark", f"start: {rule}", "response_format") if rule else None


def _structured_source(wanted: StructuredOutputs) -> GrammarSource:
    if wanted.regex is not None:
        return GrammarSource("regex", wanted.regex, "structured_outputs.regex")
    if wanted.choice is not None:
        choices = json.dumps(wanted.choice)
        return GrammarSource("choice", choices, "structured_outputs.choice")
    if wanted.grammar is not None:
        return GrammarSource("grammar", wanted.grammar, "structured_outputs.grammar")
    spacing: dict[str, object] = {}
    if wanted.disable_any_whitespace or wanted.whitespace_pattern is not None:
        spacing = {"item_separator": ",", "key_separator": ":"}
    if wanted.whitespace_pattern:
        spacing["whitespace_pattern"] = wanted.whitespace_pattern
    schema = {"type": "object"} if wanted.json_ is None else wanted.json_
    return GrammarSource(
        "lark", f"start: {json_rule(schema, **spacing)}", "structured_outputs.json"
    )


class Compiler:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._threads = ThreadPoolExecutor(_PARALLEL_TRIALS, "grammar")
        self._known = LRUCache[GrammarSource, str](max(_REMEMBERED_CHARACTERS, 8 * max_bytes), len)
        self._trials = SingleFlight[GrammarSource, str | InvalidRequest]()

    async def compile(self, source: GrammarSource) -> str:
        """Raises InvalidRequest for a grammar that a worker could not use."""
        if len(source.text) > self._max_bytes:
            raise InvalidRequest(
                f"{source.param}: the grammar is more than {self._max_bytes} bytes "
                "(--max-grammar-bytes)",
                source.param,
            )
        if source in self._known:
            return self._known[source]
        # It outlasts a client that times out, so that the retry joins it or finds its result.
        trial = self._trials.run(source, partial(self._compile_anew, source))
        if isinstance(outcome := await asyncio.shield(trial), InvalidRequest):
            raise outcome
        return outcome

    async def _compile_anew(self, source: GrammarSource) -> str | InvalidRequest:
        loop = asyncio.get_running_loop()
        try:
            self._known[source] = grammar = await loop.run_in_executor(self._threads, _try, source)
        except InvalidRequest as error:
            return error
        return grammar


def _try(source: GrammarSource) -> str:
    grammar, error = "", "it is too deep or too complex to compile"
    try:
        trial = subprocess.run(
            [sys.executable, "-P", _TRIAL],
            input=json.dumps([source.kind, source.text]).encode(),
            capture_output=True,
            timeout=_TRIAL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        error = f"it took more than {_TRIAL_TIMEOUT_S} s to compile"
    else:
        if trial.returncode >= 0:  # and not a signal's number
            grammar, error = json.loads(trial.stdout)
    if error:
        # The lines after the first quote our own Lark text, which the client has never seen.
        reason = error.strip().splitlines()[0][:500]
        raise InvalidRequest(f"{source.param} cannot be enforced: {reason}", source.param)
    return str(grammar)
