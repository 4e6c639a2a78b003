"""What the API promises while workers are slow or die. Steps are rationed, so nothing races."""

import json
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial

import openai
import pytest

from tests.api.gateways import ration_steps, sdk_for, token
from tests.api.test_structure import ASK, TOOLS, Click, named
from tests.support.client import eventually
from tests.support.requests import chat, image_part, letters, picture

PLENTY = 10**9


def rationed(fleet, kind, file, steps, **flags):
    file.write_text(str(steps))
    return fleet.start(kind, prepare=partial(ration_steps, file), **flags)


def test_grammars_and_calls_outlive_their_worker_and_a_lost_stream_raises(new_fleet, api, tmp_path):
    fleet = new_fleet(
        "", worker_wait_s=0.5, max_local_prefill_tokens=2048, max_num_batched_tokens=2048
    )
    doomed = rationed(fleet, "pd", tmp_path / "first", 0)
    fleet.admit(doomed)

    common = {"messages": ASK, "seed": 5, "logprobs": True, "return_stats": True}
    shaped = {"name": "click", "schema": TOOLS[0]["function"]["parameters"]}
    bodies = [
        {**common, "response_format": {"type": "json_schema", "json_schema": shaped}},
        {**common, "tools": TOOLS, "tool_choice": named("Click"), "frequency_penalty": 0.5},
        {**common, "min_tokens": 40, "logit_bias": {token(api, "<end_of_utterance>"): 100}},
    ]
    seen = [[] for _ in bodies]
    with ThreadPoolExecutor(3) as threads:
        streams = [
            threads.submit(lambda b=body, s=events: [s.append(e) for e in fleet.events(b)])
            for body, events in zip(bodies, seen, strict=True)
        ]
        eventually(lambda: fleet.load("running") == 3)
        (tmp_path / "first").write_text("24")
        eventually(lambda: min(map(len, seen)) >= 15)
        fleet.admit(heir := rationed(fleet, "pd", tmp_path / "second", PLENTY))
        doomed.kill()
        for stream in streams:
            stream.result()

    def without_ids(events):
        choices = json.dumps([event["choices"] for event in events])
        return json.loads(choices, object_hook=lambda o: {k: v for k, v in o.items() if k != "id"})

    for body, events in zip(bodies, seen, strict=True):
        assert events[-1]["stats"]["recoveries"] >= 1
        assert without_ids(events) == without_ids(api.events(body))
    Click.model_validate_json("".join(e["choices"][0]["delta"]["content"] for e in seen[0][:-1]))

    taken = fleet.counters()["steps"]
    (tmp_path / "second").write_text(str(taken + 3))
    stream = sdk_for(fleet).completions.create(
        model="tiny", prompt="x", stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    heir.kill()
    with pytest.raises(openai.APIError, match="worker"):
        list(stream)
    eventually(lambda: "failed in mid-stream" in fleet.gateway.log())


@pytest.mark.parametrize(
    ("kind", "role", "loads"),
    [
        ("e", "encoder", ["queued_units"]),
        ("p", "prefill", ["running", "waiting"]),
        ("d", "decode", ["running", "waiting"]),
    ],
    ids=["encoder", "prefill", "decode"],
)
def test_priority_orders_the_queue_of_every_stage(new_fleet, tmp_path, kind, role, loads):
    fleet = new_fleet("/".join(set("epd") - {kind}), max_local_prefill_tokens=0)
    file, asked, order = tmp_path / "steps", {}, []
    fleet.admit(rationed(fleet, kind, file, 0, max_num_seqs=1, max_batched_patches=36))
    # The first two stand for the work that a stage has already taken on.
    priorities = [-9, -8, 5, -5]
    with ThreadPoolExecutor(len(priorities)) as threads:
        try:
            for count, priority in enumerate(priorities, start=1):
                media = [image_part(picture(count), "low")] if kind == "e" else []
                body = chat(*media, letters(count, 30), priority=priority, max_tokens=1)
                asked[threads.submit(fleet.ask, body)] = priority
                eventually(lambda c=count: sum(fleet.load(name, role) for name in loads) == c)
            while asked:
                file.write_text(str(len(order) + 1))
                (done,) = wait(asked, 60, FIRST_COMPLETED).done
                done.result()
                order.append(asked.pop(done))
        finally:
            file.write_text(str(PLENTY))
    assert order == sorted(priorities)
    fleet.assert_drains()
