"""A tiny model with Qwen3.5's and Gemma 4's control tokens, and templates in their formats."""

from tests.support import checkpoints

SPECIALS = [
    *("<|im_start|>", "<|im_end|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *('<|"|>', "<|tool_response>", "<tool_response|>"),
]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

XML_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}
<think>
{{ m.reasoning_content }}
</think>

{% endif %}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content -}}
{% for call in m.tool_calls %}
<tool_call>
<function={{ call.function.name }}>
{% for name, value in call.function.arguments.items() %}
<parameter={{ name }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}
</function>
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
<think>
{{ '\\n</think>\\n\\n' if enable_thinking is false }}
{%- endif %}"""
"""The prompt opens the thinking, unless it is turned off."""

GEMMA_TEMPLATE = """\
{% macro spell(v) %}
{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}
{%- for k in v | sort %}{{ ',' if not loop.first }}{{ k }}:{{ spell(v[k]) }}{% endfor %}}
{%- elif v is sequence %}[
{%- for item in v %}{{ ',' if not loop.first }}{{ spell(item) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}
{% endmacro %}
{% if tools %}{{ spell(tools) }}{% endif %}
{% for m in messages if m.role != 'tool' %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<|channel>thought
{{ m.reasoning_content }}
<channel|>{% endif %}
{% for call in m.tool_calls %}
<|tool_call>call:{{ call.function.name }}{{ spell(call.function.arguments) }}<tool_call|>
{%- for result in messages if result.tool_call_id == call.id %}
<|tool_response>{{ spell(result.content) }}<tool_response|>
{%- endfor %}
{% endfor %}
{% if m.content or not m.tool_calls %}{{ m.content }}<|im_end|>{% endif %}
{% endfor %}
{% if add_generation_prompt and messages[-1].role != 'tool' %}
<|im_start|>assistant
{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}
{%- endif %}"""
"""The model opens the thinking, if it is turned on. Text beside a call ends the turn."""


def thinker(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    tokens = checkpoints.tokenizer(SPECIALS, "<|im_end|>", XML_TEMPLATE)
    tokens.add_tokens(TAGS)
    tokens.save_pretrained(folder)
    config = LlamaConfig(**checkpoints.language_config(tokens, max_position_embeddings=4096))
    return checkpoints.save(LlamaForCausalLM(config), folder, seed=0)
