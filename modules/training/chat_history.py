"""Turns a chat of the Chat tab into a sample, in which only the replies that ended well are learnt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from modules.contracts.generation import ChatFormat
from modules.conversation.chat import Chat, Message
from modules.conversation.history import merged_by_role
from modules.conversation.participants import Participants, past_messages
from modules.conversation.prompt import render_prompt
from modules.store.character import Character
from modules.store.chat_export import ChatDocument
from modules.store.chat_records import MessageBody
from modules.training.samples import Sample

_UNFINISHED = "A reply that failed, was stopped or was cut short is read, but not learnt"
_CALLS = "Tool calls are read, but not learnt, since a chat does not save which tools were offered"
PICTURES_NOTE = "A chat is learnt only up to its first picture, since training reads only text"
_CHARACTER = "A chat with a character is learnt in the model's own template, with the character as its system prompt"


def chat_sample(place: str, participants: Participants, history: Sequence[MessageBody]) -> tuple[Sample, list[str]]:
    """Also returns notes on what is not learnt."""
    # A reply to a picture that is not there would teach the model to make things up.
    has_pictures, history = any(body.pictures for body in history), list(takewhile(lambda b: not b.pictures, history))
    chat = participants.chat(history, None, {})
    num_shown = sum(message["role"] != "system" for message in chat.messages)  # A greeting may have been dropped.
    messages = [message for body in history for message in _weighted(body)]
    system = _system_prompt(chat)
    messages = [{"role": "system", "content": system}] * bool(system) + messages[len(messages) - num_shown :]
    findings = {
        _UNFINISHED: not all(map(_ended_well, history)),
        _CALLS: any(body.steps for body in history),
        PICTURES_NOTE: has_pictures,
        _CHARACTER: participants.character is not None,
    }
    return Sample(place, merged_by_role(messages), []), [note for note, is_found in findings.items() if is_found]


def exported_sample(place: str, document: ChatDocument) -> tuple[Sample, list[str]]:
    """The file has every version of each message, but of a character only the name."""
    history, parent, setup = [], None, document.setup
    for index, node in enumerate(document.messages):
        if node.parent == parent and node.is_chosen:
            history.append(node.body)
            parent = index
    character = Character(setup.character) if setup.character and setup.mode != "instruct" else None
    return chat_sample(place, Participants(setup, character), history)


def _weighted(body: MessageBody) -> list[Message]:
    messages = past_messages(body)
    if body.role == "user":
        return messages
    unlearnt = [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]
    if not (body.content and _ended_well(body)):
        return unlearnt
    # The thoughts of all rounds of calls are saved as one text, so they cannot be given to the last.
    thought = {"reasoning_content": body.reasoning.strip()} if body.reasoning.strip() and not body.steps else {}
    return [*unlearnt[:-1], {**messages[-1], **thought}]


def _ended_well(body: MessageBody) -> bool:
    """A message that the user wrote or edited has no facts."""
    if (facts := body.facts) is None:
        return True
    return facts.state == "finished" and not (
        facts.reached_limit or facts.was_steered or facts.constraint == "incomplete"
    )


def _system_prompt(chat: Chat) -> str:
    system = [message for message in chat.messages if message["role"] == "system"]
    if chat.persona is None:
        return str(system[0]["content"]) if system else ""
    # A transcript without turns. The lorebook is left out, since its entries change with each turn.
    persona = replace(chat.persona, command=None, lorebook=None)
    return render_prompt(ChatFormat(), Chat(system, persona=persona)).text.removesuffix(f"{persona.bot_name}:").strip()
