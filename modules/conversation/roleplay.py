"""Turns a character card into the parts of a prompt: its placeholders, its persona and its lorebook entries."""

import random
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import regex

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.pictures import without_marks
from modules.conversation.chat import Message, Persona
from modules.store.character import (
    DEFAULT_SCAN_DEPTH,
    DEFAULT_TOKEN_BUDGET,
    Character,
    Lorebook,
    LoreEntry,
    UserPersona,
)

_NAME = re.compile(r"\{\{ *(user|char) *\}\}|<(user|bot|char)>", re.IGNORECASE)
_HIDDEN = re.compile(r"\{\{(?:original|(?://|comment:|hidden_key:)[^{}]*)\}\}", re.IGNORECASE)
_CHOICE = re.compile(r"\{\{(random|pick) ?::?([^{}]*)\}\}", re.IGNORECASE)
_ROLL = re.compile(r"\{\{roll[: ] ?(?:1?d)?([1-9]\d{0,8})\}\}", re.IGNORECASE)

_DEFAULT_COMMAND = "Below is a conversation. Write the next message of <|character|>, and nothing else.\n\n<|prompt|>"
_DEFAULT_CHARACTER = Character("Assistant")
_EXAMPLE_START = re.compile("<start>", re.IGNORECASE)

_BYTES_PER_TOKEN = 4  # An estimate: the tokenizer is in another process.
_MAX_ROUNDS = 5
_MAX_SCANNED_CHARACTERS = 100_000  # A message may hold a whole book.
_MAX_PATTERN_SECONDS = 0.5
# SillyTavern sets use_regex on every entry, and marks the real patterns with slashes.
_PATTERN_KEY = re.compile(r"/(.+)/([dgimsuy]*)", re.DOTALL)
# Letters of scripts with spaces between words. Others have none, or attach particles as Korean and Arabic do.
_SPACED_LETTER = r"[\p{Latin}\p{Cyrillic}\p{Greek}\p{Armenian}\p{Georgian}\d]"
# Replaces \b in a card's pattern, to match JavaScript's, where a word also ends at a Chinese character.
_WORD_EDGE = rf"(?:\b|(?<={_SPACED_LETTER})(?!{_SPACED_LETTER})|(?<!{_SPACED_LETTER})(?={_SPACED_LETTER}))"
_PATTERN_PIECE = re.compile(r"\[(?>\\.|[^\]\\])*+\]|\\.", re.DOTALL)
_DECORATORS = re.compile(r"\A(?:\s*@@.*)+")


def fill_placeholders(text: str, user_name: str, bot_name: str) -> str:
    """Fills {{user}}, {{char}} and the other placeholders of Tavern cards. Unknown ones stay as they are."""
    text = fill_names(text, user_name, bot_name)
    text = _ROLL.sub(lambda match: str(random.randint(1, int(match[1]))), _HIDDEN.sub("", text))
    return _CHOICE.sub(_choose, text)


def fill_names(text: str, user_name: str, bot_name: str) -> str:
    return _NAME.sub(lambda match: user_name if (match[1] or match[2]).lower() == "user" else bot_name, text)


def _choose(match: re.Match[str]) -> str:
    options = match[2].split("::") if "::" in match[2] else re.split(r"(?<!\\),", match[2])
    chooser = random.Random(match[2] if match[1].lower() == "pick" else None)  # {{pick}} must not vary.
    return chooser.choice(options).replace("\\,", ",").strip()


def persona_for(
    character: Character | None, user: UserPersona | None, messages: Sequence[Message], is_instructed: bool
) -> Persona:
    """`is_instructed` means chat-instruct mode. No greeting is set, because the page stores it as a message."""
    character = character or _DEFAULT_CHARACTER
    return Persona(
        *_names(character, user),
        context=_context(character),
        user_bio=user.bio if user else "",
        command=_DEFAULT_COMMAND if is_instructed else None,
        instructions=character.system_prompt,
        examples=_examples(character.example_dialogue),
        reminder=character.post_history_instructions,
        lorebook=character.lorebook,
        recent_texts=_recent_texts(character, messages),
    )


def greetings(character: Character | None, user: UserPersona | None) -> list[str]:
    """The main greeting comes first."""
    character = character or _DEFAULT_CHARACTER
    texts = (character.greeting, *character.alternate_greetings)
    return [filled for text in texts if (filled := fill_placeholders(text, *_names(character, user)).strip())]


def _names(character: Character, user: UserPersona | None) -> tuple[str, str]:
    return (user.name if user else "") or character.user_name or "You", character.nickname or character.name


def _context(character: Character) -> str:
    parts = {
        "": character.description,
        "{{char}}'s personality: ": character.personality,
        "Scenario: ": character.scenario,
    }
    return "\n".join(label + text.strip() for label, text in parts.items() if text.strip())


def _examples(dialogue: str) -> str:
    """Labels the examples, or the model would take them for earlier messages."""
    examples = [f"Example conversation:\n{text.strip()}" for text in _EXAMPLE_START.split(dialogue) if text.strip()]
    return "\n\n".join([*examples, "The real conversation begins here."]) if examples else ""


