"""The peer on transformers: `generate`, with xgrammar's logits processor and its default whitespace."""

import json
from importlib.metadata import version
from typing import Any

import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

from benchmarks.contender import Settings, Stopwatch
from benchmarks.figures import TimedReply
from benchmarks.peers import serve
from benchmarks.workloads import Prompt
from modules.isolation.channel import Channel


class _Streamer(BaseStreamer):
    """`TextStreamer` would hold each word back until it ends."""

    def __init__(self, stopwatch: Stopwatch, tokenizer: Any) -> None:
        self._stopwatch = stopwatch
        self._tokenizer = tokenizer
        self._is_past_prompt = False
        self._ids: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        if self._is_past_prompt:
            self._ids += value.tolist()
            text = self._tokenizer.decode(self._ids, skip_special_tokens=True)
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # Or else the next token completes a character.
                self._stopwatch.note(text)
                self._ids = []
        self._is_past_prompt = True

    def end(self) -> None:
        self._stopwatch.note(self._tokenizer.decode(self._ids, skip_special_tokens=True))


class _Generate:
    def __init__(self, settings: Settings) -> None:
        torch.set_num_threads(settings.num_threads)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(settings.model)
        self._model: Any = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(self._tokenizer, vocab_size=self._model.config.vocab_size)
        self._compiler = xgrammar.GrammarCompiler(vocabulary)  # It keeps what it has compiled.
        libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "xgrammar"))
        self.builds = {libraries: torch.backends.cpu.get_cpu_capability()}
        self.num_passes = 0

    def answer(self, prompt: Prompt) -> TimedReply:
        stopwatch = Stopwatch(prompt)
        inputs = self._tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, return_tensors="pt")
        grammar = self._compiler.compile_json_schema(json.dumps(prompt.schema))
        output = self._model.generate(
            **inputs,
            max_new_tokens=prompt.max_tokens,
            do_sample=False,
            logits_processor=[xgrammar.contrib.hf.LogitsProcessor(grammar)],
            streamer=_Streamer(stopwatch, self._tokenizer),
        )
        num_prompt_tokens = inputs["input_ids"].shape[1]
        num_written = output.shape[1] - num_prompt_tokens
        self.num_passes += num_written
        return stopwatch.stop(num_prompt_tokens, num_written)


def generate(channel: Channel) -> None:
    serve(channel, _Generate)
