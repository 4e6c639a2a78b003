"""What a reply holds on request, in one shape for every API: logprobs and stats."""

from dataclasses import asdict, dataclass
from typing import Any

from epd_gateway.output import Delta, Summary
from epd_gateway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Speller:
    tokenizer: Tokenizer
    as_ids: bool

    def spell(self, token: int) -> str:
        """Half a character is written as its bytes, so that distinct tokens stay distinct."""
        if self.as_ids:
            return f"token_id:{token}"
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def logprobs(self, delta: Delta) -> dict[str, Any]:
        others = [self._entry(*top) for top in delta.top_logprobs]
        return self._entry(delta.token, delta.logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        data = list(self.tokenizer.token_bytes(token))
        return {"token": self.spell(token), "logprob": logprob, "bytes": data}


def stats(summary: Summary) -> dict[str, Any]:
    return {
        "units_encoded": summary.units_encoded,
        "units_reused": summary.units_reused,
        "recoveries": summary.recoveries,
        "speculated_tokens": summary.speculated_tokens,
        "media_sizes": [{"width": w, "height": h} for w, h in summary.media_sizes],
        "timeline": [asdict(entry) for entry in summary.timeline],
        "seconds": {stage: round(s, 6) for stage, s in summary.stage_seconds.items()},
    }
