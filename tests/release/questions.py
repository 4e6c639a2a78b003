"""The requests whose answers are recorded. Add to them only when a new release is recorded."""

import json

from epd_cli.console import SAMPLE_PICTURE
from tests.support import families
from tests.support.clips import body_of, footage
from tests.support.requests import chat, completion, image_part, letters, picture, user

CACHED = chat(picture(1), "What is in this picture?")
"""Its embeddings are in the recorded cache folder."""

FOLDER_BATCH = ("photos", "--prompt", "What?", "--max-tokens", "6", "--temperature", "0")
FILE_BATCH = ("requests.jsonl",)

_TEXT_ONLY = [make.__name__ for make in families.TEXT_ONLY]
_WITH_VIDEO = [make.__name__ for make in families.WITH_VIDEO]
_PENALTIES = {"presence_penalty": 0.3, "frequency_penalty": 0.7, "repetition_penalty": 1.3}


def of_family(name):
    bodies = {
        "greedy": chat("What is there to say?", max_tokens=12),
        "sampled": completion(letters(1, 150), temperature=0.9, top_p=0.9, seed=1, max_tokens=12),
    }
    if name not in _TEXT_ONLY:
        bodies["pictures"] = chat(picture(1, 310, 270), "and", picture(2, 30, 100), "differ how?")
        bodies["picture"] = chat(picture(3, 200, 131), "Describe the image.")
    if name in _WITH_VIDEO:
        bodies["video"] = body_of([footage(1), "What happens?"], max_tokens=8)
    return bodies


def of_sampling():
    """Each way in which a request may change the logits."""
    seeded = {"temperature": 1.1, "seed": 7, "max_tokens": 40, "top_logprobs": 0}
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    ways = {
        "filters": {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "n": 2},
        "penalties": _PENALTIES,
        "greedy penalties": {**_PENALTIES, "temperature": 0, "max_tokens": 120},
        "rewards": {"presence_penalty": -0.4, "frequency_penalty": -0.1, "repetition_penalty": 0.8},
        "bias": {"logit_bias": {"60": 4.5, "70": -100}, **_PENALTIES},
        "min_tokens": {"logit_bias": {"1": 100}, "min_tokens": 5, "ignore_eos": False},
        "grammar": {"structured_outputs": {"json": schema}, "ignore_eos": False, **_PENALTIES},
    }
    return {name: chat(letters(2, 90), **seeded | options) for name, options in ways.items()}


def of_default_model():
    cat = image_part(SAMPLE_PICTURE.read_bytes(), "low")
    readme = chat(cat, "Describe this picture.", max_tokens=60, ignore_eos=False)
    sampled = chat("Tell a story.", temperature=0.8, seed=3, max_tokens=24, **_PENALTIES)
    return {"readme": readme, "sampled": sampled}


def answers(client, bodies):
    """By request and choice: each token's id and logprob, and its likeliest alternatives'."""

    def tokens(choice):
        for entry in choice["tokens"]:
            top = entry["top_logprobs"]
            pairs = top.items() if isinstance(top, dict) else map(_pair, top)
            yield " ".join(f"{token}={logprob!r}" for token, logprob in (_pair(entry), *pairs))

    def answer(body):
        reply = client.ask({**body, "return_tokens_as_token_ids": True})
        return {
            "prompt_tokens": reply.usage["prompt_tokens"],
            "choices": [
                [choice["text"], *(line.replace("token_id:", "") for line in tokens(choice))]
                for choice in reply.choices.values()
            ],
        }

    return {name: answer(body) for name, body in bodies.items()}


def _pair(entry):
    return entry["token"], entry["logprob"]


def write_batch_inputs(folder):
    """As BMP files, whose bytes no compressor decides: a result's id depends on them."""
    (folder / "photos").mkdir()
    for seed in range(4):
        picture(seed, 48, 48).save(folder / "photos" / f"{seed}.bmp")
    options = {"max_tokens": 6, "temperature": 0}
    lines = (
        {"custom_id": f"q{n}", "body": {"messages": [user(f"Question {n}")], **options}}
        for n in range(4)
    )
    (folder / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
