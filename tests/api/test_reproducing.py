"""A reply names its causes, a request can pin them, and `epd replay` finds what changed."""

import json
from pathlib import Path

import openai
import pytest

from epd import Client
from epd.status import NotOnOffer
from tests.api.gateways import KEY, second_gateway
from tests.api.test_terminal import epd  # noqa: F401
from tests.support.client import Reply
from tests.support.requests import chat, picture, user

WARM = {"temperature": 1, "seed": None, "max_tokens": 12, "ignore_eos": True}


def on_offer(api):
    (offer,) = api.http.get("/cluster").json()["offers"]
    return offer["system_fingerprint"]


@pytest.mark.parametrize(
    "body",
    [chat("Hi") | {"n": 2}, chat(picture(3), "Hi"), {"prompt": ["Once", "Once"], "logprobs": 1}],
    ids=["text", "picture", "prompts"],
)
def test_every_chunk_names_the_causes_with_which_the_reply_comes_again(api, body):
    body |= WARM | {"return_progress": True, "stream_options": {"include_usage": True}}
    chunks = list(api.events(body))
    fingerprint, seed = on_offer(api), chunks[0]["seed"]
    assert all((c["system_fingerprint"], c["seed"]) == (fingerprint, seed) for c in chunks)
    assert all(0 <= each < 2**53 for each in (seed if "prompt" in body else [seed]))

    again = api.post(body | {"seed": seed, "system_fingerprint": fingerprint, "stream": False})
    assert (again.json()["system_fingerprint"], again.json()["seed"]) == (fingerprint, seed)
    first, second = Reply(), Reply()
    for chunk in chunks:
        first.add(chunk)
    assert first.bits == second.add(again.json()).bits
    answers = [json.dumps(choice) for choice in first.choices.values()]
    assert len(set(answers)) == len(answers)
    assert api.post(body | {"stream": False}).json()["seed"] != seed


@pytest.mark.parametrize("seed", [-7, 2**53 - 2])
def test_a_given_seed_comes_back_as_it_was_given_and_equal_prompts_then_agree(api, seed):
    reply = api.post({"prompt": ["Once", "Once"]} | WARM | {"seed": seed}).json()
    assert (reply["seed"], len({choice["text"] for choice in reply["choices"]})) == (seed, 1)


def test_each_prompt_of_a_list_may_have_its_own_seed(api):
    body = {"prompt": ["Once"] * 3} | WARM
    reply = api.post(body | {"seed": [0, 5, -1]}).json()
    assert reply["seed"][:2] == [0, 5]
    for seed, choice in zip(reply["seed"], reply["choices"], strict=True):
        alone = api.post(body | {"prompt": "Once", "seed": seed}).json()
        assert alone["choices"][0]["text"] == choice["text"]
    for seeds in ([1, 2], [1, 2, "x"], [1, 2, 2**64], [[1], 2, 3]):
        assert api.refusal(body | {"seed": seeds})["param"] == "seed"


def test_grpc_names_and_pins_them_too(api, grpc_address):
    with Client(grpc_address, KEY) as client:
        options = {"max_tokens": 8, "temperature": 1, "top_logprobs": 1}
        reply = client.chat("Hi", **options)
        causes = {"seed": reply.seed, "system_fingerprint": reply.system_fingerprint}
        assert (reply.system_fingerprint, 0 < reply.seed < 2**53) == (on_offer(api), True)
        deltas = tuple(client.stream("Hi", **options, **causes))
        assert deltas == reply.choices[0].deltas
        assert {(delta.seed, delta.system_fingerprint) for delta in deltas} == {(*causes.values(),)}
        with pytest.raises(NotOnOffer) as error:
            client.complete("Hi", system_fingerprint="fp_0")
        assert error.value.offered == [on_offer(api)]


