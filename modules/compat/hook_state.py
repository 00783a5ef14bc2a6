"""Translates a request into the flat `state` dict that text-generation-webui's hooks read, and their changes back."""

import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.contracts.constraints import Constraint
from modules.contracts.extensions import State
from modules.contracts.generation import ReplySettings
from modules.contracts.loader import DEFAULT_CONTEXT_LENGTH
from modules.contracts.parameter_forms import as_text, read_strings
from modules.contracts.parameters import SamplingParams, parse_sampling
from modules.contracts.pictures import without_marks
from modules.conversation.chat import Chat, Message, Persona, Prompt
from modules.grammar.readers.detection import detect_kind
from modules.plugins.hooks import HookError, expect

GREETING_MARK = "<|BEGIN-VISIBLE-CHAT|>"
_DEFAULT_MAX_TOKENS = 512
_SAMPLING_NAMES = {name: name for name in SamplingParams.model_fields} | {
    "banned_tokens": "custom_token_bans",
    "ignore_eos": "ban_eos_token",
}
_PERSONA_NAMES = {"user_name": "name1", "bot_name": "name2"} | {k: k for k in ("context", "greeting", "user_bio")}


class ChatParts(NamedTuple):
    system: Sequence[Message]
    past: Sequence[Message]
    current: Sequence[Message]  # The message that is being answered, and any that follow it.

    @classmethod
    def of(cls, chat: Chat) -> "ChatParts":
        roles = [message["role"] for message in chat.messages]
        start = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
        end = max((index for index, role in enumerate(roles) if role == "user"), default=len(roles) - chat.continues)
        end = max(start, end)
        return cls(chat.messages[:start], chat.messages[start:end], chat.messages[end:])

    @property
    def user_input(self) -> str:
        return str(self.current[0]["content"]) if self.current and self.current[0]["role"] == "user" else ""


def state_of(prompt: Prompt, settings: ReplySettings, constraint: Constraint | None) -> State:
    chat, sampling = prompt if isinstance(prompt, Chat) else Chat([]), settings.sampling
    parts, persona = ChatParts.of(chat), chat.persona or Persona("You", "AI")
    return {
        **{theirs: getattr(sampling, ours) for ours, theirs in _SAMPLING_NAMES.items()},
        **{theirs: getattr(persona, ours) for ours, theirs in _PERSONA_NAMES.items()},
        "seed": -1 if sampling.seed is None else sampling.seed,
        "logit_bias": dict(sampling.logit_bias),
        "custom_token_bans": as_text(sampling.banned_tokens),
        "max_new_tokens": settings.max_tokens or _DEFAULT_MAX_TOKENS,
        "auto_max_new_tokens": settings.max_tokens is None,
        "truncation_length": settings.context_limit or DEFAULT_CONTEXT_LENGTH,
        "custom_stopping_strings": ", ".join(map(json.dumps, settings.stop)),
        "add_bos_token": settings.add_bos,
        "skip_special_tokens": True,
        "stream": True,
        "grammar_string": constraint.source if constraint else "",
        "mode": "instruct" if not chat.persona else "chat" if persona.command is None else "chat-instruct",
        "history": history_of(parts.past),
        "custom_system_message": "\n\n".join(message["content"] for message in parts.system),
        "enable_thinking": chat.variables.get("enable_thinking", True),
        "textbox": without_marks(parts.user_input),
        "character_menu": chat.persona.bot_name if chat.persona else None,
        "unique_id": None,
    }


def copy_of(state: State) -> State:
    """Copies lists and dicts deeply. Any other value may be an extension's own object, and is shared."""
    return dict(_copied(state))


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value


def history_of(messages: Sequence[Message]) -> dict[str, Any]:
    rows: list[list[str]] = []
    for message in messages:
        if message["role"] == "user":
            rows.append([message["content"], ""])
        elif message["role"] == "assistant" and rows and not rows[-1][1]:
            rows[-1][1] = message["content"]
        elif message["role"] == "assistant":
            rows.append(["" if rows else GREETING_MARK, message["content"]])
    visible = [[html.escape(without_marks(text).removeprefix(GREETING_MARK)) for text in row] for row in rows]
    return {"internal": rows, "visible": visible, "metadata": {}}


def changes(before: State, after: State) -> State:
    """The changed values. Keys that an extension added mean nothing to the server, and are left out."""
    return {key: after[key] for key, value in before.items() if key in after and after[key] != value}


def changed_settings(settings: ReplySettings, changed: Mapping[str, Any]) -> ReplySettings:
    if sampling := {ours: changed[theirs] for ours, theirs in _SAMPLING_NAMES.items() if theirs in changed}:
        settings = replace(settings, sampling=parse_sampling(settings.sampling.given_values() | sampling))
    if "max_new_tokens" in changed or changed.get("auto_max_new_tokens") is False:
        count = changed.get("max_new_tokens", _DEFAULT_MAX_TOKENS)
        settings = replace(settings, max_tokens=_positive(count), shrink_to_fit=True)
    if changed.get("auto_max_new_tokens"):
        settings = replace(settings, max_tokens=None)
    if "truncation_length" in changed:
        settings = replace(settings, context_limit=_positive(changed["truncation_length"]))
    if "custom_stopping_strings" in changed:
        given = changed["custom_stopping_strings"]
        stops: Any = read_strings(given.lstrip(", ") if isinstance(given, str) else given)
        settings = replace(settings, stop=tuple(expect(stop, str) for stop in stops if stop))
    return replace(settings, add_bos=bool(changed.get("add_bos_token", settings.add_bos)))


def changed_chat(chat: Chat, changed: Mapping[str, Any]) -> Chat:
    system, past, current = ChatParts.of(chat)
    if "custom_system_message" in changed:
        text = expect(changed["custom_system_message"], str)
        system = [{"role": "system", "content": text}] * bool(text)
    if "history" in changed and (rows := changed["history"]["internal"]) != history_of(past)["internal"]:
        messages = [pair for row in rows for pair in zip(("user", "assistant"), row[:2], strict=True)]
        past = [
            {"role": role, "content": text} for role, text in messages if expect(text, str) not in ("", GREETING_MARK)
        ]
    names: dict[str, Any] = {
        ours: expect(changed[theirs], str) for ours, theirs in _PERSONA_NAMES.items() if theirs in changed
    }
    thinking = {"enable_thinking": bool(changed["enable_thinking"])} if "enable_thinking" in changed else {}
    persona = chat.persona and replace(chat.persona, **names)
    return replace(chat, messages=[*system, *past, *current], persona=persona, variables={**chat.variables, **thinking})


def added_constraint(changed: Mapping[str, Any]) -> Constraint | None:
    source = expect(changed.get("grammar_string") or "", str)
    return Constraint(detect_kind(source), source) if source.strip() else None


def _positive(count: object) -> int:
    if not isinstance(count, int | float) or count < 1:
        raise HookError(f"It set a number of tokens to {count!r}, which must be 1 or more.")
    return int(count)
