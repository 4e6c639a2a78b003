"""A worker's totals since it started. Each is declared here once, with the metric that shows it."""

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass

from epd.roles import Roles

_ENCODER, _LANGUAGE = Roles.ENCODER, Roles.LANGUAGE


@dataclass(frozen=True)
class Metric:
    name: str  # vLLM's, where it means the same
    meaning: str
    label: str | None = None  # tells apart the counters that share the metric


@dataclass(frozen=True)
class Declaration:
    roles: Roles  # a worker with any of these has the counter
    metric: Metric | None
    label_value: str


def _counter(roles: Roles, metric: Metric | None = None, label_value: str = "") -> int:
    return dataclasses.field(default=0, metadata={"is": Declaration(roles, metric, label_value)})


_QUERIES = Metric("prefix_cache_queries", "Prompt tokens looked up in the KV pool.")
_HITS = Metric("prefix_cache_hits", "Of those, the tokens found there.")
_PEER_HITS = Metric("external_prefix_cache_hits", "Tokens pulled from a peer's cache.")
_COMPUTED = Metric("computed_tokens", "Tokens run through the language model, and not rejected.")
_PROPOSALS = Metric("spec_decode_num_drafts", "Proposals that a step checked.")
_PROPOSED = Metric("spec_decode_num_draft_tokens", "The tokens in them.")
_ACCEPTED = Metric("spec_decode_num_accepted_tokens", "Of those, the tokens that were right.")
_PREEMPTIONS = Metric("num_preemptions", "Sequences that gave way in a full pool.")
_ADMITTED = Metric("stage_admitted", "Sequences or units that left the queue.", "stage")
_QUEUE_TIME = Metric("stage_queue_seconds", "Their time in the queue.", "stage")
_STEPS = Metric("stage_steps", "Steps run on the device.", "stage")
_STEP_TIME = Metric("stage_compute_seconds", "Their time on the device.", "stage")
_PACED = Metric("paced_seconds", "Time for which streams left the cores to a picture.")
_PULLED = Metric("transfer_bytes", "Bytes pulled from peers.", "kind")
_PULL_TIME = Metric("transfer_seconds", "Time spent pulling them.", "kind")
_TIER_HITS = Metric("kv_tier_hits", "Prompt tokens whose KV was read from a tier.", "tier")
_TIER_READ = Metric("kv_tier_read_bytes", "Bytes read from a KV tier.", "tier")
_TIER_READ_TIME = Metric("kv_tier_read_seconds", "Time spent reading them.", "tier")
_TIER_WRITTEN = Metric("kv_tier_written_bytes", "Bytes written to a KV tier.", "tier")
_TIER_DROPPED = Metric("kv_tier_dropped_blocks", "Blocks that did not reach a KV tier.", "tier")
_FOLDER_FAULTS = Metric("kv_folder_faults", "Uses of the KV folder that failed.", "kind")
_UNITS = Metric("encoder_units", "Units asked for, by where they came from.", "source")


