"""OpenAI's `prediction`: what is taken, and what the usage says of it."""

import pytest

import epd
from tests.api.gateways import KEY, saying, tokens_of
from tests.support.requests import chat, completion, letters

SAID = "The quick brown fox jumps over the lazy dog, and then there is nothing more to say."


def counts(usage):
    details = usage["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def test_the_usage_counts_the_tokens_that_appeared_in_each_choice(api, sdk, grpc_address):
    edited = SAID.replace("lazy", "7")
    whole = len(tokens_of(api, {"prompt": edited}))
    changed = len(tokens_of(api, {"prompt": " 7"}))
    expected = 2 * (whole - changed), 2 * changed

    parts = [{"type": "text", "text": text} for text in (edited[:6], edited[6:])]
    body = saying(SAID, n=2, prediction={"type": "content", "content": parts})
    assert counts(api.ask(body).usage) == expected
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    assert counts(api.ask(streamed).usage) == expected

    form = body["structured_outputs"]
    reply = sdk.chat.completions.create(
        model="tiny",
        messages=body["messages"],
        n=2,
        prediction={"type": "content", "content": edited},
        extra_body={"structured_outputs": form},
    )
    assert counts(reply.usage.model_dump()) == expected
    with epd.Client(grpc_address, KEY) as client:
        usage = client.chat("Say it.", n=2, prediction=edited, structured_outputs=form).usage
        assert (usage.accepted_prediction_tokens, usage.rejected_prediction_tokens) == expected
        assert not client.chat("a", max_tokens=1).usage.HasField("accepted_prediction_tokens")


@pytest.mark.parametrize("request_of", [chat, completion])
def test_it_changes_no_bit_and_is_in_no_key(api, request_of):
    body = request_of(letters(1, 80), max_tokens=30, temperature=0.7, seed=3)
    plain = api.post(body).json()
    assert "completion_tokens_details" not in plain["usage"]
    for predicted in (api.ask(body).text, letters(2, 50), ""):
        reply = api.post(body | {"prediction": {"content": predicted}}).json()
        assert reply["choices"] == plain["choices"]
        assert reply["system_fingerprint"] == plain["system_fingerprint"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


def test_a_control_token_in_it_is_plain_text(api):
    assert len(tokens_of(api, {"prompt": "<image>"})) == 1
    assert sum(counts(api.ask(chat("a", prediction={"content": "<image>"})).usage)) > 2


@pytest.mark.parametrize(
    ("prediction", "param", "cause"),
    [
        (7, "prediction", "should be an object"),
        ({"type": "content"}, "prediction.content", "required"),
        ({"type": "audio", "content": "a"}, "prediction.type", "'content'"),
        ({"content": [{"type": "image_url"}]}, "prediction.content[0].type", "'text'"),
        ({"content": "7" * 3000}, "prediction", "--max-model-len"),
        ({"content": "7" * 3_000_000}, "prediction", "--max-model-len"),
    ],
    ids=range(6),
)
def test_a_bad_one_is_refused_with_its_cause(api, prediction, param, cause):
    error = api.refusal(chat("a", prediction=prediction))
    assert error["param"] == param
    assert cause in error["message"]
