import json

import pytest

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint
from epd_gateway.planning.defaults import GenerationDefaults
from epd_gateway.settings import GatewaySettings


@pytest.fixture
def defaults(tmp_path, monkeypatch):
    """`other` is a folder with another generation config."""
    monkeypatch.chdir(tmp_path)
    own = {"temperature": 0.7, "top_k": 20, "presence_penalty": 1, "max_new_tokens": 99}
    files = {
        "config.json": {"model_type": "llama"},
        "generation_config.json": own | {"eos_token_id": [3, 4]},
        "other/generation_config.json": {"top_p": 0.5, "max_new_tokens": 7, "do_sample": True},
    }
    (tmp_path / "other").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    return lambda **flags: GenerationDefaults.of(Checkpoint(tmp_path), GatewaySettings(**flags))


@pytest.mark.parametrize(
    ("source", "override", "changed", "lengths"),
    [
        ("auto", "{}", {"temperature": 0.7, "top_k": 20}, (99, None)),
        ("vllm", "{}", {}, (None, None)),
        ("other", "{}", {"top_p": 0.5}, (7, 7)),
        ("auto", '{"top_k": 5, "max_new_tokens": 8}', {"temperature": 0.7, "top_k": 5}, (8, 8)),
        (
            "vllm",
            '{"presence_penalty": 1.5, "top_p": null}',
            {"presence_penalty": 1.5},
            (None,) * 2,
        ),
    ],
)
def test_the_override_is_laid_over_the_chosen_file(defaults, source, override, changed, lengths):
    chosen = defaults(generation_config=source, override_generation_config=override)
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert chosen.sampling == neutral | {"presence_penalty": 0, "frequency_penalty": 0} | changed
    assert (chosen.chat_tokens, chosen.most_tokens) == lengths
    assert chosen.end_tokens == (3, 4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"generation_config": "nowhere"}, "auto, vllm or a folder"),
        ({"override_generation_config": "[]"}, "must be a JSON object"),
        ({"override_generation_config": '{"num_beams": 4}'}, 'cannot set "num_beams"'),
        ({"override_generation_config": '{"top_p": 2}'}, "top_p: Input should be less"),
        ({"override_generation_config": '{"temperature": NaN}'}, "temperature"),
        ({"override_generation_config": '{"max_new_tokens": 0}'}, "positive integer"),
    ],
)
def test_what_cannot_be_honoured_stops_the_start(defaults, flags, words):
    with pytest.raises(StartupError, match=words):
        defaults(**flags)


def test_a_root_path_is_a_plain_path():
    given = (None, "/", "llm", "/a/v1.5/")
    assert [GatewaySettings(root_path=path).prefix() for path in given] == [
        "",
        "",
        "/llm",
        "/a/v1.5",
    ]
    for path in ("http://example.com/llm", "/a b", "/a/../b", "/<b>"):
        with pytest.raises(StartupError, match="--root-path"):
            GatewaySettings(root_path=path).prefix()
