"""The public gRPC service, and the clients of it."""

import json
import re
import shutil
import subprocess
import sys

import grpc
import pytest

import epd
from epd.client.requests import Options
from epd.errors import InvalidRequest, Unauthenticated
from epd.v1 import gateway_pb2 as pb
from epd.v1.gateway_pb2_grpc import GatewayServiceStub
from epd_gateway import request as pipeline
from tests.api.gateways import KEY, tokens_of
from tests.support.client import eventually
from tests.support.requests import chat, completion, file_of, picture

AUTHORIZATION = [("authorization", f"Bearer {KEY}")]


@pytest.fixture(scope="module")
def client(grpc_address):
    with epd.Client(grpc_address, KEY) as client:
        yield client


@pytest.fixture(scope="module")
def stub(grpc_address):
    with grpc.insecure_channel(grpc_address) as channel:
        yield GatewayServiceStub(channel)


def test_every_option_of_rest_is_in_the_proto_and_the_client():
    proto = set(pb.Options.DESCRIPTOR.fields_by_name)
    assert set(pipeline.Options.model_fields) - proto == {"response_format"}
    assert proto - set(Options.__annotations__) == {"return_progress"}


def test_raw_bytes_give_the_bits_that_rest_gives(api, client, tmp_path):
    options = {"n": 2, "seed": 9, "temperature": 0.8, "top_k": 30, "max_tokens": 10, "priority": 1}
    options |= {"min_tokens": 10, "logit_bias": {70: 2}, "top_logprobs": 2, "stop": "never"}
    options["return_token_ids"] = True
    rest = api.post(chat(picture(1), "What?", **options, ignore_eos=False)).json()
    (path := tmp_path / "a.png").write_bytes(file_of(picture(1)))

    for image in (path, path.read_bytes()):
        reply = client.chat(image, "What?", **options)
        assert reply.prompt_token_ids == (tuple(rest["prompt_token_ids"]),)
        assert list(reply.usage.media_sizes) == [pb.Usage.Size(width=192, height=96)]
        assert reply.usage.completion_tokens == rest["usage"]["completion_tokens"]
        for choice, twin in zip(reply.choices, rest["choices"], strict=True):
            assert (choice.text, choice.finish_reason) == (twin["message"]["content"], "length")
            logprobs = [entry["logprob"] for entry in twin["logprobs"]["content"]]
            assert [delta.logprob for delta in choice.deltas] == logprobs


def test_completions_tokens_and_the_model(api, client):
    ids = client.tokenize("The lazy dog")
    assert ids == tokens_of(api, {"prompt": "The lazy dog"})
    assert client.detokenize(ids) == "The lazy dog"
    reply = client.complete("The lazy dog", ids, temperature=0, max_tokens=8, ignore_eos=True)
    assert [c.text for c in reply.choices] == [api.ask(completion("The lazy dog")).text] * 2
    assert (client.model().id, client.model().max_model_len) == ("tiny", 2048)


