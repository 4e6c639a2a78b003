"""Lines of the kind that model cards and deployments give for `vllm serve`."""

import json
import os
import re
import shlex
from importlib import metadata
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from epd_cli.line import vllm
from epd_cli.line.variables import drop_service_links, unknown_variables
from epd_cli.line.vllm_flags import NEEDLESS, REFUSED, SHORT
from epd_cli.main import app

ROOT = Path(__file__).parents[2]
PROGRAM = typer.main.get_command(app)
OWN = {
    name
    for parameter in PROGRAM.commands["serve"].params
    for name in (*parameter.opts, *parameter.secondary_opts)
} | {"--config", "--model", "--help"}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("EPD_")}
    monkeypatch.setattr(os, "environ", clean)
    return clean


def read(line, command="serve"):
    """The settings that the line changes, and the flags that got a notice."""

    def parse(words):
        parent = PROGRAM.context_class(PROGRAM)
        return PROGRAM.commands[command].make_context(command, words, parent)

    context, plain = parse(shlex.split(line)), parse(["no/model"]).params
    changed = {name: value for name, value in context.params.items() if value != plain[name]}
    for name, value in changed.items():
        if isinstance(value, str) and value.startswith("{"):
            changed[name] = json.loads(value)
        elif isinstance(value, tuple | Path):
            changed[name] = list(value) if isinstance(value, tuple) else str(value)
    return changed, [notice.split()[0] for notice in context.meta["epd.notices"]]


def refusal(line, command="serve"):
    with pytest.raises(typer.TyperException) as refused:
        read(line, command)
    return refused.value.format_message()


