"""Renders a conversation for static/chat.js, which says which messages it has and gets only the others.

Markdown is slow to render and to lay out. So a long chat's earlier messages go out as plain text, which can be scrolled
to and searched, and the browser asks for them in full as they come near the viewport.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from markupsafe import Markup

from modules.conversation.participants import arguments_of
from modules.store.chat_records import (
    ChatDraft,
    MessageBody,
    ReplyMetadata,
    SavedChat,
    SavedMessage,
    ToolCall,
    ToolStep,
)
from modules.store.chats import ChatTree
from modules.webui.chat.session import ActiveReply
from modules.webui.json_layout import render_json
from modules.webui.markdown import render_markdown
from modules.webui.markup import render

NUM_RENDERED_AT_ONCE = 8
MAX_COMPARED_VERSIONS = 8
_MAX_INDENTED_CHARACTERS = 2000  # Indenting deep JSON multiplies its size.
_CUT_OFF = "The server stopped while this reply was being written. Continue it, or regenerate."

Comparisons = Mapping[int, Sequence[SavedMessage]]  # The versions to show side by side, by the selected one's id.


class Speaker(NamedTuple):
    name: str
    avatar: str


def read_comparisons(tree: ChatTree, chat: SavedChat, parent_ids: Collection[int]) -> Comparisons:
    """Returns the newest versions and the selected one of each reply to `parent_ids`. The id 0 is the chat's start."""
    comparisons = {}
    for message in chat.messages:
        if (message.parent_id or 0) in parent_ids and len(message.version_ids) > 1:
            others = [each for each in message.version_ids if each != message.id]
            comparisons[message.id] = tree.messages([message.id, *others[1 - MAX_COMPARED_VERSIONS :]])
    return comparisons


class ChatView:
    def __init__(
        self, chat: SavedChat, active: ActiveReply | None, speakers: Mapping[str, Speaker], comparisons: Comparisons
    ) -> None:
        self._chat = chat
        self._active = active
        self._speakers = speakers  # Empty in instruct mode.
        self._comparisons = comparisons
        # Cached, so that the versions shown beside a streaming reply are rendered only once.
        self._content: Callable[[MessageBody], Markup] = lru_cache(2 * MAX_COMPARED_VERSIONS)(self._render_content)

    def snapshot(self, known: Collection[str], wanted: Collection[int], draft: ChatDraft) -> dict[str, object]:
        """`known` are the keys that the browser has, and `wanted` the ids of the messages that it needs in full."""
        keys, html = [], {}
        # This is read before the messages, or a reply that ends in between would stay unfinished in the browser.
        is_generating = bool(self._active and not self._active.generation.is_done)
        for position, message in enumerate(map(self._current, self._chat.messages), -len(self._chat.messages)):
            is_full = position >= -NUM_RENDERED_AT_ONCE or message.id in wanted
            keys.append(key := self._key(message, is_full))
            if key not in known:
                html[key] = self._html(message) if is_full else render("chat", "plain_message", message)
        return {
            "keys": keys,
            "html": html,
            "isGenerating": is_generating,
            "takenBack": render("chat", "taken_back", self._chat.taken_back_id).strip(),
            "attached": render("chat", "chips", draft.attachments, True).strip(),
        }

    def reply_update(self, active: ActiveReply) -> dict[str, object]:
        message = next((message for message in reversed(self._chat.messages) if message.id == active.message_id), None)
        return {"reply": self._html(self._current(message)) if message else ""}

    def _current(self, message: SavedMessage) -> SavedMessage:
        """The message with its live text if it is being generated, or marked as failed if a restart cut it off."""
        if self._active and self._active.message_id == message.id:
            is_done, body = self._active.generation.is_done, self._active.generation.body
            # It is shown as "writing" until it is saved, since its buttons would not work before.
            if body.facts and not is_done:
                body = replace(body, facts=replace(body.facts, state="writing"))
            return replace(message, body=body)
        if message.body.facts and message.body.facts.state == "writing":
            facts = replace(message.body.facts, state="failed", error=_CUT_OFF)
            message = replace(message, body=replace(message.body, facts=facts))
        if steps := message.body.steps:
            return replace(message, body=replace(message.body, steps=tuple(step.settled() for step in steps)))
        return message

    def _key(self, message: SavedMessage, is_full: bool) -> str:
        """The browser's cache key for the message. It changes whenever the message's HTML would."""
        compared = tuple(self._comparisons.get(message.id, ()))
        return f"{message.id}:{hash((message, self._speakers.get(message.body.role), compared, is_full))}"

    def _html(self, message: SavedMessage) -> str:
        body, compared = message.body, self._comparisons.get(message.id, ())
        if compared:
            versions = [message if each.id == message.id else self._current(each) for each in compared]
            content = render("chat", "comparison", message, [(each, self._content(each.body)) for each in versions])
        else:
            content = self._content(body)
        when = datetime.fromtimestamp(body.created_at).strftime("%d %b %Y, %H:%M")
        return render("chat", "message", message, content, bool(compared), self._speakers.get(body.role), when).strip()

    def _render_content(self, body: MessageBody) -> Markup:
        indented = render_json(body.content) if body.role == "assistant" and not body.visible_html else None
        return render("chat", "content", body, indented or self._text(body), bool(indented), [*map(_step, body.steps)])

    def _text(self, body: MessageBody) -> str:
        if body.visible_html:
            return Markup(body.visible_html)
        return render("parts", "verbatim", body.content) if self._is_verbatim(body) else render_markdown(body.content)

    def _is_verbatim(self, body: MessageBody) -> bool:
        """Markdown would swallow the asterisks and spaces of constrained output, or of pasted code."""
        if body.role == "user":
            return not self._speakers and "```" not in body.content
        return bool((body.facts or ReplyMetadata()).constraint)


def _step(step: ToolStep) -> str:
    return render(
        "chat_tools", "step", render_markdown(step.text), [(call, _indented_arguments(call)) for call in step.calls]
    )


def _indented_arguments(call: ToolCall) -> str:
    arguments = arguments_of(call) if len(call.arguments) <= _MAX_INDENTED_CHARACTERS else None
    return call.arguments if arguments is None else json.dumps(arguments, ensure_ascii=False, indent=2)
