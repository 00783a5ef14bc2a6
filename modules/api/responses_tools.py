"""The Responses API's kinds of tool. The model is offered each as a plain function, and its calls are mapped back."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from modules.api.fields import MAX_TOOLS
from modules.api.misnamed import NameChecked
from modules.api.translation import HostedTool, Name, WireModel, function_tool, only_types, paragraphs, tool_types
from modules.contracts.errors import ErrorCode, GramaryeError

_HOSTED_TYPES = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("clock", "video_read", "programmatic_tool_calling"),
)
_DEFAULT_NAMESPACE = "functions"  # The namespace of the tools that name none.
_MAX_STEM_CHARACTERS = 120  # A function's name may have 128 characters, and a number may be appended.

SEARCH_NAME = "tool_search"
CUSTOM_ARGUMENT = "input"


class FlatFunctionTool(WireModel, NameChecked):
    """Chat Completions nests these fields under `function`."""

    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="The arguments obey the schema either way.")
    defer_loading: bool | None = None


class TextInput(WireModel):
    type: Literal["text"]


class GrammarInput(WireModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(WireModel):
    """Takes free text. Chat templates know only functions, so the text is a function's one argument."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: TextInput | GrammarInput = Field(TextInput(type="text"), discriminator="type")
    defer_loading: bool | None = None

    @property
    def lark_grammar(self) -> str | None:
        given = self.format
        return given.definition if isinstance(given, GrammarInput) and given.syntax == "lark" else None

    @property
    def parameters(self) -> dict[str, Any]:
        text = {"type": "string", "description": "The whole of the raw text that this tool takes."}
        if self.lark_grammar:
            text["description"] += f" It must follow this Lark grammar:\n{self.lark_grammar.strip()}"
        elif isinstance(self.format, GrammarInput):
            text["pattern"] = f"^(?:{self.format.definition})$"
        properties = {CUSTOM_ARGUMENT: text}
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


class SearchTool(WireModel):
    """Finds deferred tools. The client runs it, unless `execution` is "server"."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return SEARCH_NAME


_Member = Annotated[
    FlatFunctionTool | CustomTool,
    Field(discriminator="type"),
    only_types(("function", "custom"), "In a namespace, a tool", "tools"),
]


class NamespaceTool(WireModel):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: list[_Member] = Field(max_length=MAX_TOOLS)


_AnyTool = FlatFunctionTool | CustomTool | SearchTool | NamespaceTool | HostedTool
Tools = Annotated[
    list[
        Annotated[
            _AnyTool,
            Field(discriminator="type"),
            tool_types(("function", "custom", "namespace", "tool_search"), _HOSTED_TYPES),
        ]
    ],
    Field(max_length=MAX_TOOLS),
]


class _Key(NamedTuple):
    namespace: str
    name: str

    @classmethod
    def of(cls, namespace: str | None, name: str) -> "_Key":
        return cls("" if namespace in (None, _DEFAULT_NAMESPACE) else str(namespace), name)

    @property
    def qualified_name(self) -> str:
        """Joins with `__`, since a dot has its own meaning in call formats that look like Python or end in an index."""
        return f"{self.namespace}__{self.name}"[-_MAX_STEM_CHARACTERS:] if self.namespace else self.name


class DeclaredTool(NamedTuple):
    definition: FlatFunctionTool | CustomTool | SearchTool
    namespace: NamespaceTool | None = None

    @property
    def key(self) -> _Key:
        return _Key.of(self.namespace.name if self.namespace else None, self.definition.name)

    @property
    def is_deferred(self) -> bool:
        return not isinstance(self.definition, SearchTool) and bool(self.definition.defer_loading)


class ToolSet:
    """The tools that a request offers the model, each under a name of its own."""

    def __init__(self, declared: Sequence[Sequence[_AnyTool]], found: Sequence[Sequence[_AnyTool]]) -> None:
        """`found` are the results of the client's searches. A tool that is given again replaces the earlier one."""
        self.hosted = [hosted for tools in (*declared, *found) for hosted in _hosted(tools)]
        offered = _by_key(declared)
        # Without a search tool, deferred tools are offered too, since the model could never load them.
        if any(isinstance(tool.definition, SearchTool) for tool in offered.values()):
            offered = {key: tool for key, tool in offered.items() if not tool.is_deferred}
        offered |= _by_key(found)
        if len(offered) > MAX_TOOLS:
            raise _invalid(f"The request has {len(offered)} tools, and at most {MAX_TOOLS} can be offered. Send fewer.")
        self._names = _unique_names(offered)
        self.by_name = {self._names[key]: tool for key, tool in offered.items()}

    def name_of(self, namespace: str | None, name: str) -> str:
        """The name by which the model knows a tool, even one that is no longer offered."""
        key = _Key.of(namespace, name)
        return self._names.get(key, key.qualified_name)

    def names_in(self, tools: Sequence[_AnyTool]) -> list[str]:
        return [self.name_of(*tool.key) for tool in _flattened(tools)]

    def for_chat(self) -> list[object]:
        functions: list[object] = []
        described: set[str] = set()
        for name, (definition, namespace) in self.by_name.items():
            description = definition.description or ""
            # A namespace's description may be long, so only its first tool gets it.
            if namespace and namespace.description and namespace.name not in described:
                described.add(namespace.name)
                description = paragraphs([description, f"About all {namespace.name} tools: {namespace.description}"])
            functions.append(function_tool(name, description, definition.parameters))
        return functions

    def warnings(self) -> list[str]:
        return [tool.warning() for tool in self.hosted] + [
            f"The Lark grammar of the tool {name} is shown to the model, but not enforced. Check the call's input."
            for name, (definition, _) in self.by_name.items()
            if isinstance(definition, CustomTool) and definition.lark_grammar
        ]


def _by_key(lists: Sequence[Sequence[_AnyTool]]) -> dict[_Key, DeclaredTool]:
    merged: dict[_Key, DeclaredTool] = {}
    for tools in lists:
        own: dict[_Key, DeclaredTool] = {}
        for tool in _flattened(tools):
            if own.setdefault(tool.key, tool) is not tool:
                raise _invalid(f"Each tool needs a name of its own, and two are named {tool.definition.name}.")
        merged |= own
    return merged


def _flattened(tools: Sequence[_AnyTool]) -> Iterator[DeclaredTool]:
    for tool in tools:
        match tool:
            case NamespaceTool():
                yield from (DeclaredTool(member, tool) for member in tool.tools)
            case FlatFunctionTool() | CustomTool() | SearchTool(execution="client"):
                yield DeclaredTool(tool)


def _hosted(tools: Sequence[_AnyTool]) -> Iterator[HostedTool]:
    for tool in tools:
        match tool:
            case HostedTool():
                yield tool
            case SearchTool(execution="server"):
                yield HostedTool(type="hosted", kind=tool.type, name=tool.name)


def _unique_names(tools: Mapping[_Key, DeclaredTool]) -> dict[_Key, str]:
    """A tool outside a namespace keeps its name. Any other gets a number if its qualified name is taken."""
    names = {key: key.name for key in tools if not key.namespace}
    taken = set(names.values())
    for key in (key for key in tools if key.namespace):
        numbered = (f"{key.qualified_name}_{number}" for number in itertools.count(2))
        names[key] = next(name for name in itertools.chain([key.qualified_name], numbered) if name not in taken)
        taken.add(names[key])
    return names


def _invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, "tools")