@pytest.mark.parametrize(
    ("line", "settings", "noticed"),
    [
        (
            "o/m -tp 4 --limit-mm-per-prompt.video 0 --mm-encoder-tp-mode data --async-scheduling "
            "--mm-processor-cache-type shm --max-model-len 128k",
            {"tensor_parallel_size": 4, "limit_mm_per_prompt": {"video": 0}}
            | {"async_scheduling": True, "max_model_len": 128_000},
            "--mm-encoder-tp-mode --mm-processor-cache-type",
        ),
        (
            "o/m -dp 2 -ep --language-model-only --reasoning-parser qwen3 --enable-prefix-caching "
            "--enable-auto-tool-choice --tool-call-parser qwen3_coder",
            {"topology": "epd", "decodes": 2, "reasoning_parser": "qwen3"}
            | {"limit_mm_per_prompt": {"image": 0, "video": 0}},
            "--data-parallel-size --enable-expert-parallel --enable-auto-tool-choice "
            "--tool-call-parser",
        ),
        (
            "--model o/m --host 0.0.0.0 --max_model_len=32K --disable_chunked_mm_input "
            "--limit-mm-per-prompt image=4,audio=0 --trust_remote_code --dtype half",
            {"host": "0.0.0.0", "max_model_len": 32_768, "dtype": "float16"}
            | {"limit_mm_per_prompt": {"image": 4, "audio": 0}},
            "--disable-chunked-mm-input --trust-remote-code",
        ),
        (
            "o/m -q awq_marlin --kv-cache-dtype auto -pp 1 --max-model-len -1 --swap-space 16 "
            "--no-enable-chunked-prefill --no-enable-prefix-caching --tokenizer o/m -O3",
            {"enable_prefix_caching": False},
            "--quantization --kv-cache-dtype --pipeline-parallel-size --max-model-len --swap-space "
            "--no-enable-chunked-prefill --tokenizer --optimization-level",
        ),
        (
            """o/m -q fp8 -sc '{"method": "mtp"}' -cc.cudagraph_mode=PIECEWISE """
            "--cudagraph-capture-sizes 1 2 4 --kv-cache-memory 1.5g --shutdown-timeout 5",
            {"quantization": "fp8", "kv_cache_memory_bytes": 1_500_000_000, "drain_timeout_s": 5},
            "--speculative-config --compilation-config --cudagraph-capture-sizes",
        ),
        (
            """o/m -sc '{"model": "o/small", "num_speculative_tokens": 5}'""",
            {"speculative_model": "o/small"},
            "--speculative-config",
        ),
        ("o/m -sc.method draft_model -sc.model o/small", {"speculative_model": "o/small"}, ""),
        ("""o/m -sc '{"model": "o/EAGLE3-m"}'""", {}, "--speculative-config"),
        (
            "o/m --speculative-model [ngram] --num-speculative-tokens 5",
            {},
            "--speculative-model --num-speculative-tokens",
        ),
        (
            """o/m --media-io-kwargs '{"video": {"num_frames": -1, "fps": 2}}' """
            """--mm-processor-kwargs '{"min_pixels": 784}' --mm_processor_kwargs.max_pixels 1M """
            """--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}}'""",
            {"mm_processor_kwargs": {"min_pixels": 784, "max_pixels": 2**20, "fps": 2}}
            | {"limit_mm_per_prompt": {"image": 2}},
            "",
        ),
        (
            "o/m --enable-lora --max-lora-rank 64 --kv-offloading-size 0.5 --seed 0 "
            """--lora-modules a=/a '{"name":"b", "path":"/b"}' """
            "--default-chat-template-kwargs.enable_thinking False "
            "--generation-config vllm --override-generation-config.top_k 5 --root-path /llm",
            {"lora_modules": ["a=/a", '{"name":"b", "path":"/b"}'], "kv_host_cache_bytes": 2**29}
            | {"default_chat_template_kwargs": {"enable_thinking": False}, "root_path": "/llm"}
            | {"generation_config": "vllm", "override_generation_config": {"top_k": 5}, "seed": 0},
            "--enable-lora --max-lora-rank",
        ),
        (
            "--served-model-name big 7k --api-key k1 k2 --download-dir /models --api-key k3 o/m",
            {"served_model_name": ["big", "7k"], "api_key": ["k1", "k2", "k3"]}
            | {"download_dir": "/models"},
            "",
        ),
    ],
)
def test_a_line_is_honoured_and_what_has_no_effect_is_named(line, settings, noticed):
    assert read(line) == ({"model": "o/m", **settings}, noticed.split())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-pp 2", "--pipeline-parallel-size is not supported: split the model with --tensor-para"),
        ("""--kv-transfer-config '{"kv_role": "kv_both"}'""", "--kv-cache-dir"),
        ("--kv-cache-dtype fp8", "--dtype"),
        ("--hf-overrides.rope_parameters.factor 4", "config.json"),
        ("--tokenizer other/tokenizer", "the tokenizer is the model's"),
        ("--logprobs-mode processed_logprobs", "model's own distribution"),
        ("--structured-outputs-config.disable_any_whitespace true", "structured_outputs"),
        ("--load-format dummy", ".safetensors"),
        ("-q gptq", "takes int8 and fp8"),
        ("--media-io-kwargs.image.rgba_background_color [0,0,0]", "only a video's fps"),
        (
            "--max-model-length 5",
            "No such option: --max-model-length. Did you mean --max-model-len",
        ),
        ("--model o/other", "more than one model"),
        ("--port", "--port needs a value"),
        ("--api-key --port 80", "--api-key needs a value"),
        ("--tool-call-parser --enforce_eager", "--tool-call-parser needs a value"),
        ("--config", "--config needs a value"),
        ("--trust-remote-code=no", "takes no value"),
        ("--enforce-eager.a 1", "no dotted key"),
        ("--limit-mm-per-prompt 3", "must be a JSON object"),
        ("--max-num-seqs 0k", "--max-num-seqs"),
        ("--kv-offloading-size 1e308", "must be a number of GiB"),
        pytest.param("--limit-mm-per-prompt " + "[" * 3000, "must be a JSON object", id="deep"),
    ],
)
def test_a_refusal_names_our_way(line, words):
    assert words in refusal(f"o/m {line}")


