"""Finds and checks the model of --speculative-model, and says how it is run.

Nothing here imports torch, since the memory estimate reads it.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from epd.errors import StartupError
from epd.models.family import Model
from epd.models.formats import quantization_config
from epd.models.registry import open_model
from epd.settings import Compute, EngineSettings

log = logging.getLogger(__name__)

SEQUENCES = 8
"""That it drafts for at once. A larger batch has few rows to spare."""

STATES = 3
"""Of a recurrent model, for each sequence: one after known tokens, and two for its own in turn."""


@dataclass(frozen=True)
class Draft:
    model: Model  # without its tower
    compute: Compute

    @staticmethod
    def of(compute: Compute) -> "Draft | None":
        """For settings that have come through `with_fetched_draft`."""
        if not (folder := compute.engine.speculative_model):
            return None
        model, device = open_model(folder), compute.device
        if quantization_config(model.checkpoint.read_json("config.json")):
            device = replace(device, quantization="none")
        engine = EngineSettings(
            block_size=compute.engine.block_size,
            max_num_seqs=SEQUENCES,
            enforce_eager=compute.engine.enforce_eager,
        )
        return Draft(replace(model, vision=None), Compute(device, engine))

    def context_length(self, max_model_len: int) -> int:
        """Also the tokens in its pool, which its sequences share."""
        return min(max_model_len, self.model.language.max_positions)


def with_fetched_draft(
    compute: Compute, model: Model, download_dir: Path | None, *, decodes: bool = True
) -> Compute:
    """With a folder in place of a hub name, or with nothing where the draft has no use."""
    name, folder = compute.engine.speculative_model, None
    if name and not compute.engine.speculation:
        log.info("--speculative-model has no effect with --no-speculation")
    elif name and decodes:
        try:
            _check_tokens(model, open_model(name, weights=False, download_dir=download_dir))
            folder = str(open_model(name, download_dir=download_dir).checkpoint.folder)
        except StartupError as error:
            raise StartupError(f"--speculative-model {name}: {error}") from error
    return replace(compute, engine=replace(compute.engine, speculative_model=folder))


def _check_tokens(model: Model, draft: Model) -> None:
    """Either may have more tokens at the end, as a text model lacks those for pictures."""
    served, drafted = _tokens(model), _tokens(draft)
    for number in sorted(served.keys() & drafted.keys()):
        if served[number] != drafted[number]:
            raise StartupError(
                f"its tokenizer is not the served model's: token {number} is {drafted[number]!r} "
                f"in it, and {served[number]!r} in the served model. Choose one of the same family"
            )


def _tokens(model: Model) -> dict[int, str]:
    description = model.checkpoint.tokenizer_json()
    try:
        vocabulary = Tokenizer.from_str(description).get_vocab()
    except Exception as error:  # tokenizers raises no narrower type
        raise StartupError(
            f"cannot read the tokenizer in {model.checkpoint.folder}: {error}"
        ) from error
    return {number: token for token, number in vocabulary.items()}
