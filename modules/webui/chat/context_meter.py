"""The meter under the message box: how much of the model's context the next prompt takes."""

from dataclasses import dataclass
from typing import cast

from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ModelInfo, ReplySettings
from modules.contracts.pictures import without_marks
from modules.contracts.reply_format import TAG
from modules.conversation.chat import Chat
from modules.conversation.prompt import without_oldest_turns, without_surplus_turns
from modules.serving.preparation import MAX_CHARACTERS_PER_TOKEN
from modules.serving.services import Services
from modules.serving.token_counts import estimate_tokens
from modules.store.chat_records import MessageBody
from modules.webui.chat.chat_list import ChatList
from modules.webui.chat.composer import Composer
from modules.webui.chat.session import ChatSessions
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.context import PageContext
from modules.webui.events import UiEvent
from modules.webui.markup import render


@dataclass(frozen=True)
class ContextUse:
    context: int
    num_tokens: int = 0  # The prompt's length, without the messages that are left out.
    num_left_out: int = 0
    fits: bool = True
    is_exact: bool = True


async def measure(
    services: Services, model: str, info: ModelInfo, chat: Chat, settings: ReplySettings, constraint: Constraint | None
) -> ContextUse:
    """Drops old turns as the generator would. Tokens are estimated if counting them might load the model."""
    context = settings.context_within(info.context_length)

    async def count(kept: Chat) -> tuple[int, bool]:
        """Returns the prompt's number of tokens, and whether that number is exact."""
        text = (await services.generator.preparer.render_with_schema(info, kept, settings, constraint)).text
        pictures = [picture for picture in kept.pictures if picture.mark in text]
        if len(text) > MAX_CHARACTERS_PER_TOKEN * context:  # The text is far too long to fit, so an estimate will do.
            return len(text) // 4, False
        if engine := services.host.awake_engine(model):
            return len(await engine.tokenize(text, pictures=pictures, user=settings.user)), True
        return estimate_tokens(TAG.sub(".", without_marks(text)), pictures), False  # A template's tag is one token.

    async def count_tokens(kept: Chat) -> int:
        return (await count(kept))[0]

    kept = await without_surplus_turns(chat, context, count_tokens)
    while True:
        num_tokens, is_exact = await count(kept)
        fits = num_tokens + settings.min_reply_tokens(context) <= context
        if fits or (shorter := without_oldest_turns(kept)) is None:
            return ContextUse(context, num_tokens, len(chat.messages) - len(kept.messages), fits, is_exact)
        kept = shorter


class ContextMeter:
    """static/chat_panel.js asks for a new count whenever the prompt or the model may have changed."""

    def __init__(
        self, context: PageContext, sessions: ChatSessions, panel: SetupPanel, chats: ChatList, composer: Composer
    ) -> None:
        self._services = context.services
        self._sessions = sessions
        self._panel = panel
        self._chats = chats
        self._composer = composer
        inputs = (*chats.inputs, *panel.inputs)
        context.events.for_users(composer.meter.submit, self._read, inputs, trigger_mode="always_last")

    async def _read(self, event: UiEvent) -> None:
        try:
            use = await self._measure(event)
        except GramaryeError:  # A grammar may be half typed, or a character gone. Sending reports the error.
            use = None
        event.run_script("chat_panel", "showContext", render("chat_panel", "context_use", use).strip())

    async def _measure(self, event: UiEvent) -> ContextUse | None:
        """Extensions' hooks are not run, since they may have side effects."""
        key, setup = self._chats.key(event), self._panel.setup(event)
        model = await self._sessions.model_of(key)
        if (info := (status := model.status()).info) is None or status.purpose != "generation":
            return None
        history = [message.body for message in (await self._sessions.read(key)).messages]
        history += filter(None, [await self._composer.message(event, key)])
        is_blank = not (history or setup.system_prompt.strip()) and setup.mode == "instruct"
        if not history or history[-1].role != "user":
            # Many templates need a final user message, so this stands in for the one not yet typed.
            history.append(MessageBody("user", "."))
        pictures = self._sessions.pictures(event.user, model)
        request = await self._panel.chat_request(event, setup, history, True, pictures)
        if is_blank:
            return ContextUse(request.settings.context_within(info.context_length))
        prefix = self._panel.reply_prefix(event)
        shown, tool_use = await request.shown_pictures(prefix), await self._panel.tools.tool_use(event)
        chat = cast(Chat, request.generation_input(prefix, shown, tool_use).prompt)
        return await measure(self._services, status.name or "", info, chat, request.settings, request.constraint)
