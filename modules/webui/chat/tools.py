"""Tools in the Chat tab: the list from which the user picks them, and the running of a call within limits."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, replace

import gradio as gr

from modules.contracts.chat_tools import ChatTool, MissingTools, ToolError, ToolResult, ToolSource
from modules.contracts.errors import GramaryeError
from modules.contracts.users import Identity, Permission
from modules.conversation.chat import Tool, ToolUse
from modules.conversation.participants import arguments_of
from modules.plugins.hook_run import HookRun
from modules.plugins.hooks import run_hook
from modules.store.chat_records import SavedPicture, ToolCall
from modules.store.database import Database, Preferences
from modules.webui.chat.model import ChatModel
from modules.webui.chat.pictures import MAX_MESSAGE_PICTURES
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.markup import render

logger = logging.getLogger(__name__)

MAX_CALL_SECONDS = 120.0
_MAX_RESULT_CHARACTERS = 50_000
_MAX_SOURCES = 50
_MAX_SOURCE_CHARACTERS = 2000
_TRUSTED_PREFERENCE = "trusted_tools"

# Takes a picture's bytes and name, checks the picture, and stores it with the reply.
PictureKeeper = Callable[[bytes, str], Awaitable[SavedPicture]]


@dataclass(frozen=True)
class TrustedTools:
    """The names of the tools that a user has chosen to always allow."""

    database: Database
    user: str

    def read(self) -> list[str]:
        return list(Preferences(self.database, self.user).read().get(_TRUSTED_PREFERENCE, ()))

    def set(self, name: str, is_trusted: bool) -> None:
        with self.database.transaction():
            names = [other for other in self.read() if other != name] + ([name] if is_trusted else [])
            Preferences(self.database, self.user).write({_TRUSTED_PREFERENCE: names})


class ToolRunner:
    """Runs the calls of one reply, to the tools that its user has picked."""

    def __init__(
        self,
        identity: Identity,
        picked: Collection[str],
        trusted: TrustedTools,
        model: ChatModel,
        keep_picture: PictureKeeper,
    ) -> None:
        self.picked = picked
        self._identity = identity
        self._trusted = trusted
        self._model = model
        self._keep_picture = keep_picture
        self._tools: dict[str, ChatTool] = {}
        # Kept here too, since the next call may come before the preference is saved.
        self._just_trusted: set[str] = set()

    def set_available(self, found: Iterable[ChatTool | MissingTools]) -> list[str]:
        """Keeps the picked tools among those found. If one is missing, returns the reasons that extensions gave."""
        tools, reasons = _offered_to(self._identity, found)
        self._tools = {tool.name: tool for tool in tools if tool.name in self.picked}
        return reasons if set(self.picked) - self._tools.keys() else []

    @property
    def tool_use(self) -> ToolUse | None:
        return _as_tool_use(self._tools.values())

    async def needs_approval(self, call: ToolCall) -> bool:
        if call.name not in self._tools or not self._tools[call.name].needs_approval:
            return False
        return call.name not in {*self._just_trusted, *await asyncio.to_thread(self._trusted.read)}

    async def trust(self, call: ToolCall) -> None:
        self._just_trusted.add(call.name)
        await asyncio.to_thread(self._trusted.set, call.name, True)

    async def run(self, call: ToolCall) -> ToolCall:
        """A failure becomes the call's result, so that the model can react to it."""
        # At about three characters to a token, this lets a result fill a third of the context.
        limit = min(_MAX_RESULT_CHARACTERS, (await (await self._model.engine()).describe()).context_length)
        try:
            result = await self._result(call)
        except (ToolError, GramaryeError) as error:
            return replace(call, state="failed", result=_truncated(f"Error: {error}", limit))
        pictures, notes = await self._keep_pictures(call, result)
        text = "\n".join(filter(None, [_truncated(result.text, limit), *notes]))
        return replace(call, state="done", result=text, pictures=pictures, sources=_kept_sources(result, text))

    async def _keep_pictures(self, call: ToolCall, result: ToolResult) -> tuple[tuple[SavedPicture, ...], list[str]]:
        """Stores the result's pictures, and returns them with a note for any that are left out.

        A bad picture does not fail the call, since the tool has already had its effect.
        """
        pictures, notes = [], []
        for number, data in enumerate(result.pictures[:MAX_MESSAGE_PICTURES], 1):
            try:
                pictures.append(await self._keep_picture(data, f"{call.name}, picture {number}"))
            except GramaryeError as error:
                notes.append(f"[A picture is left out. {error}]")
        if len(result.pictures) > MAX_MESSAGE_PICTURES:
            notes.append(f"[Only the first {MAX_MESSAGE_PICTURES} of its {len(result.pictures):,} pictures are kept.]")
        return tuple(pictures), notes

    async def _result(self, call: ToolCall) -> ToolResult:
        if call.name not in self._tools:
            raise ToolError("This tool is no longer offered.")
        if (arguments := arguments_of(call)) is None:
            raise ToolError("The arguments cannot be read.")
        try:
            async with asyncio.timeout(MAX_CALL_SECONDS) as deadline:
                result = await run_hook(self._tools[call.name].run, arguments, self._identity)
        except (ToolError, GramaryeError):
            raise
        except (Exception, SystemExit) as error:
            if deadline.expired():
                raise ToolError(f"The tool gave no result within {MAX_CALL_SECONDS:g} seconds.") from error
            logger.error("The tool %s failed", call.name, exc_info=error)
            raise ToolError(f"The tool failed with {type(error).__name__}: {error}") from error
        if not isinstance(result, str | ToolResult):
            raise ToolError(f"The tool returned {type(result).__name__} instead of text.")
        return ToolResult(result) if isinstance(result, str) else result


