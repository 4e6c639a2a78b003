"""The top-level fields of other servers' requests: what each means here, or that it is refused.

OpenAI's and vLLM's names are ours. These are from Ollama, llama.cpp, SGLang, and the hosted APIs
whose fields LangChain, LiteLLM and the Vercel AI SDK pass on.
"""

from collections.abc import Mapping
from typing import Any

from epd_gateway.lenient import EMPTY, Spelling, Unsupported, renamed, within


def _object(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("Input should be an object")
    return value


def _max_tokens(value: Any) -> Mapping[str, Any]:
    return {} if value in (-1, -2) else {"max_tokens": value}  # both are "as many as fit"


def _json_format(schema: Any) -> Mapping[str, Any]:
    return {"response_format": {"type": "json_object"} | ({"schema": schema} if schema else {})}


def _format(value: Any) -> Mapping[str, Any]:
    if value != "json" and not isinstance(value, dict):
        raise ValueError("Input should be 'json' or a schema")
    return _json_format(value != "json" and value)


def _think(value: Any) -> Mapping[str, Any]:
    """Unlike an effort, `true` is harmless to a model that cannot think."""
    if value is True:
        return {"chat_template_kwargs": {"enable_thinking": True}}
    return {"reasoning_effort": "none" if value is False else value}


def _thinking(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        return _think(value)
    if (kind := value.get("type", "enabled")) not in ("enabled", "adaptive", "disabled"):
        raise ValueError("type should be 'enabled', 'adaptive' or 'disabled'")
    if kind == "disabled":
        return _think(False)
    return {**_think(True), "thinking_token_budget": value.get("budget_tokens")}


def _reasoning(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        return _think(value)
    return {
        "reasoning_effort": value.get("effort"),
        "think": value.get("enabled"),
        "thinking_token_budget": value.get("max_tokens"),
        "include_reasoning": False if value.get("exclude") else None,
    }


SPELLINGS: dict[str, Spelling] = {
    "options": _object,
    "extra_body": _object,  # which only Python's SDKs unpack
    "max_new_tokens": _max_tokens,
    "max_output_tokens": _max_tokens,
    "n_predict": _max_tokens,
    "num_predict": _max_tokens,
    "min_new_tokens": renamed("min_tokens"),
    "stop_sequences": renamed("stop"),
    "no_stop_trim": renamed("include_stop_str_in_output"),
    "random_seed": renamed("seed"),
    "repeat_penalty": renamed("repetition_penalty"),
    "format": _format,
    "json_schema": _json_format,
    "grammar": within("structured_outputs", "grammar"),
    "ebnf": within("structured_outputs", "grammar"),
    "regex": within("structured_outputs", "regex"),
    "min_pixels": within("mm_processor_kwargs", "min_pixels"),
    "max_pixels": within("mm_processor_kwargs", "max_pixels"),
}
CHAT_SPELLINGS = SPELLINGS | {
    "system_prompt": renamed("system"),
    "instructions": renamed("system"),
    "think": _think,
    "enable_thinking": _think,
    "thinking": _thinking,
    "reasoning": _reasoning,
    "thinking_budget": renamed("thinking_token_budget"),
}
COMPLETION_SPELLINGS = SPELLINGS | {"max_completion_tokens": _max_tokens}


def _each(names: str, unsupported: Unsupported) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), unsupported)


MEDIA_ELSEWHERE = _each(
    "image image_url image_urls image_data video video_url videos video_data multimodal_data "
    "multi_modal_data attachments experimental_attachments files",
    Unsupported(EMPTY, "image_url and video_url parts in a chat"),
) | _each("audio_url audios audio_data documents", Unsupported(EMPTY))
"""Of a request or of a message."""

_NOWHERE = {
    **MEDIA_ELSEWHERE,
    **_each(
        "allowed_token_ids audio chat_template prompt_embeds repetition_detection "
        "structural_tag truncate_prompt_tokens web_search_options",
        Unsupported(),
    ),
    **_each(
        "guided_choice guided_grammar guided_json guided_regex",
        Unsupported(instead="structured_outputs"),
    ),
    **_each(
        "bad_words context custom_logit_processor ec_transfer_params input input_ids "
        "kv_transfer_params logits_processors logprob_token_ids lora lora_path moderation "
        "previous_response_id stop_regex suffix template vllm_xargs watermark",
        Unsupported((*EMPTY, False)),
    ),
    **_each(
        "images_config video_config max_dynamic_patch min_dynamic_patch",
        Unsupported(EMPTY, "mm_processor_kwargs"),
    ),
    **_each("output_format text", Unsupported(EMPTY, "response_format")),
    **_each("use_audio_in_video use_beam_search watermarking", Unsupported((False,))),
    **_each("best_of tfs_z typical_p", Unsupported((1,))),
    **_each(
        "dry_multiplier dynatemp_range mirostat no_repeat_ngram_size top_a xtc_probability",
        Unsupported((0,)),
    ),
    "modalities": Unsupported((["text"],)),
    "n_probs": Unsupported((0,), "logprobs"),
    "verbosity": Unsupported(("medium",)),
}
_CHAT = "/v1/chat/completions"
_SCORING = _each(
    "answer_token_ids prompt_logprobs prompt_logprobs_from", Unsupported(instead=_CHAT)
)
UNSUPPORTED = _NOWHERE | _SCORING
UNSUPPORTED_IN_CHAT = _NOWHERE | {
    **_each("add_special_tokens echo", Unsupported((False,))),
    "prompt": Unsupported(EMPTY, "messages"),
    "raw": Unsupported((False,), "/v1/completions"),
}
UNSUPPORTED_IN_COMPLETIONS = _NOWHERE | {
    **_each(
        "functions images instructions messages reasoning_effort system system_prompt "
        "thinking_token_budget tools",
        Unsupported(EMPTY, _CHAT),
    ),
    "answer_token_ids": Unsupported(instead="token ids in prompt, and prompt_logprobs_from"),
    "function_call": Unsupported(("none",), _CHAT),
    "include_reasoning": Unsupported((True,), _CHAT),
}
