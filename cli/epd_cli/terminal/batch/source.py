"""Reads the source that `epd batch` and `epd replay` are given."""

from pathlib import Path

from epd_cli.terminal.batch.files import Question, is_media, read_files
from epd_cli.terminal.batch.items import Batch
from epd_cli.terminal.batch.requests import read_requests
from epd_cli.terminal.batch.schema import read_schema
from epd_cli.terminal.gateway import CommandError
from epd_cli.terminal.settings import Asking, Extraction


def read_batch(source: Path, prompt: str | None, asking: Asking, extraction: Extraction) -> Batch:
    schema = read_schema(extraction.schema) if extraction.schema else None
    if source.is_dir() or is_media(source):
        if prompt is None:
            raise CommandError(f"give the question about {source} as --prompt")
        batch = read_files(source, Question(prompt, asking, schema, extraction.per_page))
        if not batch.items:
            raise CommandError(f"{source} has no pictures, documents or videos")
        return batch
    if prompt is not None or extraction.per_page:
        raise CommandError(
            f"{source} is no folder, picture, document or video, and a JSONL file of requests "
            "takes neither --prompt nor --per-page"
        )
    return read_requests(source, schema)