class ToolPicker:
    """The side panel's list of the tools that extensions offer. It is hidden while there are none."""

    def __init__(self, context: PageContext) -> None:
        self._context = context
        with gr.Column(visible=False, elem_id="tools") as self._section:
            self._picked = gr.CheckboxGroup([], label="Tools that the model may call", elem_id="picked-tools")
            self._notes = widget(elem_id="tool-notes")
        self.inputs = (self._picked,)
        self.outputs = outputs = (self._section, self._picked, self._notes)
        context.events.remember("picked_tools", self._picked)
        context.events.for_users([context.tabs["chat"].select, self._notes.submit], self._act, outputs=outputs)
        context.events.on_load(self.show, outputs=outputs)

    def tool_runner(self, event: UiEvent, model: ChatModel, keep_picture: PictureKeeper) -> ToolRunner:
        return ToolRunner(event.identity, self._picked_names(event), self._trusted_tools(event), model, keep_picture)

    async def tool_use(self, event: UiEvent) -> ToolUse | None:
        """The picked tools, as the next prompt would list them."""
        if not (names := self._picked_names(event)):
            return None
        tools, _ = _offered_to(event.identity, await HookRun(self._context.services.extensions, event.user).tools())
        return _as_tool_use(tool for tool in tools if tool.name in names)

    def _picked_names(self, event: UiEvent) -> frozenset[str]:
        picked = event[self._picked]
        return frozenset(map(str, picked if isinstance(picked, list) else ()))

    def _trusted_tools(self, event: UiEvent) -> TrustedTools:
        return TrustedTools(self._context.database, event.user)

    async def show(self, event: UiEvent) -> Updates:
        """A picked tool that is missing for now stays picked."""
        tools, reasons = _offered_to(
            event.identity, await HookRun(self._context.services.extensions, event.user).tools()
        )
        trusted = await asyncio.to_thread(self._trusted_tools(event).read)
        return {
            self._section: gr.update(visible=bool(tools or reasons)),
            self._picked: gr.update(choices=[tool.name for tool in tools]),
            self._notes: render("chat_tools", "notes", trusted, reasons).strip(),
        }

    async def _act(self, event: UiEvent) -> Updates:
        if event.action == "distrust":
            await asyncio.to_thread(self._trusted_tools(event).set, event.field("name"), False)
        return await self.show(event)


def _offered_to(identity: Identity, found: Iterable[ChatTool | MissingTools]) -> tuple[list[ChatTool], list[str]]:
    """The tools that this user may call, and the reasons why others are missing."""
    allowed = [item for item in found if identity.is_owner or item.permission is not Permission.OWNER]
    return [t for t in allowed if isinstance(t, ChatTool)], [t.reason for t in allowed if isinstance(t, MissingTools)]


def _kept_sources(result: ToolResult, told: str) -> tuple[ToolSource, ...]:
    """Drops the sources whose URLs were cut from the result's text, since the model never saw them."""
    kept = [each for each in result.sources[:_MAX_SOURCES] if each.url in told or each.url not in result.text]
    return tuple(ToolSource(*(_truncated(text, _MAX_SOURCE_CHARACTERS) for text in (s.title, s.url))) for s in kept)


def _as_tool_use(offered: Iterable[ChatTool]) -> ToolUse | None:
    tools = [Tool(tool.name, tool.description, tool.parameters) for tool in offered]
    return ToolUse(tools, parallel_only_if_native=True) if tools else None


def _truncated(text: str, limit: int) -> str:
    rest = f"\n[{len(text) - limit:,} more characters are left out.]" if len(text) > limit else ""
    return text[:limit].encode(errors="replace").decode() + rest