@pytest.mark.parametrize(
    "line",
    [
        *("--hf-token SECRET", "--api-key a -SECRET", "--api-keys SECRET", "'--api-key SECRET'"),
        "--redis-password a SECRET",
    ],
)
def test_a_refusal_shows_no_secret(line):
    assert "SECRET" not in refusal(f"o/m {line}")


def test_every_refused_flag_is_refused_and_every_needless_one_changes_nothing():
    def lines(rows):
        flags = (flag.removesuffix("...") for row in rows for flag in row.flags.split())
        return [(flag.partition("=")[0], flag.replace("=X", """ '{"a": 1}'""")) for flag in flags]

    assert not OWN & vllm.TAKES.keys()
    for name, line in lines(REFUSED):
        assert refusal(f"o/m {line}").startswith(f"{name} is not supported: ")
    for name, line in lines(NEEDLESS):
        assert read(f"o/m {line}") == ({"model": "o/m"}, [name])


def test_the_line_wins_over_the_file_and_the_file_over_variables(tmp_path, variables):
    (config := tmp_path / "serve.yaml").write_text(
        """
        model: o/filed
        port: 9000
        max_model_len: 4K
        api-key: [0123, yes]
        served-model-name: 1.10
        enable-prefix-caching: false
        trust-remote-code: true
        enable-sleep-mode: false
        kv-cache-dtype: fp8
        revision:
        limit-mm-per-prompt: {image: 2, video: 1}
        """
    )
    variables |= {"EPD_PORT": "1", "EPD_THREADS": "3"}
    assert "--kv-cache-dtype is not supported" in refusal(f"--config {config}")
    filed = {"model": "o/filed", "port": 9000, "max_model_len": 4096, "api_key": ["0123", "yes"]}
    filed |= {"served_model_name": ["1.10"], "enable_prefix_caching": False}
    filed |= {"limit_mm_per_prompt": {"image": 2, "video": 1}}
    line = f"--kv-cache-dtype auto --config {config}"
    noticed = ["--trust-remote-code", "--no-enable-sleep-mode", "--kv-cache-dtype"]
    assert read(line) == (filed, noticed)

    del filed["enable_prefix_caching"]
    filed |= {"model": "o/m", "api_key": ["k"], "limit_mm_per_prompt": {"image": 2, "video": 0}}
    assert read(
        f"o/m --api-key k --enable-prefix-caching --limit-mm-per-prompt.video 0 {line}"
    ) == (
        filed,
        noticed,
    )


def test_one_file_serves_a_gateway_and_its_workers(tmp_path, variables):
    (config := tmp_path / "fleet.yaml").write_text("{model: o/m, max-num-seqs: 7, max-n: 3}")
    assert read(f"--config {config}", "gateway")[0] == {"model": "o/m", "max_n": 3}
    assert read(f"--config {config}", "decode")[0] == {"model": "o/m", "max_num_seqs": 7}
    assert "not a flag of this command" in refusal("o/m --max-num-seqs 7", "gateway")
    variables["EPD_CONFIG"] = str(config)
    assert PROGRAM.commands["serve"].make_context("serve", []).params["max_num_seqs"] == 7


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read --config"),
        (b"port: 1\napi-key: [SECRET\n", "is not valid YAML at line 3"),
        (b"api-key: !!python/name:os.SECRET", "is not valid YAML at line 1"),
        (b"\xff\x00SECRET", "is not valid YAML"),
        (b"- SECRET", "must map flags to values"),
        (b"prot: 1", "Did you mean --port?"),
        (b"port: [1, 2]", "--port"),
        (b"enforce-eager: perhaps", "takes no value"),
        (b"api-key: SECRET\napi-key: SECRET2", "twice"),
        (b"api-key: #SECRET", "has no value"),
        (b"api-key: &SECRET", "has no value"),
        (b"{api-key:SECRET}", "--api-key in the --config file and its value"),
        (b"config: other.yaml", "cannot name another file"),
        (b"limit-mm-per-prompt: {2026-01-01: 1}", "put it in quotes"),
        pytest.param(b"port: " + b"[" * 3000, "not valid YAML", id="deep"),
    ],
)
def test_a_bad_file_is_refused_without_its_secrets(tmp_path, content, words):
    if content:
        (tmp_path / "a.yaml").write_bytes(content)
    message = refusal(f"o/m --config {tmp_path}/a.yaml")
    assert words in message
    assert "SECRET" not in message


