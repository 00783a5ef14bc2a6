"""Functions that extensions offer to the model in the Chat tab."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modules.contracts.users import Identity, Permission

_WEB_URL = re.compile(r"https?://([^\s/\\?#@]+)(?:[/?#].*)?", re.IGNORECASE)


class ToolError(Exception):
    """A call cannot be answered. The model reads the message, and may try again."""


@dataclass(frozen=True)
class ToolSource:
    """Where a part of a tool's result comes from. It is listed under the reply, and saved with the chat."""

    title: str
    url: str

    @property
    def host(self) -> str:
        """Empty unless the URL is plain http or https, with no login. Only such a source is shown as a link."""
        match = _WEB_URL.fullmatch(self.url) if self.url.isprintable() else None
        return match[1] if match else ""


@dataclass(frozen=True)
class ToolResult:
    """What a tool returns in place of a text, if it has pictures or sources too."""

    text: str
    pictures: Sequence[bytes] = ()  # The contents of picture files, which are checked like uploads.
    sources: Sequence[ToolSource] = ()  # The model reads only the text.

    def __post_init__(self) -> None:
        is_listed = isinstance(self.pictures, Sequence) and all(isinstance(data, bytes) for data in self.pictures)
        if not (isinstance(self.text, str) and is_listed):
            raise TypeError("A ToolResult takes a text and a list of bytes.")
        are_sources = all(isinstance(s, ToolSource) and type(s.title) is type(s.url) is str for s in self.sources)
        if not (isinstance(self.sources, Sequence) and are_sources):
            raise TypeError("A ToolResult's sources are a list of ToolSources, each with two texts.")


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
    """A placeholder, in a list of tools, for tools that cannot be offered now."""

    reason: str  # The cause and the next step.
    permission: Permission = Permission.OWNER  # Who is shown the reason.
