"""Gives the model only those passages of long attachments that best fit the question. It needs an embedding model."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from extensions.document_search.passages import TextSpan, cut, join
from extensions.document_search.vectors import VectorCache, embed_any
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.extensions import ChatFile, ChatMessage, Context, Setting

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


@asynccontextmanager
async def lifespan() -> AsyncIterator[VectorCache]:
    yield VectorCache()


async def prepare_chat(messages: list[ChatMessage], context: Context) -> Sequence[ChatMessage]:
    """The passages go with the latest question, which stays in the prompt when older turns no longer fit."""
    files = list(dict.fromkeys(file for message in messages for file in message.files if _is_long(file)))
    asked = [index for index, message in enumerate(messages) if message.role == "user"]
    if not (files and asked) or (found := await _search(files, messages[asked[-1]].content, context)) is None:
        return messages
    prepared = [replace(m, files=tuple(file for file in m.files if not _is_long(file))) for m in messages]
    prepared[asked[-1]] = replace(prepared[asked[-1]], files=(*prepared[asked[-1]].files, *found))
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
        spans = await asyncio.to_thread(cut, file.text, params["passage_characters"])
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
    return [ChatFile(file.name, join(file.text, spans)) for file, spans in chosen.items() if spans]