def test_an_unknown_variable_gets_the_nearest_name(variables):
    variables |= {"EPD_MAX_MODEL_LENGTH": "SECRET", "EPD_URL": "x", "EPD_CONFIG": ""}
    assert list(unknown_variables(PROGRAM)) == [
        "EPD_MAX_MODEL_LENGTH is not a setting, and is ignored. The nearest is EPD_MAX_MODEL_LEN"
    ]
    assert "The nearest is" in CliRunner().invoke(app, ["status", "--help"]).stderr


def test_kubernetes_and_our_own_deployments_set_no_unknown_variable(variables):
    address = "tcp://10.0.0.1:8000"
    for service in ("EPD", "EPD_REDIS"):
        links = {"PORT": address, "PORT_8000_TCP": address, "PORT_8000_TCP_PROTO": "tcp"}
        links |= {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "8000", "SERVICE_PORT_HTTP": "8000"}
        variables |= {f"{service}_{name}": value for name, value in links.items()}
    drop_service_links()
    assert not any(name.startswith("EPD_") for name in variables)

    files = [*ROOT.glob("compose*.yaml"), *ROOT.glob("docker/*"), *ROOT.glob("deploy/helm/**/*.*")]
    names = {name for file in files for name in re.findall(r"\bEPD_[A-Z_]+", file.read_text())}
    variables |= dict.fromkeys(names, "8000")
    drop_service_links()
    assert {"EPD_PORT", "EPD_TOPOLOGY"} <= variables.keys()
    assert list(unknown_variables(PROGRAM)) == []


def test_the_version_is_the_packages():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"epd {metadata.version('epd-serve')}\n")


PAGE = (ROOT / "docs/from-vllm.md").read_text()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def test_the_pages_tables_say_what_the_code_does():
    def listed(title):
        section = PAGE.split(f"### {title}\n")[1].split("\n#")[0]
        return [row.split("|")[1:3] for row in section.splitlines() if re.match(r"\| \[?`", row)]

    for title, rows in (("Accepted with a notice", NEEDLESS), ("Refused", REFUSED)):
        plain = [(flags_in(f), why.replace("`", "").strip().lower()) for f, why in listed(title)]
        assert plain == [(flags_in(row.flags), row.reason.replace("`", "").lower()) for row in rows]
        assert flags_in(" ".join(row.reason for row in rows)) <= OWN
    honoured = flags_in(" ".join(flags for flags, _ in listed("Honoured")))
    assert honoured - OWN - SHORT.keys() == vllm.TRANSLATED.keys()
    assert set(SHORT.values()) <= OWN | vllm.TAKES.keys()
    assert all(f"`{short}`" in PAGE for short in SHORT)


def test_the_pages_examples_work(tmp_path):
    line, notices, config = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)[:3]
    settings, noticed = read(line.removeprefix("epd serve").replace("\\\n", ""))
    assert settings["api_key"] == ["OLD", "NEW"]
    assert noticed == [notice.split()[0] for notice in notices.splitlines()]
    (tmp_path / "serve.yaml").write_text(config)
    assert read(f"--config {tmp_path}/serve.yaml")[0]["max_model_len"] == 32_768
