"""The default model's published weights, from four processes, through the official client."""

import json
from pathlib import Path

import openai
import pytest
from PIL import Image

from epd.settings import DEFAULT_MODEL
from epd_cli.console import SAMPLE_PICTURE
from tests.release import questions
from tests.support.oracle import Oracle
from tests.support.requests import chat, image_part, letters, user
from tests.support.stack import Fleet, Served

MODEL = DEFAULT_MODEL
CAT = SAMPLE_PICTURE
ASTRONAUT = SAMPLE_PICTURE.with_name("astronaut.jpg")


@pytest.fixture(scope="module")
def stack():
    with Served("--device", "cpu", "--topology", "e/p/d", "--threads", 1) as stack:
        yield stack


@pytest.fixture(scope="module")
def oracle(weights):
    return Oracle(weights)


def low(path):
    return image_part(path.read_bytes(), "low")


def test_the_readmes_request_gets_the_releases_bits(stack):
    recorded = Path(questions.__file__).with_name("47e392e") / "answers" / "default-model.json"
    answers = questions.answers(stack, questions.of_default_model())
    assert answers == json.loads(recorded.read_text())


def test_the_openai_client_streams_a_right_description(stack):
    client = openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused")
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == (DEFAULT_MODEL, DEFAULT_MODEL, 8192)
    for photo, word in ((CAT, "cat"), (ASTRONAUT, "orange space suit")):
        chunks = client.chat.completions.create(
            model=model.id,
            messages=[user(low(photo), "Describe this picture.")],
            temperature=0,
            max_tokens=40,
            stream=True,
        )
        pieces = [chunk.choices[0].delta.content for chunk in chunks]
        assert len(pieces) > 3
        assert word in "".join(pieces).lower()
    assert model.id == DEFAULT_MODEL
    assert len({worker["pid"] for worker in stack.workers()}) == 3


def test_one_unsplit_photo_and_two_agree_with_transformers(stack, oracle):
    for photos in ([CAT], [ASTRONAUT, CAT]):
        reply = stack.ask(chat(*map(low, photos), "Describe what you see.", max_tokens=20))
        oracle.assert_agrees(
            reply, [*map(Image.open, photos), "Describe what you see."], split=False
        )


def test_a_split_photo_agrees_with_transformers(stack, oracle):
    eyes = Image.open(CAT).crop((20, 70, 440, 170))
    reply = stack.ask(chat(eyes, "Describe what you see.", max_tokens=20))
    assert reply.encoded == 5
    oracle.assert_agrees(reply, [eyes, "Describe what you see."])


def test_the_second_turn_of_a_chat_reuses_the_first_answer(stack):
    first = chat(
        low(CAT), "Describe this picture in one sentence.", max_tokens=200, ignore_eos=False
    )
    answer = stack.ask(first)
    assert answer.choices[0]["finish_reason"] == "stop"
    turns = [{"role": "assistant", "content": answer.text}, user("What colour are its eyes?")]
    second = {**first, "messages": first["messages"] + turns, "max_tokens": 10}
    with stack.counting() as work:
        reply = stack.ask(second)
    assert reply.cached == answer.usage["total_tokens"] - 1
    assert work["encoded_units"] == work["pulled_blocks"] == 0
    assert reply.bits == stack.cold(second).bits


def test_other_threads_chunks_batches_and_topologies_give_the_same_bits(stack):
    bodies = [
        chat(low(CAT), "Describe this picture.", max_tokens=8),
        *(chat(letters(n, 6 * n), temperature=n % 2, seed=n, max_tokens=8) for n in range(1, 16)),
    ]
    alone = [stack.ask(body).bits for body in bodies]
    flags = {"threads": 2, "max_num_batched_tokens": 37}
    with Fleet(DEFAULT_MODEL).with_workers("epd", **flags) as other:
        assert [reply.bits for reply in other.ask_together(bodies)] == alone
