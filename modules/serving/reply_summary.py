"""Adds to a model's report whether its chat template supports reasoning and tool calls, or that it is broken."""

from contextlib import aclosing
from dataclasses import replace

from cachetools import LRUCache

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat
from modules.conversation.chat import Chat, Tool, ToolUse
from modules.conversation.prompt import render_prompt
from modules.conversation.reply_formats import FormatSummary, summarize_format
from modules.conversation.templates import broken_template
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.models.inspection.report import ModelReport
from modules.serving.preparation import MAX_TEMPLATE_SECONDS

TEMPLATE_LIMITS = SandboxLimits(MAX_TEMPLATE_SECONDS)
_MAX_KEPT_SUMMARIES = 64
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": []}
_QUESTION = "Is it raining?"
_PLAIN_CHAT = Chat([{"role": "user", "content": _QUESTION}])
_CHAT_WITH_TOOL = replace(_PLAIN_CHAT, tool_use=ToolUse((Tool("weather", "Gives the weather.", _PARAMETERS),)))


class ReplySummarizer:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        # Failures are kept too, so that an endless template costs its time only once.
        self._outcomes: LRUCache[str, FormatSummary | str] = LRUCache(_MAX_KEPT_SUMMARIES)

    async def add_to(self, report: ModelReport) -> ModelReport:
        """A template that fails gives a warning, since the model still loads and completes raw text."""
        if (chat_format := report.chat_format) is None:
            return report
        outcome = self._outcomes.get(repr(chat_format)) or await self.summarize(chat_format)
        if isinstance(outcome, str):
            return replace(report, warnings=(*report.warnings, outcome))
        return replace(report, thinks=outcome.thinks, tool_calls="native" if outcome.has_native_calls else "generic")

    async def summarize(self, chat_format: ChatFormat) -> FormatSummary | str:
        """Returns a message if the template fails. `summarize_format` alone would just report no features."""
        outcome: FormatSummary | str
        context = ""
        try:
            if _QUESTION not in (await self._sandbox.run(render_prompt, chat_format, _PLAIN_CHAT)).text:
                raise broken_template("leaves the user's message out of the prompt", chat_format.origin)
            context = "Chats with tools fail. "
            await self._sandbox.run(render_prompt, chat_format, _CHAT_WITH_TOOL)
            outcome = await self._sandbox.run(summarize_format, chat_format)
        except SandboxError as error:
            outcome = context + broken_template(str(error), chat_format.origin).message
        except GramaryeError as error:
            if error.code not in (ErrorCode.MODEL_INVALID, ErrorCode.INVALID_PARAMETER):
                return error.message  # Not cached: the sandbox process died, and the next try may succeed.
            outcome = context + error.message
        self._outcomes[repr(chat_format)] = outcome
        return outcome


async def template_warnings(chat_format: ChatFormat) -> tuple[str, ...]:
    """The error that the first chat would run into, if any, as a warning at load time."""
    if not (chat_format.template or chat_format.tool_template):
        return ()
    async with aclosing(Sandbox(TEMPLATE_LIMITS)) as sandbox:
        outcome = await ReplySummarizer(sandbox).summarize(chat_format)
    return (outcome,) if isinstance(outcome, str) else ()
