"""The flags of `epd bench`. One that shares its name with a server's flag means the same."""

from dataclasses import dataclass
from pathlib import Path

from epd.options import Values, option
from epd.settings import DEFAULT_MODEL


@dataclass(frozen=True)
class TargetSettings:
    """Servers"""

    model: str = option(DEFAULT_MODEL, "The model that a topology is started with.")
    served_model_name: Values = option(
        (),
        "The model to ask for, or the last of several. Default: the first that the server lists.",
    )
    api_key: Values = option((), "Bearer key for every server. Of several, the last is sent.")
    alternate: bool = option(
        False,
        "Keep all servers up and give them one round each in turn, so that a machine whose speed "
        "drifts favours none.",
    )
    reply_timeout_s: float = option(300.0, "Longest wait for a reply's next token.", min=1)
    idle_s: float = option(5.0, "How long a topology's idle CPU is watched.", min=0.1)


@dataclass(frozen=True)
class LoadSettings:
    """Workloads"""

    workload: tuple[str, ...] = option(
        (),
        "Any of text, streams, context, photo, screenshot, pause, video and mix, which are the "
        "default, and of copy, form, prose, replay, sweep and exactness.",
    )
    requests: Path | None = option(
        None,
        "A JSONL file in the format of `epd batch`, for the workloads `replay` and `sweep`. "
        "It makes `replay` the default.",
    )
    repeats: int = option(1, "Rounds of each workload. A figure is their median.", min=1)
    seed: int = option(0, "Decides the order, sizes and arrival times of the requests.", min=0)
    nonce: int | None = option(
        None,
        "With the seed, decides the words and pixels, and never the amount of work. "
        "Default: a new one, so that no server has seen them.",
        min=0,
    )
    output_tokens: int = option(96, "Tokens in a timed reply.", min=2)
    streams: int = option(8, "Simultaneous replies in the workload `streams`.", min=1)
    context_tokens: int = option(
        4000, "Length that a sequence reaches halfway through the workload `context`.", min=256
    )
    mix_requests: int = option(16, "Requests in the mix.", min=1)
    mix_rate: float = option(
        0.6, "Mean arrivals per second in the mix and a replay. A sweep starts here.", min=0.001
    )
    first_token_limit_s: float = option(5.0, "For goodput: longest wait for a first token.", min=0)
    token_limit_ms: float = option(100.0, "For goodput: longest mean time per token.", min=0)
    sweep_share: float = option(
        0.9, "Share of the replies that must meet both limits for a rate to pass.", min=0.01, max=1
    )
    sweep_step_s: float = option(30.0, "How long a sweep sends at each rate, at least.", min=0)
    sweep_max_rate: float = option(1000.0, "The highest rate that a sweep tries.", min=0.001)
    exactness_requests: int = option(32, "Requests in the workload `exactness`.", min=2)


@dataclass(frozen=True)
class OutputSettings:
    """Output"""

    json: Path | None = option(None, "Write the results here, for a later comparison.")
    chart: Path | None = option(None, "Draw them in this .png or .svg. Needs epd-serve[charts].")
