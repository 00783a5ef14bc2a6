"""The search's logic. tests/webui/test_bundled_extensions.py runs it with a real embedding model."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from extensions.document_search import script
from extensions.document_search.script import GAP, VectorCache, embed_any, join_passages, prepare_chat, split_passages
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.extensions import ChatFile, ChatMessage, Context
from modules.contracts.generation import Embeddings

LONG = ChatFile("long.txt", "\n\n".join(["a " * 200] * 20 + ["z " * 200] + ["a " * 200] * 20))
SHORT = ChatFile("short.txt", "a")


class Embedder:
    """It tells a from z."""

    def __init__(self, max_characters=1000):
        self.num_texts, self.max_characters = 0, max_characters

    async def embed(self, texts):
        if max(map(len, texts)) > self.max_characters:
            raise GramaryeError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, "Too long.")
        self.num_texts += len(texts)
        return Embeddings(np.array([[0, 1] if "z" in text else [1, 0] for text in texts], dtype=np.float32), 0)


def context_for(user, cache, embedder, warnings):
    async def find():
        if embedder is None:
            raise GramaryeError(ErrorCode.MODEL_UNLOADED, "None.")
        return "letters", embedder

    return Context(None, None, user, {}, None, find, warnings.append, cache)


@given(st.text("ab .\n。", max_size=300), st.integers(8, 40))
def test_passages_are_short_and_cover_the_text(text, size):
    spans = split_passages(text, size)
    assert all(0 < end - start <= size for start, end in spans)
    assert all(first.start < second.start for first, second in pairwise(spans))
    assert "".join(join_passages(text, spans).replace(GAP, "").split()) == "".join(text.split())


@pytest.mark.anyio
async def test_passages_go_with_the_question_and_each_user_embeds_a_file_once(monkeypatch):
    cache, embedder, warnings, counts = VectorCache(), Embedder(), [], []
    messages = [ChatMessage("user", "a", (LONG, SHORT)), ChatMessage("assistant", "a"), ChatMessage("user", "z?")]
    for user in ("ann", "ann", "bob"):
        first, _, last = await prepare_chat(messages, context_for(user, cache, embedder, warnings))
        counts.append(embedder.num_texts)
    [found] = last.files
    assert (first.files, found.text.count("z"), len(found.text) < 2400) == ((SHORT,), 200, True)
    assert (counts, "4 of 41 passages" in warnings[0]) == ([42, 43, 85], True)
    monkeypatch.setattr(script, "_MAX_BYTES_PER_USER", 8)
    for text in "aza":
        await cache.embed("cat", "letters", embedder, [text])
    assert embedder.num_texts == 88


@pytest.mark.anyio
async def test_with_no_embedding_model_it_says_what_to_load():
    warnings = []
    for file, count in ((SHORT, 0), (LONG, 1)):
        messages = [ChatMessage("user", "z?", (file,))]
        assert await prepare_chat(messages, context_for("ann", VectorCache(), None, warnings)) == messages
        assert len(warnings) == count
    assert "all-MiniLM-L6-v2" in warnings[0]


@pytest.mark.anyio
async def test_a_passage_with_too_many_tokens_is_embedded_in_halves():
    assert np.allclose(await embed_any(Embedder(2), ["a", "aazz"]), [[1, 0], [0.5**0.5] * 2])
