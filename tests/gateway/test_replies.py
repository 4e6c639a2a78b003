"""The short way to a token's event gives the bytes of the long one."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from epd_gateway.api.replies import ChatReplies, CompletionReplies
from epd_gateway.api.schema import ChatBody, CompletionBody
from epd_gateway.output import CallDelta, Delta, Started

TOKENIZER = SimpleNamespace(token_bytes=lambda token: b"%d" % token, is_special=lambda _: False)
KINDS = [
    (ChatReplies, ChatBody, {"messages": [{"role": "user", "content": "x"}]}),
    (CompletionReplies, CompletionBody, {"prompt": "x"}),
]


def mostly(usual, rare):
    return st.sampled_from([usual] * 7 + [rare])


deltas = st.builds(
    Delta,
    choice=st.integers(0, 1),
    token=st.integers(0, 9),
    text=st.text(max_size=3),
    tool_calls=mostly((), (CallDelta(0, "id", "f", "{"),)),
    logprob=mostly(None, 0.0),
    top_logprobs=st.just(()),
    finish_reason=mostly(None, "stop"),
    stop_reason=st.none(),
    reasoning=st.none() | st.text(max_size=3),
)
options = st.fixed_dictionaries(
    {
        "return_token_ids": mostly(False, True),
        "stream_options": st.fixed_dictionaries(
            {"include_usage": st.booleans(), "continuous_usage_stats": mostly(False, True)}
        ),
    }
)


@given(st.sampled_from(KINDS), options, st.lists(deltas, min_size=12, max_size=30))
def test_every_event_is_the_json_of_its_chunk(kind, options, deltas):
    replies, body, fields = kind
    body = body.model_validate({**fields, **options, "stream": True, "n": 2})
    short, long = (replies("id", 'a "model"', TOKENIZER, body) for _ in range(2))
    long._head = short._head  # which has the time
    assert short.event(Started(((1, 2),))) is long.chunk(Started(((1, 2),))) is None
    assert [short.event(delta) for delta in deltas] == [to_json(long.chunk(d)) for d in deltas]
