"""A Responses or a Messages request means what its chat means, or is refused by name."""

from dataclasses import replace

import pytest

from epd.errors import InvalidRequest
from epd_gateway.api.anthropic.schema import MessagesBody
from epd_gateway.api.responses.schema import ResponsesBody
from epd_gateway.api.schema import ChatBody
from epd_gateway.lenient import validate
from epd_gateway.request import ChatOptions, Options

URL = "data:;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}}
LOOK = {"name": "look", "description": "Looks.", "parameters": SCHEMA, "strict": True}
CHAT_TOOLS = [{"type": "function", "function": LOOK}]
FLAT_TOOLS = [{"type": "function", **LOOK}]
CUSTOM = {"name": "look", "description": "Looks.", "input_schema": SCHEMA, "strict": True}
NAMED = {"type": "function", "function": {"name": "look"}}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
IMAGE = {"type": "image_url", "image_url": {"url": URL}}
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
HI = {"role": "user", "content": "Hi"}
BASES = {
    ChatBody: {"messages": [HI]},
    ResponsesBody: {"input": "Hi"},
    MessagesBody: {"messages": [HI]},
}


def request_of(body, change):
    (request,) = validate(body, BASES[body] | change).requests()
    return request


def meaning(body, change):
    """All that the pipeline is asked, but for where a part stood."""
    request = request_of(body, change)
    messages = [
        replace(m, parts=[p if isinstance(p, str) else replace(p, param="") for p in m.parts])
        for m in request.prompt
    ]
    options = Options.model_construct(**vars(request.options))
    chat = ChatOptions.model_construct(**vars(request.chat))
    return messages, options.model_dump(), chat.model_dump(), request.logprobs


def says(*content, role="user"):
    return {"role": role, "content": list(content)}


def text(words):
    return {"type": "text", "text": words}


def call(id):
    return {"id": id, "function": {"name": "look", "arguments": '{"a": 1}'}}


def call_item(id):
    return {"type": "function_call", "id": "fc", "call_id": id, **call(id)["function"]}


def use(id):
    return {"type": "tool_use", "id": id, "name": "look", "input": {"a": 1}}