def _recent_texts(character: Character, messages: Sequence[Message]) -> tuple[str, ...]:
    if character.lorebook is None:
        return ()
    depth = DEFAULT_SCAN_DEPTH if character.lorebook.scan_depth is None else character.lorebook.scan_depth
    texts = [without_marks(each["content"]) for each in messages if each["role"] != "system" and each["content"]]
    return tuple(texts[max(0, len(texts) - depth) :])


class Lore(NamedTuple):
    """What goes before and after the character's description."""

    before: str = ""
    after: str = ""


def select_lore(book: Lorebook | None, recent_texts: Sequence[str], user_name: str, bot_name: str) -> Lore:
    """Picks the entries whose keys occur in the latest messages. A key may be a regex, so call this in a sandbox."""
    if book is None:
        return Lore()
    inactive = [entry for entry in book.entries if _is_enabled(entry) and _content(entry)]
    active: list[LoreEntry] = []
    text = "\n".join(recent_texts)[-_MAX_SCANNED_CHARACTERS:]
    for _ in range(_MAX_ROUNDS if book.recursive_scanning else 1):
        matcher = _KeyMatcher(text, user_name, bot_name)
        results = [(entry, matcher.activates(entry)) for entry in inactive]
        found = [entry for entry, is_active in results if is_active]
        if not found:
            break
        inactive = [entry for entry, is_active in results if not (is_active or entry.setting("exclude_recursion"))]
        active += found
        text = "\n".join([text, *(_content(entry) for entry in found if not entry.setting("prevent_recursion"))])
    kept = sorted(_within_budget(active, book), key=lambda entry: entry.insertion_order)
    return Lore(*("\n".join(_content(e) for e in kept if e.comes_first == is_first) for is_first in (True, False)))


class _KeyMatcher:
    def __init__(self, text: str, user_name: str, bot_name: str) -> None:
        self._text = text
        self._normalized = _normalized(text)
        self._folded = self._normalized.casefold()
        self._names = (user_name, bot_name)

    def activates(self, entry: LoreEntry) -> bool:
        if entry.constant or "@@activate" in _decorators(entry):
            return True
        if not any(self._has_key(key, entry) for key in entry.keys):
            return False
        seen = [self._has_key(key, entry) for key in entry.secondary_keys if entry.selective and key.strip()]
        rules = {1: not all(seen), 2: not any(seen), 3: all(seen)}  # By SillyTavern's selectiveLogic.
        return not seen or rules.get(entry.setting("selectiveLogic"), any(seen))

    def _has_key(self, key: str, entry: LoreEntry) -> bool:
        key = fill_placeholders(key, *self._names).strip()
        if pattern := _PATTERN_KEY.fullmatch(key):
            return self._matches(pattern)
        key = _normalized(key)
        key, text = (key, self._normalized) if entry.is_case_sensitive else (key.casefold(), self._folded)
        if not key or key not in text:
            return False
        # "cat" is in "cats" and in "我的cat", but not in "education".
        start = f"(?<!{_SPACED_LETTER})" if regex.match(_SPACED_LETTER, key) else ""
        is_whole = entry.setting("match_whole_words") and regex.match(_SPACED_LETTER, key[-1])
        return regex.search(start + regex.escape(key) + (f"(?!{_SPACED_LETTER})" if is_whole else ""), text) is not None

    def _matches(self, key: re.Match[str]) -> bool:
        flags = "".join(flag for flag in "ims" if flag in key[2])
        source = _PATTERN_PIECE.sub(lambda piece: _WORD_EDGE if piece[0] == r"\b" else piece[0], key[1])
        try:
            pattern = regex.compile(f"(?{flags}){source}" if flags else source)
            return pattern.search(self._text, timeout=_MAX_PATTERN_SECONDS) is not None
        except regex.error:
            return False  # The card specification says that an invalid pattern never matches.
        except TimeoutError as error:
            message = f"The lorebook key {key[0][:100]} takes too long to match. Simplify it or switch its entry off."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "character") from error


def _normalized(text: str) -> str:
    """Normalizes full-width letters, composed accents and apostrophes, which differ between keyboards."""
    return unicodedata.normalize("NFKC", text).replace("\u2019", "'")


def _is_enabled(entry: LoreEntry) -> bool:
    has_no_chance = entry.setting("useProbability") and entry.extensions.get("probability") == 0
    decorators = _decorators(entry)
    return entry.enabled and not has_no_chance and ("@@dont_activate" not in decorators or "@@activate" in decorators)


def _decorators(entry: LoreEntry) -> list[str]:
    return found[0].split() if (found := _DECORATORS.match(entry.content)) else []


def _content(entry: LoreEntry) -> str:
    return _DECORATORS.sub("", entry.content).strip()


def _within_budget(entries: Sequence[LoreEntry], book: Lorebook) -> list[LoreEntry]:
    def rank(entry: LoreEntry) -> tuple[bool, float, float]:
        return (
            entry.constant,
            entry.insertion_order if entry.priority is None else entry.priority,
            entry.insertion_order,
        )

    room = (book.token_budget or DEFAULT_TOKEN_BUDGET) * _BYTES_PER_TOKEN
    kept = []
    for entry in sorted(entries, key=rank, reverse=True):
        if (size := len(_content(entry).encode())) <= room:
            room -= size
            kept.append(entry)
    return kept
