"""Functions that extensions offer to the model in the Chat tab."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modules.contracts.users import Identity, Permission


class ToolError(Exception):
    """A call cannot be answered. The model reads the message, and may try again."""


@dataclass(frozen=True)
class ToolResult:
    """What a tool returns in place of a text, if it has pictures too."""

    text: str
    pictures: Sequence[bytes] = ()  # The contents of picture files, which are checked like uploads.

    def __post_init__(self) -> None:
        is_listed = isinstance(self.pictures, Sequence) and all(isinstance(data, bytes) for data in self.pictures)
        if not (isinstance(self.text, str) and is_listed):
            raise TypeError("A ToolResult takes a text and a list of bytes.")


@dataclass(frozen=True)
class ChatTool:
    """`run` gets arguments that fit `parameters`, and the chat's user. It runs on the server's event loop."""

    name: str  # Up to 128 letters, digits, _ . : or -
    description: str
    parameters: Mapping[str, Any]  # The JSON Schema of an object.
    run: Callable[[Mapping[str, Any], Identity], Awaitable[str | ToolResult]]
    needs_approval: bool = True
    permission: Permission = Permission.USER  # Who is offered the tool.


@dataclass(frozen=True)
class MissingTools:
    """Takes the place, in a list of tools, of tools that cannot be offered now."""

    reason: str  # The cause and the next step.
    permission: Permission = Permission.OWNER  # Who is shown the reason.
