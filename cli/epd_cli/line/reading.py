"""From a server's words and its --config file to the flags that its command declares."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from epd.errors import StartupError
from epd_cli.line import objects, vllm
from epd_cli.line.config import read_config
from epd_cli.line.variables import CONFIG_VARIABLE
from epd_cli.line.words import Flag, Takes, group, trailing_model

_MODEL, _CONFIG = "--model", "--config"


@dataclass(frozen=True)
class Given:
    filed: list[Flag]  # those of the file that the command line leaves standing
    typed: list[Flag]


@dataclass(frozen=True)
class Line:
    model: tuple[str, ...]  # empty if it is left to EPD_MODEL or the default
    flags: list[Flag]
    notices: list[str]


class Reader:
    def __init__(self, own: Mapping[str, Takes], others: Mapping[str, Takes]) -> None:
        """`others` are the other servers' flags, which one file may hold for them all."""
        self._own = {**own, _MODEL: Takes.ONE, _CONFIG: Takes.ONE}
        self._known = {**vllm.TAKES, **others, **self._own}

    def gather(self, words: Sequence[str]) -> Given:
        alone, typed = group(words, self._takes)
        paths = [path for flag in typed if flag.name == _CONFIG for path in flag.values]
        if len(paths) > 1:
            raise StartupError(f"{_CONFIG} is given twice")
        path = paths[0] if paths else os.environ.get(CONFIG_VARIABLE)
        filed = list(read_config(path, self._takes)) if path else []
        if not alone and not any(flag.name == _MODEL for flag in (*filed, *typed)):
            alone, typed = trailing_model(typed)
        typed += [Flag(_MODEL, (word,)) for word in alone]
        overridden = {flag.switch for flag in typed} - {_CONFIG}
        return Given([flag for flag in filed if flag.switch not in overridden], typed)

    def translate(self, given: Given) -> Line:
        self._check(given)
        flags = objects.assemble([*given.filed, *given.typed])
        by_name = {flag.name: flag for flag in flags}
        last = {flag.switch: flag for flag in flags}
        typed_names = {flag.name.partition(".")[0] for flag in given.typed}
        ours: list[Flag] = []
        notices: list[str] = []
        for flag in flags:
            if flag is not last[flag.switch] and self._takes(flag.name) is not Takes.SEVERAL:
                continue
            for meant in vllm.translate(flag, by_name):
                if isinstance(meant, vllm.Notice):
                    notices.append(meant.text)
                elif meant.name.partition(".")[0] in self._own:
                    ours.append(meant)
                elif flag.name in typed_names:
                    raise StartupError(f"{flag.name} is not a flag of this command")
        # Dotted ones last, so that they add to an object wherever it stands on the line.
        ours = objects.assemble(sorted(ours, key=lambda flag: "." in flag.name))
        ours = [flag for flag in ours if flag.name not in (_MODEL, _CONFIG)]
        return Line(by_name[_MODEL].values if _MODEL in by_name else (), ours, notices)

    def _takes(self, name: str) -> Takes | None:
        head, dot, _ = name.partition(".")
        return Takes.ONE if dot and head in self._known else self._known.get(head)

    def _check(self, given: Given) -> None:
        self._check_each(given.typed, "")
        self._check_each(given.filed, f" in the {_CONFIG} file")
        if any(flag.name == _CONFIG for flag in given.filed):
            raise StartupError(f"the {_CONFIG} file cannot name another file")
        if len({flag.values for flag in given.typed if flag.name == _MODEL}) > 1:
            raise StartupError("more than one model is given, or a flag has a value too many")

    def _check_each(self, flags: Sequence[Flag], where: str) -> None:
        for before, flag in pairwise([Flag(""), *flags]):
            name = flag.name.partition(".")[0]
            if name not in self._known:
                near = difflib.get_close_matches(name, [*self._own, *vllm.TAKES], n=1)
                if before.name == "--api-key" and not near and not where:
                    raise StartupError(
                        "what follows --api-key is no flag. Give a key that starts with a dash "
                        "as --api-key=KEY"
                    )
                head, *rest = re.split(r"[\s:]", name, maxsplit=1)
                if rest:  # which may be a key, as in a container's args: ["--api-key KEY"]
                    raise StartupError(f"{head}{where} and its value are written as one word")
                hint = f". Did you mean {near[0]}?" if near else ""
                raise StartupError(f"No such option: {name}{where}{hint}")
            if name != flag.name and self._known[name] is not Takes.ONE:
                raise StartupError(f"{name}{where} takes no JSON object, and so no dotted key")
            if bool(flag.values) == (self._takes(flag.name) is Takes.NOTHING):
                fault = "takes no value" if flag.values else "needs a value"
                raise StartupError(f"{flag.name}{where} {fault}")
