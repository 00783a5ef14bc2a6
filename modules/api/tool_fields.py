"""The request fields that offer tools."""

from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.chat import Tool, ToolUse

MAX_TOOLS = 512


class FunctionName(BaseModel):
    name: str


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_other_kinds(cls, kind: object) -> object:
        if kind != "function":
            message = f"A tool of type {str(kind)[:100]} cannot be used here. Offer it as a function."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "tools")
        return kind


class NamedChoice(BaseModel):
    function: FunctionName


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS)


class AllowedChoice(BaseModel):
    allowed_tools: AllowedTools


class ToolFields(BaseModel):
    tools: list[FunctionTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool | None = None

    def tool_use(self) -> ToolUse | None:
        choice = self.tool_choice
        if choice == "none" or (choice == "auto" and not self.tools):
            return None
        if not self.tools:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "tool_choice asks for a call. Send tools too.", "tools")
        functions = [tool.function for tool in self.tools]
        tools = [
            Tool(f.name, f.description or "", f.parameters or {"type": "object", "properties": {}}) for f in functions
        ]
        if isinstance(choice, NamedChoice):
            return ToolUse(tools, True, [choice.function.name], is_parallel=False)
        if isinstance(choice, AllowedChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolUse(tools, choice.allowed_tools.mode == "required", names, self.parallel_tool_calls)
        return ToolUse(tools, choice == "required", is_parallel=self.parallel_tool_calls)
