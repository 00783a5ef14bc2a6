"""Fits a row into the model's context, with fewer examples or by cutting its text into overlapping parts."""

import asyncio
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ReplySettings
from modules.conversation.chat import Chat
from modules.extraction.prompts import PromptBuilder
from modules.extraction.record_schema import referenced
from modules.grammar.readers.json_text import read_schema
from modules.serving.generator import Generator
from modules.serving.token_counts import count_tokens

MAX_PARTS = 2000
_MIN_PART_TOKENS = 64
_OVERLAP_SHARE = 0.15
_MAX_OVERLAP_CHARACTERS = 1500
_TAG_TOKENS = 24  # More than a chat template writes around one message.
_USUAL_CHARACTERS_PER_TOKEN = 4
_MAX_CHARACTERS_PER_TOKEN = 16  # A text that is too long even at this ratio is not tokenized.
# Places to cut, best first: a paragraph, a sentence at the end of a line, a line, a sentence, a clause and a word.
_BORDERS = [
    re.compile(border)
    for border in (r"\n[ \t\r]*\n", r"[.!?。！？]\r?\n", r"\n", r"[.!?][\"'”’)]? |[。！？]", r"[,;:] |[，、；]", r"\s")
]

_DEMANDS = ("required", "dependentRequired", "dependencies", "minProperties", "minItems", "contains", "minContains")


@dataclass(frozen=True)
class Part:
    """A stretch of one of a row's cells."""

    column: str
    start: int
    end: int
    beside: Mapping[str, str]  # The prompt's other cells. Short ones are in every part, and long ones are empty.

    def cells(self, sources: Mapping[str, str]) -> dict[str, str]:
        return {**self.beside, self.column: sources[self.column][self.start : self.end]}