@dataclass(slots=True)
class Counters:
    """The names are the keys of `counters` in /cluster. Those of time count microseconds."""

    queried_tokens: int = _counter(_LANGUAGE, _QUERIES)
    cached_tokens: int = _counter(_LANGUAGE, _HITS)
    peer_cached_tokens: int = _counter(_LANGUAGE, _PEER_HITS)
    computed_tokens: int = _counter(_LANGUAGE, _COMPUTED)
    preemptions: int = _counter(_LANGUAGE, _PREEMPTIONS)
    admitted_sequences: int = _counter(_LANGUAGE, _ADMITTED, "language")
    sequence_queue_us: int = _counter(_LANGUAGE, _QUEUE_TIME, "language")
    steps: int = _counter(_LANGUAGE, _STEPS, "language")
    step_us: int = _counter(_LANGUAGE, _STEP_TIME, "language")
    paced_us: int = _counter(_LANGUAGE, _PACED)
    largest_step_sequences: int = _counter(_LANGUAGE)
    proposals: int = _counter(Roles.DECODE, _PROPOSALS)
    proposed_tokens: int = _counter(Roles.DECODE, _PROPOSED)
    accepted_tokens: int = _counter(Roles.DECODE, _ACCEPTED)

    encoded_units: int = _counter(_ENCODER, _UNITS, "computed")
    memory_units: int = _counter(_ENCODER, _UNITS, "memory")
    loaded_units: int = _counter(_ENCODER, _UNITS, "folder")
    admitted_units: int = _counter(_ENCODER, _ADMITTED, "vision")
    unit_queue_us: int = _counter(_ENCODER, _QUEUE_TIME, "vision")
    encoder_steps: int = _counter(_ENCODER, _STEPS, "vision")
    encoder_step_us: int = _counter(_ENCODER, _STEP_TIME, "vision")
    largest_step_patches: int = _counter(_ENCODER)

    served_units: int = _counter(_ENCODER)
    served_blocks: int = _counter(_LANGUAGE)
    pulled_blocks: int = _counter(_LANGUAGE)
    pulled_tail_blocks: int = _counter(_LANGUAGE)
    pulled_block_bytes: int = _counter(_LANGUAGE, _PULLED, "kv")
    block_pull_us: int = _counter(_LANGUAGE, _PULL_TIME, "kv")
    pulled_units: int = _counter(_LANGUAGE)
    pulled_unit_bytes: int = _counter(_LANGUAGE, _PULLED, "embedding")
    unit_pull_us: int = _counter(_LANGUAGE, _PULL_TIME, "embedding")
    nixl_bytes: int = _counter(_LANGUAGE)
    nixl_fallback_bytes: int = _counter(_LANGUAGE)
    nixl_retired_buffers: int = _counter(_ENCODER | _LANGUAGE)
    ipc_bytes: int = _counter(_LANGUAGE)
    ipc_fallback_bytes: int = _counter(_LANGUAGE)

    host_cached_tokens: int = _counter(_LANGUAGE, _TIER_HITS, "host")
    host_read_bytes: int = _counter(_LANGUAGE, _TIER_READ, "host")
    host_read_us: int = _counter(_LANGUAGE, _TIER_READ_TIME, "host")
    host_written_bytes: int = _counter(_LANGUAGE, _TIER_WRITTEN, "host")
    host_dropped_blocks: int = _counter(_LANGUAGE, _TIER_DROPPED, "host")
    folder_cached_tokens: int = _counter(_LANGUAGE, _TIER_HITS, "folder")
    folder_read_bytes: int = _counter(_LANGUAGE, _TIER_READ, "folder")
    folder_read_us: int = _counter(_LANGUAGE, _TIER_READ_TIME, "folder")
    folder_written_bytes: int = _counter(_LANGUAGE, _TIER_WRITTEN, "folder")
    folder_dropped_blocks: int = _counter(_LANGUAGE, _TIER_DROPPED, "folder")
    folder_damaged_faults: int = _counter(_LANGUAGE, _FOLDER_FAULTS, "damaged")
    folder_error_faults: int = _counter(_LANGUAGE, _FOLDER_FAULTS, "error")
    folder_timeout_faults: int = _counter(_LANGUAGE, _FOLDER_FAULTS, "timeout")

    def add(self, name: str, amount: int) -> None:
        setattr(self, name, getattr(self, name) + amount)

    def of(self, roles: Roles) -> Iterator[tuple[str, Declaration, int]]:
        """The name, declaration and value of each counter that a worker with `roles` has."""
        for field in dataclasses.fields(self):
            if (declaration := field.metadata["is"]).roles & roles:
                yield field.name, declaration, getattr(self, field.name)


def microseconds_since(started_s: float) -> int:
    """`started_s` is a reading of `time.perf_counter`."""
    return int((time.perf_counter() - started_s) * 1e6)
