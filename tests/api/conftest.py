import json
import shutil

import pytest

from tests.api.gateways import KEY, TOOL_TEMPLATE, sdk_for, second_gateway
from tests.support.stack import Fleet


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="package")
def api(tiny_vlm, media_folder):
    """Shared by these tests, so none may harm it or count on a cold cache."""
    flags = {
        "api_key": KEY,
        "allowed_media_domains": "127.0.0.1",
        "allowed_local_media_path": media_folder,
        "allowed_origins": '["https://app.example"]',
    }
    with Fleet(tiny_vlm).with_workers("e/p/d", **flags) as fleet:
        yield fleet


@pytest.fixture(scope="package")
def narrow(api):
    """A gateway with low limits, and no leave to fetch from loopback or to read files."""
    return second_gateway(
        api,
        max_body_bytes=100_000,
        max_json_depth=8,
        max_n=2,
        max_grammar_bytes=300,
        max_image_pixels=10_000,
        limit_mm_per_prompt='{"image": 2}',
        allowed_media_domains=None,
        allowed_local_media_path=None,
        allowed_origins=None,
    )


@pytest.fixture(scope="package")
def sdk(api):
    return sdk_for(api)


@pytest.fixture(scope="package")
def grpc_address(api):
    return api.http.get("/cluster").json()["grpc_address"]


@pytest.fixture(scope="package")
def agent(tiny_vlm, tmp_path_factory):
    """The tiny model with tool tags in its tokenizer, a tool format, and sampling defaults."""
    from tokenizers import Tokenizer

    folder = shutil.copytree(tiny_vlm, tmp_path_factory.mktemp("agent") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 4096
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    (template := folder.parent / "tools.jinja").write_text(TOOL_TEMPLATE)
    with Fleet(folder).with_workers("epd", chat_template=template) as fleet:
        yield fleet
