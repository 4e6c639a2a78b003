"""What the API's tests share besides their fixtures."""

import time

import anthropic
import openai

from tests.support.client import Client, eventually
from tests.support.hooks import before_each_step, one_token_a_step

KEY = "open-sesame"

TOOL_TEMPLATE = (
    "<|im_start|>{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{{ preamble }}"
    "{% for m in messages %}{{ m.role | capitalize }}:{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% for call in m.tool_calls %}{{ '<tool_call>\n' }}{{ call.function | tojson }}"
    "{{ '\n</tool_call>' }}{% endfor %}{{ '<end_of_utterance>\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def second_gateway(fleet, **flags):
    service = fleet.start("gateway", **flags).wait()
    client = Client(f"http://{service.address}", fleet.flags.get("api_key"))
    eventually(client.is_healthy, "the gateway finds its workers")
    return client


def sdk_for(client):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=KEY, max_retries=0)


def anthropic_for(client):
    return anthropic.Anthropic(base_url=client.url, api_key=KEY, max_retries=0)


def tokens_of(client, body):
    response = client.http.post("/tokenize", json=body)
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


def token(client, text):
    (only,) = tokens_of(client, {"prompt": text})
    return only


def prompt_of(client, body):
    return client.http.post("/detokenize", json={"tokens": tokens_of(client, body)}).json()[
        "prompt"
    ]


def saying(text, **options):
    """A request whose reply, from any model, is `text`."""
    messages = [{"role": "user", "content": "Say it."}]
    return {"messages": messages, "structured_outputs": {"choice": [text]}, **options}


def ration_steps(file):
    """Run in a worker: it takes only as many steps, in all, as `file` says."""
    taken = 0

    def ration(step):
        nonlocal taken
        while taken >= int(file.read_text() or 0):
            time.sleep(0.005)
        taken += 1

    before_each_step(ration)
    one_token_a_step()