@pytest.mark.parametrize("stream", [False, True])
def test_another_fingerprint_gets_a_409_that_lists_those_on_offer(api, sdk, stream):
    with pytest.raises(openai.ConflictError) as error:
        pin = {"system_fingerprint": "fp_0"}
        sdk.chat.completions.create(
            model="tiny", messages=[user("Hi")], stream=stream, extra_body=pin
        )
    assert (error.value.body["offered"], error.value.param) == (
        [on_offer(api)],
        "system_fingerprint",
    )
    assert error.value.response.headers["x-should-retry"] == "false"


@pytest.fixture
def batch(api, epd):  # noqa: F811
    bodies = {
        "picture": chat(picture(2), "What is it?") | WARM,
        "text": {"prompt": "Once", "logprobs": 1, "return_token_ids": True} | WARM,
        "pinned": chat("Hi") | WARM | {"system_fingerprint": on_offer(api)},
        "bad": {"messages": []},
    }
    lines = (
        {"custom_id": name, "body": body} | ({"url": "/completions"} if "prompt" in body else {})
        for name, body in bodies.items()
    )
    Path("in.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert "3 answered, 1 failed" in epd("batch", "in.jsonl").stderr
    return lambda *flags: epd("replay", "in.jsonl", "in.results.jsonl", *flags)


def rewrite(change):
    path = Path("in.results.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    change({line["custom_id"]: line for line in lines})
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def test_a_replay_repeats_sampled_answers_and_notices_one_bit_of_a_logprob(batch):
    run = batch("--pin")
    assert (run.exit_code, run.stdout.splitlines()[-1]) == (
        0,
        "3 same, 0 different, 0 failed, 1 without a result to compare",
    )

    def nudge(lines):
        assert "token_ids" not in lines["picture"]["response"]["body"]["choices"][0]
        (choice,) = lines["text"]["response"]["body"]["choices"]
        assert [choice["token_ids"]] == lines["text"]["replay"]["token_ids"]
        choice["logprobs"]["token_logprobs"][4] *= 1 + 2**-23
        lines["pinned"]["replay"]["token_ids"][0][5] += 1

    rewrite(nudge)
    run = batch()
    assert run.exit_code == 1
    assert "text: choices[0].logprobs.token_logprobs[4] was" in run.stdout
    assert "pinned: token 5 of choice 0, after" in run.stdout
    assert "as it was" in run.stdout


def test_a_replay_names_the_part_that_changed(api, batch):
    other = second_gateway(api, mm_processor_kwargs='{"do_image_splitting": false}')
    run = batch("--url", other.url)
    assert run.exit_code == 1
    token, heading, part, counts = run.stdout.splitlines()
    assert token.startswith("picture: ")
    assert token.endswith("The prompt's tokens differ too")
    assert heading == f"system_fingerprint was {on_offer(api)} and is {on_offer(other)}"
    assert part == '  mm_processor_kwargs: was {}, is {"do_image_splitting": false}'
    assert counts.startswith("2 same, 1 different")
    assert "0 same, 0 different, 3 failed" in batch("--url", other.url, "--pin").stdout


def test_a_replay_names_a_result_whose_request_is_broken(batch):
    first, *others = Path("in.jsonl").read_text().splitlines()
    Path("in.jsonl").write_text("\n".join([f"{first},", *others]))
    assert batch().stdout.splitlines()[-2:] == [
        "Not checked, for lack of a request: the result of 'picture'",
        "2 same, 0 different, 0 failed, 2 without a result to compare",
    ]


def test_a_replay_refuses_results_that_are_not_these_requests(batch):
    rewrite(lambda lines: lines["text"].update(id="batch_req_0"))
    assert "answers another request than text" in batch().stderr
    rewrite(lambda lines: lines["text"]["replay"].update(version=2))
    assert "later release" in batch().stderr
    Path("in.results.jsonl").write_text(Path("in.jsonl").read_text())
    assert "line 1 of in.results.jsonl is not a result" in batch().stderr
