"""Two peers on llama-cpp-python: its own schema support, and the least that a decode loop can do."""

from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from benchmarks.contender import Settings, Stopwatch, cpu_features
from benchmarks.figures import TimedReply
from benchmarks.peers import serve
from benchmarks.workloads import Prompt
from modules.isolation.channel import Channel


class _Llama(llama_cpp.Llama):
    def __init__(self, settings: Settings) -> None:
        super().__init__(
            str(settings.gguf),
            n_ctx=settings.context_length,
            n_threads=settings.num_threads,
            n_threads_batch=settings.num_threads,
            flash_attn=True,  # As llama.cpp itself chooses on a CPU.
            verbose=False,
        )
        name = f"llama-cpp-python {llama_cpp.__version__}, which Gramarye runs on too"
        self.builds = {name: cpu_features(llama_cpp.llama_print_system_info().decode())}
        self.num_passes = 0
        eos, bos = (self.detokenize([token], special=True).decode() for token in (self.token_eos(), self.token_bos()))
        self._template = Jinja2ChatFormatter(self.metadata["tokenizer.chat_template"], eos, bos)

    def _prompt_tokens(self, prompt: Prompt) -> list[int]:
        messages: Any = prompt.messages
        return self.tokenize(self._template(messages=messages).prompt.encode(), add_bos=False, special=True)


class _SchemaSupport(_Llama):
    def eval(self, tokens: Sequence[int]) -> None:
        self.num_passes += 1
        super().eval(tokens)

    def answer(self, prompt: Prompt) -> TimedReply:
        num_prompt_tokens, passes_before = len(self._prompt_tokens(prompt)), self.num_passes
        messages: Any = prompt.messages
        stopwatch = Stopwatch(prompt)
        chunks: Any = self.create_chat_completion(
            messages,
            response_format={"type": "json_object", "schema": prompt.schema},
            temperature=0,
            max_tokens=prompt.max_tokens,
            stream=True,
        )
        for chunk in chunks:
            stopwatch.note(chunk["choices"][0]["delta"].get("content"))
        # Its streams carry no usage, but each pass draws one token.
        return stopwatch.stop(num_prompt_tokens, self.num_passes - passes_before)


class _BareLoop(_Llama):
    def answer(self, prompt: Prompt) -> TimedReply:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.ctx), False)
        prompt_tokens = self._prompt_tokens(prompt)
        stopwatch = Stopwatch(prompt)
        written = [self._step(prompt_tokens)]
        stopwatch.note(self.detokenize(written, special=True).decode(errors="replace"))
        while len(written) < prompt.max_tokens:
            written.append(self._step(written[-1:]))
        stopwatch.note(self.detokenize(written[1:], special=True).decode(errors="replace"))
        return stopwatch.stop(len(prompt_tokens), len(written))

    def _step(self, tokens: list[int]) -> int:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self.ctx, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        self.num_passes += 1
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.ctx, -1), (self.n_vocab(),)).argmax())


def schema_support(channel: Channel) -> None:
    serve(channel, _SchemaSupport)


def bare_loop(channel: Channel) -> None:
    serve(channel, _BareLoop)
