"""How much of a request reaches its chat template."""

from dataclasses import dataclass
from typing import Any

from epd_gateway import costs
from epd_gateway.request import Request


@dataclass
class TextSize:
    characters: int = 0
    values: int = 0
    nesting: int = 0
    """The depths of all values. Some templates indent JSON by four blanks a level."""

    @classmethod
    def of(cls, request: Request) -> "TextSize":
        if isinstance(request.prompt, str):
            return cls(len(request.prompt))
        size, functions = cls(), (tool.function for tool in request.chat.tools)
        size._add(request.chat.chat_template_kwargs)
        size._add([[each.name, each.description, each.parameters] for each in functions])
        for message in request.prompt:
            # By `vars`, so that a field that is added later counts too.
            size._add(list(vars(message).values()))
            size._add([list(vars(call).values()) for call in message.tool_calls])
        return size

    @property
    def rendering_bytes(self) -> int:
        characters = self.characters + 4 * self.nesting
        return characters * costs.RENDERED_CHARACTER + self.values * costs.RENDERED_VALUE

    def _add(self, value: Any, depth: int = 0) -> None:
        """Media count as one value each, since the template sees only that they are there."""
        self.values += value is not None
        if isinstance(value, str):
            self.characters += len(value)
        elif isinstance(value, dict | list | tuple):
            for child in value:
                self._add(child, depth + 1)
            for child in value.values() if isinstance(value, dict) else ():
                self._add(child, depth + 1)
        elif isinstance(value, int):
            self.characters += value.bit_length() // 4
        self.nesting += depth
