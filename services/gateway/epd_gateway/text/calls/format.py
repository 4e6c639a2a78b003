"""What the gateway needs to know about a way of writing tool calls."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from epd_gateway.request import Function, ToolCall
from epd_gateway.text.calls.rules import Rules


class ArgumentReader(Protocol):
    """Turns one call's arguments into JSON as they are written. No text makes it fail."""

    done: bool

    def push(self, character: str) -> str: ...


class CallFormat(ABC):
    """A call is `header(name)`, its arguments and `footer`, which include the two tags."""

    opening_tag: str  # empty where a call is the whole reply
    closing_tag: str
    footer: str
    separator = "\n"  # between calls
    inner_tags: tuple[str, ...] = ()  # control tokens within the arguments
    needs_mapping = True  # as the arguments of a past call

    @abstractmethod
    def header(self, name: str) -> str: ...

    @abstractmethod
    def spell_arguments(self, arguments: Any) -> str: ...

    @abstractmethod
    def arguments_rule(self, schema: dict[str, Any], strict: bool, rules: Rules) -> str:
        """A Lark expression. Unless it is `strict`, what cannot be enforced is left out."""

    @abstractmethod
    def reader(self, function: Function) -> ArgumentReader: ...

    def spell(self, call: ToolCall) -> str:
        return self.header(call.name) + self.spell_arguments(call.arguments) + self.footer
