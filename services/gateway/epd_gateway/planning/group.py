"""What a plan must know about the workers that it is for."""

from dataclasses import dataclass

from epd.status import ContextExceeded


@dataclass(frozen=True)
class Group:
    """The fingerprints that a request keeps from its plan to its last token."""

    language: bytes
    vision: bytes  # empty if the model reads only text
    block_size: int
    max_model_len: int
    """The longest sequence that can be served. It changes as workers come and go, so it may refuse
    a request but never shape one."""
    is_limited_by_workers: bool = False
    llguidance: str = ""  # the version that its decode workers make masks with
    adapter: str = ""  # the digest of the adapter's weights, if the request has one
    parts: tuple[tuple[str, str], ...] = ()  # the workers' share of the `system_fingerprint`

    @property
    def limiting_flag(self) -> str:
        if self.is_limited_by_workers:
            return "the workers' --max-model-len; media is sized for the gateway's, which is longer"
        return "--max-model-len"

    def check_length(
        self, tokens: int, param: str, qualifier: str = "", generates: bool = True
    ) -> None:
        if tokens + generates > self.max_model_len:
            leaves = ", which leaves none for the output" if generates else ""
            raise self.exceeded(f"the prompt has {qualifier}{tokens} tokens{leaves}", param)

    def exceeded(self, reason: str, param: str) -> ContextExceeded:
        return ContextExceeded.of(self.max_model_len, f"{reason} ({self.limiting_flag})", param)
