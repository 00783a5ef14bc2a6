"""Puts a schema's description into a chat, unless the messages already hold the schema."""

import json
from dataclasses import replace

from modules.contracts.constraints import SchemaDescription
from modules.conversation.chat import Chat

# How a property is named in JSON, Python, YAML, TypeScript or a list, and not by chance in a sentence.
_AS_KEY = ('"{}"', "'{}'", "`{}`", '"{}\\"', "{}:", "{}?:", "{} (")


def with_schema(chat: Chat, schema: SchemaDescription) -> Chat:
    """The text goes before the user's, so that requests with the same schema share a prefix in the cache.

    It makes no system message of its own, since not every template takes one.
    """
    messages = list(chat.messages)
    if _holds("\n".join(m["content"] for m in messages if m["role"] in ("system", "user")), schema):
        return chat
    role = messages[0]["role"] if messages else None
    if role == "system":
        messages[0] = {**messages[0], "content": f"{messages[0]['content']}\n\n{schema.text}".lstrip()}
    elif role == "user" and not chat.persona:
        messages[0] = {**messages[0], "content": f"{schema.text}\n\n{messages[0]['content']}"}
    else:  # In a transcript, it is nobody's speech.
        messages.insert(0, {"role": "system" if chat.persona else "user", "content": schema.text})
    return replace(chat, messages=messages)


def _holds(text: str, schema: SchemaDescription) -> bool:
    return all(
        any(form.format(spelling) in text for form in _AS_KEY for spelling in _spellings(name)) for name in schema.names
    ) and all(any(spelling in text for spelling in _spellings(clue)) for clue in schema.clues)


def _spellings(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1]}
