"""Where one choice's time went, and what it found cached."""

import time
from dataclasses import replace

from epd_gateway.output import Progress, TimelineEntry
from epd_gateway.telemetry import events

STAGES = ("plan", "queue", "encode", "prefill", "transfer", "decode")


class Timeline:
    """Stages overlap, so each is charged the time for which the request waited on it last."""

    def __init__(self) -> None:
        self.entries: list[TimelineEntry] = []
        self.stage_seconds = dict.fromkeys(STAGES, 0.0)
        self.cached_tokens: int | None = None
        self.encoded_units: set[bytes] = set()
        self.recoveries = 0
        self._arrived_s = self._charged_s = time.monotonic()
        # Of the attempt in progress:
        self._open: dict[str | bytes, int] = {}  # indexes of entries, by stage or unit
        self._needs_prefill = False
        self._awaited_units: set[bytes] | None = None  # unknown until a worker has reserved

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._arrived_s

    def record(self, event: events.Event) -> None:
        match event:
            case events.GrammarCompiled() | events.PlanBuilt():
                self._charge("plan")
            case events.GroupFound():
                self._charge("queue")
            case events.TierRead(worker, tier, seconds):
                self._read_tier(worker, tier, seconds)
            case events.DecodeReserved(cached_tokens, needs_prefill):
                self._charge("queue")
                self._needs_prefill = needs_prefill
                if not needs_prefill:
                    self._found_cached(cached_tokens)
                    self._awaited_units = set()
            case events.PrefillReserved(worker, cached_tokens, needed_units):
                self._charge("queue")
                self._awaited_units = set(needed_units)
                self._found_cached(cached_tokens)
                self._begin("prefill", "prefill", worker)
            case events.EncodeStarted(worker, unit):
                self._begin(unit, "encode", worker, note="reused")
            case events.UnitReady(unit, encoded):
                self._charge("encode")
                self._extend(unit, note="encoded" if encoded else "reused")
                self.encoded_units.update([unit] if encoded else [])
                if self._awaited_units:
                    self._awaited_units.discard(unit)
            case events.PrefillAdvanced(awaits_units):
                self._extend("prefill")
                if not awaits_units:
                    self._charge("prefill")
            case events.PullRequested(worker) if "transfer" not in self._open:
                self._begin("transfer", "transfer", worker)
            case events.DecodeRunning(worker):
                if self._needs_prefill:
                    self._charge("transfer")
                self._extend("transfer")
                self._begin("decode", "decode", worker)
            case events.AttemptEnded():
                if "decode" in self._open:
                    self._charge("decode")
                self._extend("decode")
                self._open.clear()
            case events.Resuming():
                self.recoveries += 1

    def progress(self, units: int) -> Progress:
        """`units` counts those of the prompt."""
        encoded, awaited = self.encoded_units, self._awaited_units
        reused = 0 if awaited is None else units - len(encoded | awaited)
        return Progress(len(encoded), units, reused)

    def finish(self) -> None:
        """The wait for the request's other choices counts as decoding."""
        self._charge("decode")

    def _charge(self, stage: str) -> None:
        now = time.monotonic()
        self.stage_seconds[stage] += now - self._charged_s
        self._charged_s = now

    def _read_tier(self, worker: str, tier: str, seconds: float) -> None:
        """It ended about now. The rest of the wait for the worker's answer was its queue."""
        charged_s = min(seconds, time.monotonic() - self._charged_s)
        self.stage_seconds["transfer"] += charged_s
        self._charged_s += charged_s
        end_s = self.age_s
        times = round(max(end_s - seconds, 0), 6), round(end_s, 6)
        self.entries.append(TimelineEntry("transfer", worker, *times, tier))

    def _found_cached(self, tokens: int) -> None:
        """What a later attempt finds may be the request's own work, which is no hit."""
        if self.cached_tokens is None or tokens < self.cached_tokens:
            self.cached_tokens = tokens

    def _begin(self, key: str | bytes, stage: str, worker: str, note: str = "") -> None:
        now = round(self.age_s, 6)
        self._open[key] = len(self.entries)
        self.entries.append(TimelineEntry(stage, worker, now, now, note))

    def _extend(self, key: str | bytes, note: str = "") -> None:
        if (index := self._open.get(key)) is not None:
            end_s = round(self.age_s, 6)
            self.entries[index] = replace(self.entries[index], end_s=end_s, note=note)