class ContextFitter:
    """Counts with the model's own tokenizer and chat template. `reply_tokens` is the room to leave for the reply."""

    def __init__(
        self, prompts: PromptBuilder, settings: ReplySettings, generator: Generator, engine: Engine, probe: Chat
    ) -> None:
        self._prompts, self._settings, self._probe = prompts, settings, probe
        self._generator, self._engine = generator, engine
        self._lock = asyncio.Lock()
        self.context_length = self._frame_tokens = self._schema_tokens = 0

    async def reply_budgets(self) -> list[int]:
        """The tokens to reserve for the reply: the usual number, then more if that cuts it off. Call this first."""
        async with self._lock:
            if not self.context_length:
                shown = await self._generator.render(
                    self._engine, self._probe, self._settings, self._prompts.constraint
                )
                self._frame_tokens = await self._count(self._probe)
                self._schema_tokens = await count_tokens(self._engine, shown.text) - self._frame_tokens
                self.context_length = (await self._engine.describe()).context_length
        # With less room than twice the schema's description, the generator would leave that out.
        rooms = (max(self.context_length // share, 2 * self._schema_tokens) for share in (4, 2))
        return list(dict.fromkeys(min(room, self._settings.max_tokens or room) for room in rooms))

    async def fits(self, chat: Chat, reply_tokens: int) -> bool:
        room = self._room(reply_tokens)
        texts = [str(message["content"]) for message in chat.messages]
        if sum(map(len, texts)) > room * _MAX_CHARACTERS_PER_TOKEN:
            return False
        # A token has at least one byte, so most rows need no counting.
        most = self._frame_tokens + sum(len(text.encode(errors="replace")) + _TAG_TOKENS for text in texts)
        return most <= room or await self._count(chat) <= room

    async def with_fitting_examples(self, chat: Chat, reply_tokens: int) -> Chat:
        """Drops examples from the front, since the last are most like the row. The result may still be too long."""
        if await self.fits(chat, reply_tokens):
            return chat
        low, high = 0, num_examples(chat) - 1
        while low < high:
            middle = (low + high + 1) // 2
            is_fitting = await self.fits(_with_examples(chat, middle), reply_tokens)
            low, high = (middle, high) if is_fitting else (low, middle - 1)
        return _with_examples(chat, low)

    async def parts(self, chat: Chat, sources: Mapping[str, str], reply_tokens: int) -> list[Part]:
        """Splits the row into parts. Returns none if the row fits whole, or if splitting would not make room."""
        if await self.fits(chat, reply_tokens):
            return []
        bare = await self._count(_with_question(_with_examples(chat, 0), "."))
        room = self._room(reply_tokens) - bare - _TAG_TOKENS
        # The examples keep up to half of the room, however long the text is.
        budget = room - min(await self._count(_with_question(chat, ".")) - bare, room // 2)
        if budget < _MIN_PART_TOKENS or await self._question_tokens(sources, budget) <= budget:
            return []
        beside, parts = dict(sources), list[Part]()
        for column in sorted(sources, key=lambda column: -len(sources[column])):
            beside[column] = ""
            if (fixed := await self._question_tokens(beside | {column: "."}, budget)) <= budget // 2:
                break
        if budget - fixed < _MIN_PART_TOKENS // 2:
            return []
        for column in (column for column in sources if sources[column] != beside[column]):
            await self._cut(Part(column, 0, 0, beside), sources, budget, fixed, parts)
        return parts

    async def _cut(self, part: Part, sources: Mapping[str, str], budget: int, fixed: int, parts: list[Part]) -> None:
        """Appends the parts of a cell. A question may have `budget` tokens, and `fixed` of them surround the cell."""
        text, length = sources[part.column], (budget - fixed) * _USUAL_CHARACTERS_PER_TOKEN
        while True:
            part = replace(part, end=_end_of_part(text, part.start, length))
            num_tokens = await self._question_tokens(part.cells(sources), budget)
            per_token = min((part.end - part.start) / max(1, num_tokens - fixed), _MAX_CHARACTERS_PER_TOKEN // 2)
            length = max(1, int(0.97 * per_token * (budget - fixed)))
            if num_tokens > budget and part.end > part.start + 1:
                continue
            parts += [part] * bool(text[part.start : part.end].strip())
            if len(parts) > MAX_PARTS:
                message = f"Its text would need more than {MAX_PARTS:,} parts. Split it, or raise --ctx-size."
                raise GramaryeError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)
            if part.end == len(text):
                return
            part = replace(part, start=_start_of_next(text, part.start, part.end))

    def _room(self, reply_tokens: int) -> int:
        return self.context_length - reply_tokens - self._schema_tokens

    async def _count(self, chat: Chat) -> int:
        rendered = await self._generator.render(self._engine, chat, self._settings, None)
        return await count_tokens(self._engine, rendered.text)

    async def _question_tokens(self, cells: Mapping[str, Any], budget: int) -> int:
        if not any(self._prompts.template.texts(cells).values()):
            return 0
        question = self._prompts.template.fill(cells)
        if len(question) > budget * _MAX_CHARACTERS_PER_TOKEN:
            return len(question)
        return await count_tokens(self._engine, question)


def num_examples(chat: Chat) -> int:
    return sum(message["role"] == "assistant" for message in chat.messages)


def _with_examples(chat: Chat, count: int) -> Chat:
    system = [message for message in chat.messages if message["role"] == "system"]
    return replace(chat, messages=[*system, *chat.messages[-1 - 2 * count :]])


def _with_question(chat: Chat, question: str) -> Chat:
    return replace(chat, messages=[*chat.messages[:-1], {"role": "user", "content": question}])


def _end_of_part(text: str, start: int, length: int) -> int:
    """Where to cut: the last border of the best kind in the part's final third."""
    if (end := start + length) >= len(text):
        return len(text)
    return next((found[-1] for found in _borders(text, end - length // 3, end)), end)


def _start_of_next(text: str, start: int, end: int) -> int:
    """Where the next part starts: the first border of the best kind that gives at least half the usual overlap."""
    overlap = min(int((end - start) * _OVERLAP_SHARE), _MAX_OVERLAP_CHARACTERS)
    return next((found[0] for found in _borders(text, end - overlap * 3 // 2, end - overlap // 2)), end - overlap)


def _borders(text: str, start: int, end: int) -> Iterator[list[int]]:
    return filter(None, ([match.end() for match in border.finditer(text, start, end)] for border in _BORDERS))


def part_schema(source: str) -> str:
    """The schema for one part of a long text.

    It demands no field and no item, so that the model need not make up what the part does not mention.
    An item of a list keeps its required fields, since the overlap lets some part see all of it.
    """
    root = read_schema(source)
    copies: dict[str, Any] = {}  # Relaxed copies of definitions, since list items may need the originals.
    names: dict[str, str] = {}

    def relaxed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        changed = {key: part for key, part in schema.items() if key not in _DEMANDS}
        changed |= {key: relaxed(schema[key]) for key in ("then", "else") if key in schema}
        changed |= {key: list(map(relaxed, schema[key])) for key in ("allOf", "anyOf", "oneOf") if key in schema}
        if "oneOf" in changed and "anyOf" not in changed:  # An answer that lacks fields can fit several options.
            changed["anyOf"] = changed.pop("oneOf")
        if isinstance(properties := schema.get("properties"), dict):
            changed["properties"] = {key: relaxed(inner) for key, inner in properties.items()}
        if isinstance(target := referenced(schema, root), dict):
            if schema["$ref"] not in names:
                name = names[schema["$ref"]] = f"in-a-part-{len(names)}"
                copies[name] = relaxed({k: v for k, v in target.items() if k not in ("$id", "$anchor", "$defs")})
            changed["$ref"] = f"#/$defs/{names[schema['$ref']]}"
        return changed

    changed = relaxed(root)
    return json.dumps(changed | {"$defs": changed.get("$defs", {}) | copies} if copies else changed, ensure_ascii=False)
