"""An engine in the test's process whose model wants to write a given text, as a trained model writes its format."""

import re
from contextlib import aclosing, asynccontextmanager

import numpy as np

from loaders.registry import TRANSFORMERS
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat, ModelInfo, ReplySettings
from modules.contracts.loader import Capacity
from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.conversation.result import collect
from modules.engine.admission import Admission
from modules.engine.decode_loop import DecodeLoop
from modules.engine.messages import JobOutput
from modules.grammar.service import GrammarService
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor

END = "<|end_of_text|>"
_CONTEXT = 100_000
# As in real vocabularies, these run across the borders of tags and values.
_PIECES = [
    "\n\n",
    ">\n",
    "><",
    "</",
    '{"',
    '":',
    '",',
    '"}',
    "}}",
    '">',
    '="',
    ' "',
    "_call",
    "name",
    " to",
    ".\n",
    "')",
]


class RecitingLoader:
    device, warnings, chat_format = "cpu", (), ChatFormat()

    def __init__(self, special=(), visible=(), stops=()):
        special = list(dict.fromkeys([END, *special, *stops]))
        texts = [bytes([byte]) for byte in range(256)] + [text.encode() for text in dict.fromkeys([*_PIECES, *visible])]
        names = dict(enumerate(special, len(texts)))
        stop_ids = frozenset(token_id for token_id, name in names.items() if name in (END, *stops))
        self.vocabulary = Vocabulary(texts + [b""] * len(special), names, stop_ids, len(texts) + len(special))
        self.capacity = Capacity(_CONTEXT, 1, _CONTEXT, _CONTEXT)
        self._ids = {self.vocabulary.written(token_id): token_id for token_id in range(self.vocabulary.width)}
        tags = sorted((text.encode() for text in (*special, *visible)), key=len, reverse=True)
        any_tag = b"|".join(map(re.escape, tags))
        pieces = (b"".join(b"(?!%s)%s" % (any_tag, re.escape(bytes([b]))) for b in text.encode()) for text in _PIECES)
        self._token = re.compile(b"|".join([any_tag, *pieces, b"."]), re.DOTALL)
        self.tokens, self.num_prompt_tokens, self.wanted = [], 0, b""

    def tokenize(self, text):
        return [self._ids[piece] for piece in self._token.findall(text.encode())]

    def forward(self, batch):
        (item,) = batch
        self.tokens += item.tokens
        row = np.zeros((1, self.vocabulary.width), np.float32)
        row[0, [self._ids[piece] for piece in (END.encode(), b'"', b"}", b"]")]] = 4, 3, 2, 1
        written = self.vocabulary.write(self.tokens[self.num_prompt_tokens :])
        if self.wanted.startswith(written) and (rest := self.wanted[len(written) :]):
            row[0, rest[0]] = 20
            row[0, self._ids[self._token.match(rest)[0]]] = 30
        return [row[: item.num_logit_rows]]

    def rewind(self, slot, num_tokens):
        del self.tokens[num_tokens:]
        return len(self.tokens)


class RecitingEngine:
    """After a request, `prompt` and `written` are its texts, and `special_tokens` those of the reply."""

    def __init__(self, loader, chat_format):
        self._loader, self._admission = loader, Admission(loader)
        self.chat_format = chat_format
        self.prompt = self.written = ""
        self.special_tokens = []

    async def describe(self):
        return ModelInfo("reciting", "cpu", _CONTEXT, self.chat_format)

    async def tokenize(self, text, **_):
        return self._loader.tokenize(text)

    async def generate(self, request):
        messages, state = [], self._admission.admit(request)
        self.prompt, self._loader.num_prompt_tokens = request.prompt, state.usage.num_prompt_tokens
        self._loader.rewind(0, 0)
        loop = DecodeLoop(self._loader, TRANSFORMERS, messages.append)
        loop.add(0, state)
        while loop.has_work:
            loop.step()
        vocabulary, tokens = self._loader.vocabulary, state.tokens[state.usage.num_prompt_tokens :]
        self.written = vocabulary.write(tokens).decode(errors="replace")
        self.special_tokens = [vocabulary.special_tokens[i] for i in tokens if i in vocabulary.special_tokens]
        for message in messages:
            if isinstance(message, JobOutput):
                if isinstance(message.output, GramaryeError):
                    raise message.output
                yield message.output

    async def recite(self, generator, text, chat, constraint=None, **settings):
        async def get_engine():
            return self

        self._loader.wanted = text.encode()
        settings = ReplySettings(SamplingParams(temperature=0), **{"max_tokens": 2000} | settings)
        return await collect(generator.generate(get_engine, chat, settings, constraint))


@asynccontextmanager
async def open_generator():
    async with aclosing(GrammarService()) as grammars, aclosing(Generator(grammars, Monitor(512))) as generator:
        yield generator