def result(id, *content, **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": list(content), **fields}


def output_message(words):
    part = {"type": "output_text", "text": words, "annotations": [], "logprobs": []}
    return {"type": "message", "id": "msg", "status": "completed", **says(part, role="assistant")}


def thought_item(words):
    content = [{"type": "reasoning_text", "text": words}]
    return {"type": "reasoning", "id": "rs", "summary": [], "content": content}


HISTORY = [
    {"role": "system", "content": "Be brief."},
    says(IMAGE, text("What?")),
    {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "Let me see.<tool",
        "tool_calls": [call("1"), call("2")],
    },
    {"role": "tool", "tool_call_id": "1", "content": "one"},
    {"role": "tool", "tool_call_id": "2", "content": [text("two"), IMAGE]},
    {"role": "assistant", "content": "A cat."},
    {"role": "assistant", "reasoning_content": "Or?", "content": "A dog."},
    HI,
]


def test_the_items_of_a_reply_are_one_message_again():
    image = {"type": "input_image", "image_url": URL, "detail": "auto"}
    items = [
        says(image, {"type": "input_text", "text": "What?"}),
        *(thought_item("Hm."), output_message("Let me see."), call_item("1"), call_item("2")),
        output_message("<tool"),
        {"type": "function_call_output", "call_id": "1", "output": "one"},
        {"type": "function_call_output", "call_id": "2", "output": [text("two"), image]},
        *(output_message("A cat."), thought_item("Or?"), output_message("A dog."), HI),
    ]
    sent = {"instructions": "Be brief.", "input": items}
    assert meaning(ResponsesBody, sent) == meaning(ChatBody, {"messages": HISTORY})


def test_blocks_are_a_chats_messages():
    def thought(words):
        return {"type": "thinking", "thinking": words, "signature": "any"}

    messages = [
        says(IMAGE_BLOCK, text("What?") | {"cache_control": {"type": "ephemeral"}}),
        says(
            *(thought("Hm."), text("Let me see."), use("1"), use("2"), text("<tool")),
            role="assistant",
        ),
        says(result("1") | {"content": "one"}, result("2", text("two"), IMAGE_BLOCK)),
        {"role": "assistant", "content": "A cat."},
        says(thought("Or?"), text("A dog."), role="assistant"),
        HI,
    ]
    sent = {"system": [text("Be brief.")], "messages": messages}
    assert meaning(MessagesBody, sent) == meaning(ChatBody, {"messages": HISTORY})


OURS = {"seed": 1, "cache_salt": "a", "system_fingerprint": "fp", "top_k": 2, "priority": 3}
OURS |= {"chat_template_kwargs": {"a": 1}, "mm_processor_kwargs": {"max_pixels": 9}, "stop": "x"}
ALLOWED = {"mode": "required", "tools": [{"type": "function", "name": "look"}]}
SENT_BY_DEFAULT = {"store": True, "include": ["reasoning.encrypted_content"], "user": "a"}
SENT_BY_DEFAULT |= {"background": False, "truncation": "disabled", "previous_response_id": None}
SENT_BY_DEFAULT |= {"reasoning": {"summary": "auto"}, "text": {"verbosity": "medium"}}
SENT_BY_DEFAULT |= {"metadata": {"a": "b"}, "prompt_cache_key": "a", "tools": []}
KEEP = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
PREFILL = [HI, {"role": "assistant", "content": "{"}]
SAME = [
    (ResponsesBody, OURS, OURS),
    (ResponsesBody, SENT_BY_DEFAULT, {}),
    (ResponsesBody, {"max_output_tokens": 5}, {"max_tokens": 5}),
    (ResponsesBody, {"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
    (ResponsesBody, {"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
    (ResponsesBody, {"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
    (
        ResponsesBody,
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
        {"response_format": FORMAT},
    ),
    (
        ResponsesBody,
        {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "look"}},
        {"tools": CHAT_TOOLS, "tool_choice": NAMED},
    ),
    (
        ResponsesBody,
        {"tools": FLAT_TOOLS, "tool_choice": {"type": "allowed_tools", **ALLOWED}},
        {"tools": CHAT_TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED}},
    ),
    (
        ResponsesBody,
        {"input": [says({"type": "input_file", "file_data": "AAAA", "filename": "a"})]},
        {"messages": [says({"type": "file", "file": {"file_data": URL, "filename": "a"}})]},
    ),
    (ChatBody, {"messages": [says(IMAGE | {"file_id": "a"})]}, {"messages": [says(IMAGE)]}),
    (MessagesBody, OURS, OURS),
    (MessagesBody, {"metadata": {"user_id": "a"}, "context_management": KEEP}, {}),
    (MessagesBody, {"stop_sequences": ["a"], "max_tokens": 5}, {"stop": "a", "max_tokens": 5}),
    (MessagesBody, {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
    (
        MessagesBody,
        {"thinking": {"type": "enabled", "budget_tokens": 9, "display": "omitted"}},
        {"think": True, "thinking_token_budget": 9, "include_reasoning": False},
    ),
    (
        MessagesBody,
        {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
        {"reasoning_effort": "low", "response_format": FORMAT},
    ),
    (
        MessagesBody,
        {"tools": [CUSTOM], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        {"tools": CHAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ),
    (
        MessagesBody,
        {"tools": [CUSTOM | {"type": "custom"}], "tool_choice": {"type": "tool", "name": "look"}},
        {"tools": CHAT_TOOLS, "tool_choice": NAMED},
    ),
    (MessagesBody, {"messages": PREFILL}, {"messages": PREFILL, "continue_final_message": True}),
    (MessagesBody, {"messages": [HI, {"role": "assistant", "content": ""}]}, {}),
    (
        MessagesBody,
        {"messages": [says(result("1", text("No."), is_error=True), text("Hi"))]},
        {"messages": [{"role": "tool", "tool_call_id": "1", "content": "Error: No."}, HI]},
    ),
]


@pytest.mark.parametrize(("body", "sent", "chat"), SAME)
def test_a_field_means_what_a_chats_does(body, sent, chat):
    assert meaning(body, sent) == meaning(ChatBody, chat)


def test_a_document_keeps_its_title_and_its_context():
    source = {"type": "text", "media_type": "text/plain", "data": "Words"}
    block = {"type": "document", "source": source, "title": 'a "b"', "context": "From Ann."}
    (message,) = request_of(MessagesBody, {"messages": [says(block)]}).prompt
    assert "".join(message.parts) == 'From Ann.\n<document title="a \\"b\\"">\nWords\n</document>\n'


def items(*sent):
    return {"input": list(sent)}


def blocks(*sent, role="user"):
    return {"messages": [says(*sent, role=role)]}


BLOCK = "messages[0].content[0]"
STORED = [
    (ResponsesBody, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (ResponsesBody, {"conversation": {"id": "conv_1"}}, "conversation"),
    (ResponsesBody, {"prompt": {"id": "pmpt_1"}}, "prompt"),
    (ResponsesBody, {"background": True}, "background"),
    (ResponsesBody, items({"type": "item_reference", "id": "msg_1"}), "input[0].type"),
    (ResponsesBody, items(HI, {"id": "msg_1"}), "input[1].type"),
    *(
        (ResponsesBody, items(says({"type": kind, "file_id": "f"})), "input[0].content[0].file_id")
        for kind in ("input_file", "input_image")
    ),
    (ChatBody, blocks({"type": "file", "file": {"file_id": "f"}}), f"{BLOCK}.file.file_id"),
    (MessagesBody, {"thread": {"id": "a"}}, "thread"),
    *(
        (MessagesBody, blocks({"type": kind, "source": {"type": "file"}}), f"{BLOCK}.source.type")
        for kind in ("image", "document")
    ),
]
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "a"}}
UNREADABLE = {"type": "thinking", "thinking": "", "signature": "Eq4B"}
REFUSED = [
    (ResponsesBody, {"tools": [*FLAT_TOOLS, {"type": "web_search"}]}, "tools[1].type"),
    (ResponsesBody, {"tools": [{"type": "custom", "name": "a"}]}, "tools[0].type"),
    (ResponsesBody, {"tools": [LOOK | {"name": "a b"}]}, "tools[0].name"),
    (ResponsesBody, {"tools": [LOOK | {"defer_loading": True}]}, "tools[0].defer_loading"),
    (ResponsesBody, {"tools": [LOOK, LOOK]}, "tools"),
    (ResponsesBody, {"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
    (ResponsesBody, {"tool_choice": "required"}, "tool_choice"),
    (ResponsesBody, items({"type": "web_search_call", "id": "a"}), "input[0].type"),
    (ResponsesBody, items(call_item("1") | {"namespace": "a"}), "input[0].namespace"),
    (
        ResponsesBody,
        items({"type": "reasoning", "encrypted_content": "gAAA"}),
        "input[0].encrypted_content",
    ),
    (ResponsesBody, items(says({"type": "input_audio"})), "input[0].content[0].type"),
    (ResponsesBody, items(says({"type": "input_file"})), "input[0].content[0]"),
    (ResponsesBody, items(), "input"),
    (ResponsesBody, items(thought_item("a" * 2**21), thought_item("🙂")), "input"),
    (ResponsesBody, {"truncation": "auto"}, "truncation"),
    (ResponsesBody, {"text": {"verbosity": "low"}}, "text.verbosity"),
    (ResponsesBody, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    (ResponsesBody, {"text": {"format": {"type": "text", "schema": SCHEMA}}}, "text.format.schema"),
    (ResponsesBody, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    (ResponsesBody, {"max_output_tokens": 5, "max_tokens": 6}, "max_output_tokens"),
    (ResponsesBody, {"metadata": {"a": "b" * 513}}, "metadata"),
    (ResponsesBody, {"messages": [HI]}, "messages"),
    (MessagesBody, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
    (MessagesBody, {"tools": [CUSTOM | {"input_examples": [{}]}]}, "tools[0].input_examples"),
    (MessagesBody, {"tools": [CUSTOM], "tool_choice": {"type": "tool"}}, "tool_choice"),
    (MessagesBody, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    (MessagesBody, {"container": "a"}, "container"),
    (MessagesBody, {"context_management": {"edits": [{"type": "a"}]}}, "context_management"),
    (MessagesBody, {"thinking": {"type": "between_tools"}}, "thinking.type"),
    (MessagesBody, {"system": [IMAGE_BLOCK]}, "system[0].type"),
    (MessagesBody, blocks({"type": "server_tool_use"}), f"{BLOCK}.type"),
    (MessagesBody, blocks({"type": "redacted_thinking"}, role="assistant"), f"{BLOCK}.type"),
    (MessagesBody, blocks(UNREADABLE, role="assistant"), f"{BLOCK}.signature"),
    (MessagesBody, blocks(use("1")), BLOCK),
    (MessagesBody, blocks({"text": "a"}), f"{BLOCK}.type"),
    (MessagesBody, blocks(result("1", {"type": "tool_reference"})), f"{BLOCK}.content[0].type"),
    (
        MessagesBody,
        blocks(DOCUMENT | {"citations": {"enabled": True}}),
        f"{BLOCK}.citations.enabled",
    ),
    (MessagesBody, {"messages": [HI | {"tool_calls": [call("1")]}]}, "messages[0].tool_calls"),
    (MessagesBody, {"input": "Hi"}, "input"),
    (
        MessagesBody,
        {
            "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "output_format": {"type": "json_schema", "schema": {"type": "string"}},
        },
        "output_format",
    ),
    (MessagesBody, blocks(result("1", output="a")), f"{BLOCK}.output"),
    (MessagesBody, blocks(IMAGE_BLOCK | text("a")), f"{BLOCK}.source"),
    (MessagesBody, blocks(text("a") | IMAGE_BLOCK), f"{BLOCK}.text"),
    (MessagesBody, blocks(text("a") | DOCUMENT), f"{BLOCK}.text"),
    (ResponsesBody, items({"type": "reasoning", "text": "a"}), "input[0].text"),
    *(
        (body, {name: value}, name)
        for body in (ResponsesBody, MessagesBody)
        for name, value in {
            "n": 2,
            "return_progress": True,
            "logprobs": True,
            "prompt_logprobs": 0,
            "functions": [LOOK],
            "images": [URL],
            "best_of": 2,
        }.items()
    ),
]


@pytest.mark.parametrize(("body", "change", "param"), STORED + REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(body, change, param):
    with pytest.raises(InvalidRequest) as refusal:
        request_of(body, change)
    assert refusal.value.param == param and str(refusal.value).startswith(param)
    assert ("stores no" in str(refusal.value)) == ((body, change, param) in STORED)


def split_thoughts(long, short):
    """Each way in which a thought of two texts can be sent."""
    parts = [{"type": "thinking", "thinking": words} for words in (long, short)]
    in_parts = says(*parts, role="assistant")
    return [
        (ChatBody, "messages", in_parts),
        (ChatBody, "messages", says(parts[1], role="assistant") | {"reasoning": long}),
        (MessagesBody, "messages", in_parts),
        (ResponsesBody, "input", in_parts),
        (ResponsesBody, "input", {"type": "reasoning", "summary": [text(long), text(short)]}),
    ]


@pytest.mark.parametrize("way", range(5))
def test_a_request_may_widen_only_a_little_ascii_by_joining_it_to_an_emoji(way):
    def thoughts(short, count):
        body, field, message = split_thoughts("a" * 2**19, short)[way]
        prompt = request_of(body, {field: [message, HI] * count}).prompt
        return [message.reasoning[-3:] for message in prompt if message.reasoning]

    assert thoughts("🙂", 1) == ["a\n🙂"]
    assert thoughts("b", 3) == ["a\nb"] * 3
    with pytest.raises(InvalidRequest, match="too much text is split"):
        thoughts("🙂", 3)
