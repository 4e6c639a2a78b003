"""A model's thinking: how it is marked, what a request asks of it, and its text."""

from collections.abc import Sequence
from dataclasses import dataclass

from epd.errors import InvalidRequest, StartupError
from epd.thinking import Thinking
from epd_gateway.request import ChatOptions, Options, Request
from epd_gateway.text.detokenizer import Detokenizer
from epd_gateway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Style:
    """Thinking is `opening_tag`, `label`, the thought and `closing_tag`. `gap` follows it."""

    opening_tag: str
    label: str
    closing_tag: str
    gap: str

    @property
    def tags(self) -> tuple[str, str]:
        return self.opening_tag, self.closing_tag


_THINK = Style("<think>", "\n", "</think>", "\n\n")
STYLES = {
    "think": _THINK,
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "gemma4": Style("<|channel>", "thought\n", "<channel|>", ""),
}
"""By the names that --reasoning-parser takes, which include vLLM's."""

_EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}


class Reasoning:
    def __init__(
        self, tokenizer: Tokenizer, template: str, family_style: str | None, parser: str | None
    ) -> None:
        """`template` is the chat template's source, and `parser` is --reasoning-parser."""
        self._tokenizer = tokenizer
        self._template = template
        if parser not in (None, "none", *STYLES):
            raise StartupError(f"--reasoning-parser must be one of {', '.join(STYLES)} and none")
        self._style = STYLES.get(parser or family_style or "none")
        if self._style and not all(tag in tokenizer.added for tag in self._style.tags):
            if parser:
                tags = " and ".join(self._style.tags)
                raise StartupError(f"--reasoning-parser {parser} needs {tags} in the tokenizer")
            self._style = None
        if self._style and not parser and not any(tag in template for tag in self._style.tags):
            self._style = None  # a checkpoint that does not think, of a family that can
        self.tags_in_content = STYLES[family_style].tags if family_style and not self._style else ()
        """Without these, thinking that stays in the content could not be told from the answer."""

    @property
    def name(self) -> str:
        """Of the parser in use."""
        return next((name for name, style in STYLES.items() if style is self._style), "none")

    @property
    def splits(self) -> bool:
        return self._style is not None

    def check(self, chat: ChatOptions) -> None:
        """Refuses what only a parser could honour."""
        if self._style:
            return
        can_refrain = "enable_thinking" in self._template or not any(
            style.opening_tag in self._template for style in STYLES.values()
        )
        refused = {
            "reasoning_effort": chat.reasoning_effort
            not in (None, "none" if can_refrain else None),
            "thinking_token_budget": chat.thinking_token_budget not in (None, -1),
            "include_reasoning": not chat.include_reasoning,
        }
        for name, is_refused in refused.items():
            if is_refused:
                raise InvalidRequest(
                    f"{name} needs a model that thinks, with a --reasoning-parser", name
                )

    def thinking(self, request: Request, prompt: Sequence[int]) -> Thinking | None:
        """None if the reply to `prompt` is all answer."""
        if not (style := self._style) or not request.is_chat:
            return None
        tokenizer, chat = self._tokenizer, request.chat
        opening = tuple(tokenizer.encode(style.opening_tag + style.label))
        closing = tuple(tokenizer.encode(style.closing_tag + style.gap))
        last = next(filter(tokenizer.is_control, reversed(prompt)), None)
        if last == opening[0]:
            return Thinking((), closing, self._budget(chat))
        if last == closing[0] or chat.continue_final_message:
            return None
        return Thinking(opening, closing, self._budget(chat))

    def _budget(self, chat: ChatOptions) -> int | None:
        effort, budget = chat.reasoning_effort, chat.thinking_token_budget
        if effort == "none" and not chat.template_kwargs["enable_thinking"]:
            return 0  # which also holds where the template has no such switch
        if budget is not None:
            return None if budget == -1 else budget
        return None if "reasoning_effort" in self._template else _EFFORT_BUDGETS.get(effort or "")


class ThoughtText:
    """Leaves out the line feeds around a thought, which the template adds again in a later turn."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._detokenizer = Detokenizer(tokenizer, options.model_copy(update={"stop": []}))
        self._held: str | None = None  # until there is text

    def push(self, token: int) -> str:
        text = self._detokenizer.push(token)
        text = text.lstrip("\n") if self._held is None else self._held + text
        certain = text.rstrip("\n")
        if text:
            self._held = text[len(certain) :]
        return certain
