"""The regular expressions of a schema's `pattern` and `format`, as an automaton can follow them."""

import re

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOUR = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR})"
_SPAN = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HEX = "[0-9a-fA-F]"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUPS = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}})"
_IPV6 = f"({_GROUPS}{{7}}|({_GROUPS}{{0,3}})?::({_GROUPS}{{0,2}})?)"

STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_DAYS}({_SPAN})?|{_SPAN})",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\[\]_a-z~]*",
}
"""Those that llguidance knows in JSON. The expressions are for the notations that are not JSON."""
OTHER_FORMATS = {
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{
        f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for v in range(1, 9)
    },
}
FREE_FORMATS = ("binary", "directory-path", "file-path", "password", "path")
"""Any string is of these."""

IMPLIED_ASSERTIONS = {
    "email": {r"(?!\.)", r"(?!.*\.\.)"},
    "hostname": {r"(?=.{1,253}\.?$)"},
    "duration": {"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)"},
}
"""Zod's pattern for each of these formats asserts what the format says anyway."""

# A class that is never closed is one atom too, or each bracket would start a search to the end.
_ATOMS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_ASSERTION = re.compile(r"\(\?<?[=!]|\\[bB]")
_BEYOND_AUTOMATA = re.compile(r"\(\?<?[=!]|\\[1-9bBk]|[$^]")


def without_assertions(pattern: str) -> tuple[str, set[str]]:
    """A pattern that matches all that `pattern` does, and the lookarounds that it lacks."""
    kept: list[str] = []
    removed: list[list[str]] = []
    depth = 0  # within an assertion
    for atom in _ATOMS.findall(pattern):
        if not depth and not _ASSERTION.fullmatch(atom):
            kept.append(atom)
            continue
        if not depth:
            removed.append([])
        removed[-1].append(atom)
        depth += atom.startswith("(") - (atom == ")")
    return "".join(kept), set(map("".join, removed))


def as_terminal(pattern: str) -> str | None:
    """A schema's pattern may match anywhere in a string, and a Lark terminal must match it all."""
    branches, depth = [list[str]()], 0
    for atom in _ATOMS.findall(pattern):
        depth += atom.startswith("(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    regexes = []
    for atoms in branches:
        starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        atoms = atoms[starts : len(atoms) - ends]
        if any(map(_BEYOND_AUTOMATA.fullmatch, atoms)):
            return None
        regexes.append("(?s:.*)" * (not starts) + "".join(atoms) + "(?s:.*)" * (not ends))
    escapes = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    body = re.sub(r"\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), "|".join(regexes))
    return f"/{body or '.{0}'}/"
