"""Planning a prompt costs in step with its size, and its choices share what they can."""

import tracemalloc

import pytest

from epd import wire
from epd.models.registry import open_model
from epd.plan import Sampling
from epd.status import ContextExceeded
from epd_gateway.budget import Account, MemoryBudget
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning.group import Group
from epd_gateway.planning.planner import Planner
from epd_gateway.request import ChatOptions, Message, Options, Request, ToolCall
from epd_gateway.settings import GatewaySettings, LimitSettings
from tests.support import families, minicpm

CONTEXT = 1 << 16


@pytest.fixture(scope="module", params=[families.smolvlm, minicpm.minicpmv])
def planner(request, tmp_path_factory):
    model = open_model(str(request.param(tmp_path_factory.mktemp("model"))))
    return Planner(model, CONTEXT, MediaSettings(), LimitSettings(), GatewaySettings())


def plan(planner, *messages, **chat):
    request = Request(messages, Options(), chat=ChatOptions(**chat))
    return planner.plan(request, [], Group(b"", b"", 16, CONTEXT), Account(MemoryBudget(1 << 30)))


def test_ten_times_the_messages_copy_ten_times_as_much(planner, monkeypatch):
    """A template can grow a list only by copying it, which its sandbox lets us count."""
    from jinja2.sandbox import SandboxedEnvironment

    copied = []

    def call_binop(self, context, operator, left, right):
        copied.append(len(left) if isinstance(left, list | str) else 1)
        return left + right

    monkeypatch.setattr(SandboxedEnvironment, "intercepted_binops", frozenset("+"))
    monkeypatch.setattr(SandboxedEnvironment, "call_binop", call_binop)
    monkeypatch.setattr(
        planner.template, "source", planner.template.source + "{# anew #}{{ '' + '' }}"
    )

    def cost(turns):
        copied.clear()
        chat = [Message("user", ("a", "b")), Message("assistant", ("c",))] * turns
        tracemalloc.start()
        planner.template.text(chat, [], ChatOptions())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return sum(copied) + len(copied), peak

    cost(1)
    (few_copied, few_bytes), (many_copied, many_bytes) = cost(50), cost(500)
    assert 0 < many_copied <= 11 * few_copied
    assert many_bytes <= 15 * few_bytes


LONG = "x" * (4 << 20)


@pytest.mark.parametrize(
    ("message", "chat"),
    [
        (Message("assistant", (), tool_calls=(ToolCall("1", LONG, {}),)), {}),
        (Message("assistant", (), tool_calls=(ToolCall(LONG, "f", {}),)), {}),
        (Message("assistant", (), tool_calls=(ToolCall("1", "f", {LONG: 1}),)), {}),
        (Message("assistant", (), reasoning=LONG), {}),
        (Message("user", (), name=LONG), {}),
        (Message("user", ()), {"tools": [{"function": {"name": "f", "description": LONG}}]}),
        (Message("user", ()), {"chat_template_kwargs": {"a": [LONG]}}),
    ],
    ids=range(7),
)
async def test_every_text_counts_before_it_is_rendered(planner, monkeypatch, message, chat):
    monkeypatch.delattr(type(planner.template), "text")
    with pytest.raises(ContextExceeded, match="at least"):
        await plan(planner, message, **chat)


async def test_a_text_far_past_the_context_is_never_tokenised_whole(planner, monkeypatch):
    monkeypatch.delattr(type(planner.template), "tokenize")
    with pytest.raises(ContextExceeded, match="at least"):
        await plan(planner, Message("user", ("a." * 300_000,)))


async def test_choices_share_their_plans_message_and_their_bias(planner):
    planned = await plan(planner, Message("user", ("a",)))
    assert planned.extended([]).message is planned.message
    assert planned.extended([5]).message.tokens == [*planned.plan.tokens, 5]

    bias = dict.fromkeys(range(4096), 0.1)
    shared = wire.SharedBias(bias)
    first = wire.sampling_to_proto(Sampling(1, logit_bias=shared))
    assert first == wire.sampling_to_proto(Sampling(1, logit_bias=bias))
    shared[0] = 7.0  # which a second conversion would show
    assert wire.sampling_to_proto(Sampling(1, logit_bias=shared)) == first
