"""All that a gateway depends on is in the `system_fingerprint`, or is known to change no bit."""

import ast
import json
import shutil
import sys
from dataclasses import fields
from datetime import date
from importlib import metadata
from pathlib import Path

import matplotlib
import pytest

import epd.documents
import epd_gateway
from epd.models.registry import open_model
from epd.settings import FleetSettings, ModelSettings
from epd.telemetry.settings import TelemetrySettings
from epd_gateway.budget import MemoryBudget
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning import fingerprint
from epd_gateway.planning.defaults import GenerationDefaults
from epd_gateway.planning.planner import Planner
from epd_gateway.planning.sampling import SamplingRules
from epd_gateway.settings import GatewaySettings, LimitSettings

SETTINGS = (
    *(ModelSettings, GatewaySettings, LimitSettings, MediaSettings),
    *(FleetSettings, TelemetrySettings),
)
DATED = "{{ strftime_now('%d %b %Y') }}{% for m in messages %}<think>{{ m.role }}{% endfor %}"
FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")

COUNTING = {
    # The setting, another value for it, and the part that this changes.
    "max_model_len": (1000, "max_model_len"),
    "chat_template": (f"{DATED}.", "chat_template"),
    "default_chat_template_kwargs": ('{"enable_thinking": false}', "chat_template"),
    "generation_config": ("vllm", "sampling_defaults"),
    "override_generation_config": ('{"max_new_tokens": 9}', "sampling_defaults"),
    "chat_template_date": ("2025-01-31", "date"),
    "reasoning_parser": ("think", "reasoning_parser"),
    "mm_processor_kwargs": ('{"do_image_splitting": false}', "mm_processor_kwargs"),
    "max_video_frames": (5, "max_video_frames"),
    "max_image_pixels": (10_000, "max_image_pixels"),
    "pdf_fallback_font": (FONT, "pdf_fallback_font"),
}

HARMLESS = {
    "It says where the model's files are, and those count": "revision download_dir",
    "It says who may reach whom, and how": """
        served_model_name model_root host port grpc_port api_server_count api_key allowed_origins
        ssl_certfile ssl_keyfile workers redis redis_password cluster_token_file tls_cert tls_key
        tls_ca tls_server_name tls_mutual transport cuda_ipc
        enable_tokenizer_info_endpoint root_path""",
    "It refuses a request or ends it with an error, and never shapes one": """
        worker_wait_s max_concurrent_requests max_connections client_timeout_s
        keep_alive_timeout_s max_body_bytes request_memory_bytes max_json_values max_json_depth
        max_n max_grammar_bytes allowed_media_domains allowed_local_media_path max_media_bytes
        max_frame_pixels max_video_pixels media_fetch_timeout_s limit_mm_per_prompt max_pages
        drain_timeout_s""",
    "A reply names its seed": "seed",
    "It changes only when things happen": "priority_step_s pixel_cache_bytes role_window_s",
    "It only watches": " ".join(["log_level", *(f.name for f in fields(TelemetrySettings))]),
}

HARMLESS_PACKAGES = {
    "Its results are fixed by a standard": "blake3 pybase64",
    "Its releases go with pydantic-core's, which counts": "pydantic",
    "It carries or watches requests": """
        cachetools fastapi google grpc httpcore httptools httpx prometheus_client psutil starlette
        uvicorn""",
}


def words(reasons):
    return {word for text in reasons.values() for word in text.split()}


@pytest.fixture(scope="module")
def folder(tiny_vlm, tmp_path_factory):
    from tokenizers import Tokenizer

    folder = shutil.copytree(tiny_vlm, tmp_path_factory.mktemp("thinker") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text('{"top_k": 20}')
    return folder


def parts_of(folder, **values):
    values = {"chat_template": DATED} | values
    naming, settings, limits, media = (
        kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})
        for kind in SETTINGS[:4]
    )
    model = open_model(str(folder))
    planner = Planner(model, model.context_length(naming.max_model_len), media, limits, settings)
    defaults = GenerationDefaults.of(model.checkpoint, settings)
    rules = SamplingRules(defaults, planner, limits, MemoryBudget(1 << 30))
    return fingerprint.GatewayParts(model, planner, rules.defaults, settings, media).now()


def changed(before, after):
    return {name for name in {*before, *after} if before.get(name) != after.get(name)}


def test_every_setting_counts_or_has_a_reason_not_to():
    """If this fails, add the setting to `GatewayParts` and `COUNTING`, or to `HARMLESS`."""
    names = {field.name for kind in SETTINGS for field in fields(kind)}
    assert names ^ {*COUNTING, *words(HARMLESS)} == set()
    assert not words(HARMLESS) & COUNTING.keys()


@pytest.mark.parametrize("setting", COUNTING)
def test_a_setting_that_counts_changes_its_part_and_no_other(folder, setting):
    value, part = COUNTING[setting]
    assert changed(parts_of(folder), parts_of(folder, **{setting: value})) == {part}


def test_harmless_settings_and_the_models_place_change_nothing(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "elsewhere")
    harmless = {"port": 1, "max_n": 2, "pixel_cache_bytes": 0, "mm_processor_kwargs": "{ }"}
    assert parts_of(moved, **harmless) == parts_of(folder)


def test_every_package_that_the_gateway_imports_counts_or_has_a_reason_not_to():
    imported = set()
    folders = (Path(package.__file__).parent for package in (epd_gateway, epd.documents))
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    outside = imported - {*sys.stdlib_module_names, "epd", "epd_gateway"}
    libraries = (*fingerprint.LIBRARIES, *fingerprint.MEDIA_LIBRARIES)
    counted = {name.replace("-", "_").replace("pillow", "PIL") for name in libraries}
    assert outside - words(HARMLESS_PACKAGES) == counted


def test_another_release_of_a_library_changes_its_part(folder, monkeypatch):
    before, real = parts_of(folder), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0" if name == "pillow" else real(name))
    assert changed(before, parts_of(folder)) == {"pillow"}


@pytest.mark.parametrize(
    ("file", "change", "part"),
    [
        ("generation_config.json", {"temperature": 0.5}, "sampling_defaults"),
        ("generation_config.json", {"max_new_tokens": 5}, "sampling_defaults"),
        ("generation_config.json", {"eos_token_id": [7]}, "sampling_defaults"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "tokenizer"),
        ("tokenizer_config.json", {"bos_token": "<think>"}, "tokenizer"),
        ("video_preprocessor_config.json", {"fps": 9}, "video_config"),
    ],
)
def test_a_file_that_only_the_gateway_reads_counts(folder, tmp_path, file, change, part):
    path = shutil.copytree(folder, tmp_path / "model") / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    assert changed(parts_of(folder), parts_of(path.parent)) == {part}


def test_the_date_counts_only_where_it_is_written_and_a_pinned_one_repeats_its_day(folder):
    before = date.today()
    parts = parts_of(folder)
    assert before <= date.fromisoformat(parts["date"]) <= date.today()
    assert parts == parts_of(folder, chat_template_date=parts["date"])
    assert "date" not in parts_of(folder, chat_template=None, chat_template_date="2025-01-31")
