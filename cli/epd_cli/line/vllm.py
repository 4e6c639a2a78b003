"""Says vLLM's flags in epd's. Messages quote no value, since any may be a secret."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from epd.errors import StartupError
from epd_cli.line.vllm_flags import NEEDLESS, REFUSED, Row
from epd_cli.line.words import Flag, Takes
from epd_gateway.settings import json_object


@dataclass(frozen=True)
class Notice:
    text: str


Meaning = Iterator[Flag | Notice]

_NO_DRAFT = re.compile(r"^\[?ngram]?$|(eagle|medusa|speculator)[^/]*/?$", re.IGNORECASE)
"""vLLM tells by the name that it is a method, or a head that cannot run alone."""
_SPECULATES = (
    "epd proposes repeated text by default, and a whole model's tokens with --speculative-model. "
    "It has no heads such as EAGLE's or MTP's"
)


def _replicas(value: str) -> Meaning:
    if value != "1":
        yield from (Flag("--topology", ("epd",)), Flag("--decodes", (value,)))
        yield Notice(
            "--data-parallel-size runs whole replicas, as --topology epd with --decodes does. "
            "--workers-auto would give each the role that is needed"
        )


def _host_cache(gibibytes: str) -> Meaning:
    with contextlib.suppress(ValueError):
        if 0 <= (size := float(gibibytes) * 2**30) < math.inf:
            yield Flag("--kv-host-cache-bytes", (str(int(size)),))
            return
    raise StartupError("--kv-offloading-size must be a number of GiB")


def _text_only(_: str) -> Meaning:
    yield from (Flag(f"--limit-mm-per-prompt.{kind}", ("0",)) for kind in ("image", "video"))


def _video_sampling(value: str) -> Meaning:
    kinds = json_object(value, "--media-io-kwargs")
    video = kinds.pop("video", {})
    if kinds or not isinstance(video, dict) or video.keys() - {"fps", "num_frames"}:
        raise StartupError("--media-io-kwargs takes only a video's fps and num_frames")
    for key, number in video.items():
        if number != -1:
            yield Flag(f"--mm-processor-kwargs.{key}", (json.dumps(number),))


def _drain(seconds: str) -> Meaning:
    yield Flag("--drain-timeout-s", (seconds,))


def _speculation(value: str) -> Meaning:
    config = json_object(value, "--speculative-config")
    method, model = config.pop("method", None), config.pop("model", None)
    is_draft = isinstance(model, str) and method in (None, "draft_model")
    if not is_draft or _NO_DRAFT.search(model):
        yield Notice(f"--speculative-config has no effect: {_SPECULATES}")
        return
    yield Flag("--speculative-model", (model,))
    if config:
        yield Notice("--speculative-config gives only its model: epd measures how much to propose")


TRANSLATED: Mapping[str, tuple[Takes, Callable[[str], Meaning]]] = {
    "--data-parallel-size": (Takes.ONE, _replicas),
    "--kv-offloading-size": (Takes.ONE, _host_cache),
    "--language-model-only": (Takes.NOTHING, _text_only),
    "--media-io-kwargs": (Takes.ONE, _video_sampling),
    "--shutdown-timeout": (Takes.ONE, _drain),
    "--speculative-config": (Takes.ONE, _speculation),
}


def _by_name(rows: tuple[Row, ...]) -> dict[str, tuple[Takes, Row]]:
    kinds = {"": Takes.NOTHING, "X": Takes.ONE, "X...": Takes.SEVERAL}
    flags = ((*flag.partition("="), row) for row in rows for flag in row.flags.split())
    return {name: (kinds[value], row) for name, _, value, row in flags}


_NEEDLESS, _REFUSED = _by_name(NEEDLESS), _by_name(REFUSED)

TAKES = {name: entry[0] for name, entry in {**TRANSLATED, **_NEEDLESS, **_REFUSED}.items()}
TAKES |= {f"--no-{name[2:]}": takes for name, takes in TAKES.items() if takes is Takes.NOTHING}

_SAME_AS = {"--tokenizer": "--model", "--tokenizer-revision": "--revision"}
_DTYPES = {"half": "float16", "float": "float32"}
_STORED_FORMATS = ("awq", "awq_marlin", "compressed-tensors", "moe_wna16")


def translate(flag: Flag, line: Mapping[str, Flag]) -> Meaning:
    """`line` has every flag by its name. Raises `StartupError` for one that we refuse."""
    name, value = flag.switch, flag.values[-1] if flag.values else ""
    if flag.name not in TAKES:
        yield from _in_our_values(flag, value)
    elif name in _NEEDLESS:
        yield Notice(f"{flag.name} has no effect: {_NEEDLESS[name][1].reason}")
    elif name in TRANSLATED:
        yield from TRANSLATED[name][1](value) if name == flag.name else ()
    elif name != flag.name or _is_neutral(flag, value, line):
        yield Notice(f"{flag.name} has no effect: it asks for what epd does anyway")
    else:
        raise StartupError(f"{name} is not supported: {_REFUSED[name][1].reason}")


def _is_neutral(flag: Flag, value: str, line: Mapping[str, Flag]) -> bool:
    if twin := line.get(_SAME_AS.get(flag.name, "")):
        return twin.values == flag.values
    if flag.name == "--structured-outputs-config":
        return json_object(value, flag.name).keys() <= {"backend"}
    return value in _REFUSED[flag.name][1].unless


def _in_our_values(flag: Flag, value: str) -> Meaning:
    """For the flags that we share with vLLM."""
    match flag.name:
        case "--dtype":
            value = _DTYPES.get(value, value)
        case "--log-level":
            value = value.lower()
        case "--max-model-len" if value.lower() in ("auto", "-1"):
            yield Notice("--max-model-len auto has no effect: the context is fitted by default")
            return
        case "--quantization" if value in _STORED_FORMATS:
            yield Notice("--quantization has no effect: a checkpoint's config names its format")
            return
        case "--quantization" if value.lower() not in ("none", "int8", "fp8"):
            raise StartupError(
                "--quantization takes int8 and fp8. Checkpoints in FP8, AWQ or compressed-tensors "
                "need no flag, and other formats are not supported"
            )
        case "--quantization":
            value = value.lower()
        case "--speculative-model" if value.lower() in ("ngram", "[ngram]"):
            yield Notice(f"--speculative-model ngram has no effect: {_SPECULATES}")
            return
        case "--limit-mm-per-prompt":
            value = _counts(flag.name, value)
        case _:
            yield flag
            return
    yield Flag(flag.name, (value,))


def _counts(name: str, value: str) -> str:
    """Takes the older `image=4,video=1` too. Sizes beside a count only steer vLLM's profiling."""
    if re.fullmatch(r"\w+=\d{1,9}(, ?\w+=\d{1,9})*", value):
        return json.dumps({kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", value)})
    limits = json_object(value, name)
    counts = {k: v.get("count") if isinstance(v, dict) else v for k, v in limits.items()}
    return json.dumps({kind: count for kind, count in counts.items() if count is not None})