def test_a_tool_loop_and_structured_output(client):
    parameters = {
        "properties": {"n": {"enum": [7]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    tools = [pb.Tool(name="pick", parameters=json.dumps(parameters))]
    (choice,) = client.chat("Pick.", tools=tools, tool_name="pick").choices
    (call,) = choice.tool_calls
    assert (call.name, call.arguments, choice.finish_reason) == ("pick", '{"n": 7}', "tool_calls")

    result = epd.message("tool", "Seen:", file_of(picture(2)), tool_call_id=call.id)
    form = pb.StructuredOutputs(json='{"const": [1]}')
    reply = client.chat(
        "Pick.", choice.message, result, structured_outputs=form, return_token_ids=True
    )
    assert reply.text == "[1]"
    assert '"arguments": {"n": 7}' in client.detokenize(reply.prompt_token_ids[0])


async def test_the_async_client_agrees_with_the_blocking_one(client, grpc_address):
    options = {"seed": 1, "max_tokens": 6}
    async with epd.AsyncClient(grpc_address, KEY) as other:
        deltas = tuple([delta async for delta in other.stream("Hi", **options)])
        assert deltas == (await other.chat("Hi", **options)).choices[0].deltas
        assert deltas == tuple(client.stream("Hi", **options))
        assert (await other.complete("a", **options)).text == client.complete("a", **options).text
        assert await other.detokenize(await other.tokenize("dog")) == "dog"
        assert await other.model() == client.model()
        with pytest.raises(InvalidRequest, match="top_p"):
            await other.chat("Hi", top_p=2)


def test_closing_a_stream_stops_the_work(api, client):
    stream = client.stream("Go on", max_tokens=2000, n=8, ignore_eos=True)
    next(stream)
    stream.close()
    eventually(lambda: '"gRPC Chat": cancelled' in api.gateway.log())
    api.assert_drains()


@pytest.mark.parametrize(
    ("items", "options", "named"),
    [
        ((), {}, "messages"),
        ((epd.message("wizard", "x"),), {}, r"messages\[0\].role"),
        ((b"%PDF-1.7", "x"), {}, r"messages\[0\].parts\[0\].image.*PDF"),
        ((pb.Image(detail="max"), "x"), {}, "detail"),
        (("x",), {"temperature": float("nan")}, "temperature"),
        (("x",), {"n": 0}, "n: "),
        (("x",), {"top_logprobs": 21}, "top_logprobs"),
        (("x",), {"tool_name": "missing"}, "tool_choice"),
        (("x",), {"tools": [pb.Tool(name="a", parameters="{")]}, "parameters"),
        (("x",), {"max_tokens": 4096}, "--max-model-len"),
    ],
)
def test_bad_input_names_its_field(client, items, options, named):
    with pytest.raises(InvalidRequest, match=named):
        client.chat(*items, **options)


def test_too_large_a_message_names_the_flag(narrow):
    address = narrow.http.get("/cluster").json()["grpc_address"]
    with (
        epd.Client(address, KEY) as client,
        pytest.raises(InvalidRequest, match="--max-body-bytes"),
    ):
        client.chat(bytes(200_000), "x")


def test_the_key_guards_every_method(stub, grpc_address):
    for method in pb.DESCRIPTOR.services_by_name["GatewayService"].methods:
        with pytest.raises(grpc.RpcError) as caught:
            list(getattr(stub, method.name)(getattr(pb, method.input_type.name)()))
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with epd.Client(grpc_address, "wrong") as client, pytest.raises(Unauthenticated):
        client.model()


def test_the_admin_methods_and_the_request_id(api, client, stub):
    metadata = [*AUTHORIZATION, ("x-request-id", "mine")]
    cluster, call = stub.GetCluster.with_call(pb.GetClusterRequest(), metadata=metadata)
    assert [w.worker.id for w in cluster.workers] == [w["id"] for w in api.workers()]
    assert ("x-request-id", "mine") in call.initial_metadata()

    question = (file_of(picture(3)), "What?")
    client.chat(*question, max_tokens=1)
    assert client.chat(*question, max_tokens=1).usage.units_encoded == 0
    stub.ResetPrefixCache(pb.ResetPrefixCacheRequest(), metadata=AUTHORIZATION)
    assert client.chat(*question, max_tokens=1).usage.units_encoded == 9


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_works_through_reflection(grpc_address):
    options = {"structured_outputs": {"choice": ["dog"]}}
    request = {"messages": [{"role": "user", "parts": [{"text": "Hi"}]}], "options": options}
    command = ["grpcurl", "-plaintext", "-H", f"authorization: Bearer {KEY}", "-d"]
    command += [json.dumps(request), grpc_address, "epd.v1.GatewayService/Chat"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "FINISH_REASON_STOP" in output and re.search("prompt_?[tT]okens", output)


def test_the_client_imports_no_heavy_library():
    program = "import sys; from epd import Client, AsyncClient; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "grpc" in modules and not {"torch", "transformers", "numpy"} & set(modules)
