import json

import pytest

from epd_cli.console import greeting


@pytest.mark.parametrize(
    ("chats", "route", "field"),
    [(True, "/v1/chat/completions", "messages"), (False, "/v1/completions", "prompt")],
)
def test_the_greeting_suggests_a_request_that_the_model_takes(chats, route, field):
    text = greeting("http://h", chats=chats, sees_pictures=False, needs_key=False)
    assert f"curl -s http://h{route} " in text
    assert field in json.loads(text.splitlines()[-2])
