"""Gives the model only those passages of long attachments that best fit the question. It needs an embedding model."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.extensions import ChatFile, ChatMessage, Context, Setting
from modules.contracts.generation import Engine

params: dict[str, Any] = {"display_name": "Document search", "passages": 4, "passage_characters": 600}
SETTINGS = {
    "passages": Setting("Passages in the prompt", "A file that is no longer than these goes in whole.", limits=(1, 50)),
    "passage_characters": Setting("Characters in a passage", limits=(200, 4000)),
}

MAX_CHARACTERS = 5_000_000  # Of a chat's long files together.
_QUESTION_CHARACTERS = 1000
_NO_EMBEDDER = (
    "Long files went into the prompt whole, since no embedding model is loaded. Load one beside the language model, "
    "such as sentence-transformers/all-MiniLM-L6-v2, in the Models tab or with --embedding-model."
)
_BREAKS = ("\n\n", ". ", "\n", "。", " ")  # Where to split, the best first.
GAP = "\n[…]\n"
_MAX_BYTES_PER_USER = 64 * 2**20
_MAX_USERS = 8
_BATCH_TEXTS = 64  # Finished batches stay cached when a reply is stopped.


class TextSpan(NamedTuple):
    start: int
    end: int


class VectorCache:
    """Each user's embeddings, in memory. They are not shared, or timing would reveal what others have attached."""

    def __init__(self) -> None:
        self._users: LRUCache[str, LRUCache[bytes, Any]] = LRUCache(_MAX_USERS)

    async def embed(self, user: str, model: str, engine: Engine, texts: Sequence[str]) -> Any:
        """A matrix with one row for each text."""
        kept = self._users.setdefault(user, LRUCache(_MAX_BYTES_PER_USER, lambda vectors: vectors.nbytes))
        blocks = []
        for start in range(0, len(texts), _BATCH_TEXTS):
            batch = texts[start : start + _BATCH_TEXTS]
            key = hashlib.sha256(repr((model, batch)).encode()).digest()
            if (vectors := kept.get(key)) is None:
                vectors = kept[key] = await embed_any(engine, batch)
            blocks.append(vectors)
        return np.concatenate(blocks)


@asynccontextmanager
async def lifespan() -> AsyncIterator[VectorCache]:
    yield VectorCache()


async def prepare_chat(messages: list[ChatMessage], context: Context) -> Sequence[ChatMessage]:
    """The passages go with the latest question, which stays in the prompt when older turns no longer fit."""
    files = list(dict.fromkeys(file for message in messages for file in message.files if _is_long(file)))
    user_turns = [index for index, message in enumerate(messages) if message.role == "user"]
    if not (files and user_turns) or (found := await _search(files, messages[user_turns[-1]].content, context)) is None:
        return messages
    prepared = [replace(m, files=tuple(file for file in m.files if not _is_long(file))) for m in messages]
    prepared[user_turns[-1]] = replace(prepared[user_turns[-1]], files=(*prepared[user_turns[-1]].files, *found))
    return prepared


def _is_long(file: ChatFile) -> bool:
    return len(file.text.strip()) > int(params["passages"] * params["passage_characters"])


async def _search(files: Sequence[ChatFile], question: str, context: Context) -> list[ChatFile] | None:
    if sum(len(file.text) for file in files) > MAX_CHARACTERS:
        message = f"The files in a chat may have {MAX_CHARACTERS:,} characters together. Begin a new chat with fewer."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    try:
        model, engine = await context.embedder()
    except GramaryeError as error:
        if error.code is not ErrorCode.MODEL_UNLOADED:
            raise
        context.warn(_NO_EMBEDDER)
        return None
    cache: VectorCache = context.resource
    passages: list[tuple[ChatFile, TextSpan]] = []
    blocks = []
    for file in files:
        spans = await asyncio.to_thread(split_passages, file.text, params["passage_characters"])
        passages += [(file, span) for span in spans]
        blocks.append(await cache.embed(context.user, model, engine, [file.text[start:end] for start, end in spans]))
    if question := question.strip()[-_QUESTION_CHARACTERS:]:
        order = np.argsort(-(np.concatenate(blocks) @ (await embed_any(engine, [question]))[0]))
    else:
        order = np.argsort([span.start for _, span in passages])
    best = [passages[index] for index in order[: params["passages"]]]
    chosen = {file: [span for source, span in best if source is file] for file in files}
    names = ", ".join(file.name for file, spans in chosen.items() if spans)
    context.warn(f"The model saw {len(best)} of {len(passages):,} passages of the long files, from {names}.")
    return [ChatFile(file.name, join_passages(file.text, spans)) for file, spans in chosen.items() if spans]


def split_passages(text: str, size: int) -> list[TextSpan]:
    """The passages overlap a little."""
    spans, start = [], 0
    while start < len(text):
        end = len(text) if start + size >= len(text) else _last_break(text, start + size // 2, start + size)
        if text[start:end].strip():
            spans.append(TextSpan(start, end))
        # Inside a paragraph, the next passage repeats the last sentence, which it may refer to.
        is_whole = end == len(text) or text.endswith("\n\n", 0, end)
        start = end if is_whole else _last_break(text, end - size // 4, end - 1, otherwise=end)
    return spans


def join_passages(text: str, spans: Iterable[TextSpan]) -> str:
    """Keeps the text's order, and marks where something is left out."""
    merged: list[TextSpan] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            merged[-1] = TextSpan(merged[-1].start, span.end)
        else:
            merged.append(span)
    return GAP.join(text[start:end].strip() for start, end in merged)


def _last_break(text: str, low: int, high: int, otherwise: int | None = None) -> int:
    ends = (index + len(mark) for mark in _BREAKS if (index := text.rfind(mark, low, high)) >= 0)
    return next(ends, otherwise or high)


async def embed_any(engine: Engine, texts: Sequence[str]) -> Any:
    """A text with more tokens than the model takes gets the mean of its halves' vectors."""
    try:
        return (await engine.embed(texts)).vectors
    except GramaryeError as error:
        if error.code is not ErrorCode.CONTEXT_LENGTH_EXCEEDED or max(map(len, texts)) < 2:
            raise
    if len(texts) > 1:
        return np.concatenate([await embed_any(engine, part) for part in _halves(texts)])
    total = (await embed_any(engine, _halves(texts[0]))).sum(axis=0, keepdims=True)
    return total / np.linalg.norm(total).clip(1e-12)


def _halves(whole: Sequence[Any]) -> list[Any]:
    return [whole[: len(whole) // 2], whole[len(whole) // 2 :]]
