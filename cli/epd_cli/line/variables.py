"""Finds the `EPD_*` variables that nothing reads."""

import difflib
import os
import re
from collections.abc import Iterator
from typing import Any

from epd_cli.flags import ENV_PREFIX

CONFIG_VARIABLE = f"{ENV_PREFIX}CONFIG"

# Kubernetes sets these in every pod of a namespace that has a Service named epd, or epd-something.
_SERVICE_LINK = re.compile(
    r"EPD(_\w+)?_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)
_LINK_ADDRESS = re.compile(r"(tcp|udp|sctp)://\S+:\d+")


def drop_service_links() -> None:
    """One of them is EPD_PORT=tcp://10.0.0.1:8000, which nobody meant as --port."""
    for name, value in list(os.environ.items()):
        is_address = name.startswith(ENV_PREFIX) and _LINK_ADDRESS.fullmatch(value)
        if _SERVICE_LINK.fullmatch(name) or (is_address and name.endswith("_PORT")):
            del os.environ[name]


def unknown_variables(program: Any) -> Iterator[str]:
    """A warning for each that no command of `program` has: a shell may set them for several."""
    commands = getattr(program, "commands", {"": program}).values()
    variables = {each.envvar for command in commands for each in command.params if each.envvar}
    known = sorted(name.removeprefix(ENV_PREFIX) for name in (*variables, CONFIG_VARIABLE))
    for name in sorted(os.environ):
        if name.startswith(ENV_PREFIX) and (own := name.removeprefix(ENV_PREFIX)) not in known:
            [nearest] = difflib.get_close_matches(own.upper(), known, n=1, cutoff=0)
            yield f"{name} is not a setting, and is ignored. The nearest is {ENV_PREFIX}{nearest}"
