"""Decodes a chat request's pictures, and replaces each with its text marker, or with a note that it was left out."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple

from modules.api.bodies import ChatBody, WireMessage
from modules.api.content import SentPicture
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ModelInfo, no_vision_error
from modules.contracts.pictures import Picture
from modules.conversation.chat import Chat
from modules.conversation.pictures import MAX_PICTURES
from modules.serving.generator import Generator
from modules.store.paths import UserData

_MAX_WARNINGS = 5
_NO_VISION = "This model cannot see pictures."
_TOO_MANY = f"Only the latest {MAX_PICTURES} pictures are shown."


class ReadChat(NamedTuple):
    chat: Chat
    warnings: list[str]


class _Placed(NamedTuple):
    picture: SentPicture
    is_from_tool: bool
    is_answered: bool  # A reply of the assistant follows it.


def has_pictures(body: ChatBody) -> bool:
    return any(not isinstance(message.content, str) for message in body.messages)


async def read_chat(body: ChatBody, data: UserData, info: ModelInfo, generator: Generator, user: str) -> ReadChat:
    """A tool's unusable picture becomes a note. For a model without vision, so does a picture in an earlier turn.

    An error would end an agent's session for good, since the agent resends the same messages with every later request.
    """
    placed = list(_placed_pictures(body.messages))
    if info.sees:
        outcomes = await _read_all(placed, generator, user)
    else:
        if asked := next((each for each in placed if not (each.is_from_tool or each.is_answered)), None):
            refusal = no_vision_error(info.why_blind)
            raise GramaryeError(refusal.code, refusal.message, asked.picture.param)
        outcomes = [_NO_VISION] * len(placed)
    texts = (each.mark if isinstance(each, Picture) else f"[A picture was left out here. {each}]" for each in outcomes)
    messages = [_with_texts(message, texts) for message in body.messages]
    chat = body.model_copy(update={"messages": messages}).chat(data)
    pictures = {each.digest: each for each in outcomes if isinstance(each, Picture)}
    causes = list(dict.fromkeys(each for each in reversed(outcomes) if isinstance(each, str)))[:_MAX_WARNINGS]
    warnings = [f"A picture was left out, and the model was told so. {cause}" for cause in causes]
    return ReadChat(replace(chat, pictures=list(pictures.values())), warnings)


def _placed_pictures(messages: Sequence[WireMessage]) -> Iterator[_Placed]:
    # A final assistant message is a prefill to continue, and not a past reply.
    last_reply = max((index for index, each in enumerate(messages[:-1]) if each.role == "assistant"), default=-1)
    follows_tool = False
    for index, message in enumerate(messages):
        # OpenAI takes no pictures in a tool's message, so agents put them in a message of the user after it.
        follows_tool = message.role == "tool" or (follows_tool and message.role != "assistant")
        for part in () if isinstance(message.content, str) else message.content:
            if isinstance(part, SentPicture):
                if message.role not in ("user", "tool"):
                    text = f"A picture is in a message of the {message.role}. Put it in the user's, or a tool's result."
                    raise GramaryeError(ErrorCode.UNSUPPORTED, text, part.param)
                yield _Placed(part, follows_tool, index < last_reply)


async def _read_all(placed: Sequence[_Placed], generator: Generator, user: str) -> list[Picture | str]:
    """Each picture, or why it is left out."""
    if (count := sum(not each.is_from_tool for each in placed)) > MAX_PICTURES:
        message = f"A request may have at most {MAX_PICTURES} pictures, and this one has {count:,}. Send fewer."
        raise GramaryeError(ErrorCode.TOO_LARGE, message, placed[0].picture.param)
    outcomes: list[Picture | str] = []
    num_surplus = len(placed) - MAX_PICTURES
    for number, (sent, is_from_tool, _) in enumerate(placed, 1):
        if is_from_tool and num_surplus > 0:
            num_surplus -= 1
            outcomes.append(_TOO_MANY)
            continue
        name = f"Picture {number}"
        try:
            outcomes.append(await generator.read_picture(await asyncio.to_thread(sent.data, name), name, user))
        except GramaryeError as error:
            if not is_from_tool or error.code.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise GramaryeError(error.code, error.message, sent.param) from error
            outcomes.append(error.message)
    return outcomes


def _with_texts(message: WireMessage, texts: Iterator[str]) -> WireMessage:
    if isinstance(message.content, str):
        return message
    content = "".join(part if isinstance(part, str) else next(texts) for part in message.content)
    return message.model_copy(update={"content": content})
