"""A loader for injecting faults. Its tokens are bytes, and the first line of each prompt is its script."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np

from modules.contracts.generation import ChatFormat
from modules.contracts.loader import Capacity, EmbeddingCapacity, LoaderSpec, PictureData, PictureLayout, PictureSpan
from modules.contracts.vocabulary import Vocabulary

EOS = 256
PICTURE = 257
PICTURE_TOKENS = 16
WIDTH = 260
SPEC = LoaderSpec(
    "scripted",
    "tests.support.scripted_loader:ScriptedLoader",
    frozenset({"scripted"}),
    ("numpy",),
    file_patterns=("*.scripted",),
)


def script(say="", **directions):
    """It writes `say` and stops, or repeats it if `loop`, or while the file `loop_while` exists.

    A pass takes `delay` seconds; `fault` strikes at `at`.

    A model written with `sees=True` takes pictures, each of PICTURE_TOKENS tokens, anywhere in the prompt. In `say`,
    `$sizes` becomes the sizes of those that it was given, as in "64x48,8x8", and `$digests` their digests.
    """
    return json.dumps({"say": say, **directions}) + "\n"


def write_scripted_model(folder, **config):
    """Also registers the loader for any process that has the folder on its path."""
    (folder / "scripted-1.dist-info").mkdir(parents=True)
    (folder / "scripted-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 1\n")
    (folder / "scripted-1.dist-info/entry_points.txt").write_text(f"[gramarye.loaders]\nscripted = {__name__}:SPEC\n")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.scripted").touch()
    return folder


class ScriptedLoader:
    device = "cpu"
    warnings = ()

    def __init__(self, path, settings):
        self.config = json.loads((path / "config.json").read_text())
        self.log = path / "passes.log"
        self.slots = [[] for _ in range(settings.num_slots)]
        self.is_poisoned = False
        self.sees, self.why_blind = self.config.get("sees", False), self.config.get("why_blind", "")
        context = settings.context_for(None)
        self.capacity = Capacity(context, settings.num_slots, self.config.get("batch_tokens", 512), context)
        pieces = [bytes([byte]) for byte in range(256)] + [b""] * (WIDTH - 256)
        self.vocabulary = Vocabulary(pieces, {EOS: "</s>"}, frozenset({EOS}), WIDTH)
        self.chat_format = ChatFormat(self.config.get("template", "{{ messages[-1].content | trim }}\n\n"))
        self.embedding_capacity = EmbeddingCapacity(2, context, 4096)
        self.strike(
            self.config.get("load_fault") or ("memory" if context > self.config.get("most_context", context) else None)
        )

    def forward(self, batch):
        self.strike("device_assert" if self.is_poisoned else self.config.get("forward_fault"))
        self.use_memory(sum(len(item.tokens) for item in batch), "most_batch_tokens")
        self.use_memory(sum(map(len, self.slots)) + sum(len(item.tokens) for item in batch), "most_cached_tokens")
        with self.log.open("a") as log:
            log.write(".")
        time.sleep(self.config.get("seconds_per_token", 0) * sum(len(item.tokens) for item in batch))
        for item in batch:
            tokens = list(item.tokens)
            for part in item.pictures:
                covered = range(max(0, part.offset), min(len(tokens), part.offset + part.span.num_tokens))
                assert len(covered) == part.span.num_tokens or not part.span.is_indivisible
                for index in covered:
                    tokens[index] = part.encoding if index == part.offset else PICTURE
            self.slots[item.slot] += tokens
        return [self.last_rows(self.slots[item.slot], item.num_logit_rows) for item in batch]

    def last_rows(self, tokens, num_rows):
        earlier = [self.logits(tokens[:-back]) for back in range(num_rows - 1, 0, -1)]
        return np.concatenate([*earlier, self.logits(tokens)])[:num_rows]

    def prepare_picture(self, picture):
        span = PictureSpan(0, PICTURE_TOKENS, PICTURE_TOKENS, self.config.get("indivisible", True))
        return PictureLayout([PICTURE] * PICTURE_TOKENS, [span]), PictureData(picture, len(picture.data))

    def encode_picture(self, picture):
        """Each picture that it encodes adds a line to encoded.log."""
        for _ in range(self.config.get("encoder_steps", 1)):
            self.strike(self.config.get("encoder_fault"))
            end = time.monotonic() + self.config.get("encoder_seconds", 0)
            while time.monotonic() < end:  # It uses the CPU, as an encoder does.
                pass
            yield
        with self.log.with_name("encoded.log").open("a") as log:
            log.write(f"{picture.digest}\n")
        return PictureData(picture, self.config.get("encoding_bytes", 1))

    def embedding_tokens(self, text):
        return self.tokenize(text)

    def embed(self, batch):
        self.use_memory(len(batch) * max(map(len, batch)), "most_batch_tokens")
        return np.array([[len(tokens), tokens[0]] for tokens in batch], dtype=np.float32)

    def use_memory(self, num_tokens, limit):
        self.strike("memory" if num_tokens > self.config.get(limit, num_tokens) else None)

    def logits(self, tokens):
        pictures = [token for token in tokens if not isinstance(token, int)] if self.sees else []
        text = bytes([token for token in tokens if isinstance(token, int) and token != PICTURE] if pictures else tokens)
        start = 0 if text.startswith(b"{") else max(0, text.find(b'{"say"'))  # After a schema's description.
        line, ended, written = text[start:].partition(b"\n")
        directions = json.loads(line) if ended and line.startswith(b"{") else {"say": ""}
        time.sleep(directions.get("delay", 0))
        row = np.zeros((1, WIDTH), dtype=np.float32)
        say = directions["say"].replace("$sizes", ",".join(f"{each.width}x{each.height}" for each in pictures))
        say = say.replace("$digests", ",".join(each.digest for each in pictures)).encode()
        is_looping = directions.get("loop") or os.path.exists(directions.get("loop_while", ""))
        position = len(written) % len(say) if is_looping else len(written)
        row[0, say[position] if position < len(say) else EOS] = 50
        for token_id, value in directions.get("logits", {}).items():
            row[0, int(token_id)] = float(value)
        if len(written) == directions.get("at", 0):
            self.strike(directions.get("fault"))
            if "clock" in directions:
                Path(directions["clock"]).write_text(str(time.time()))
        return row[: directions.get("rows")]

    def strike(self, fault):
        if fault == "abandon_child":
            self.log.with_name("child.pid").write_text(str(subprocess.Popen(["sleep", "200"]).pid))
            os.abort()
        if fault == "abort":
            os.write(2, b"GGML_ASSERT(scripted) failed\n")
            os.abort()
        if fault == "hang":
            time.sleep(3600)
        if fault == "hold":  # Until the test removes this file.
            (held := self.log.with_name("held")).write_text(str(os.getpid()))
            while held.exists():
                time.sleep(0.02)
        if fault == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        if fault == "type_error":
            raise TypeError("forward() got an unexpected keyword argument 'seen_tokens'")
        if fault == "memory":
            raise MemoryError("cannot allocate 80 GiB")
        if fault == "device_assert":
            self.is_poisoned = True
            raise RuntimeError("CUDA error: device-side assert triggered")

    def rewind(self, slot, num_tokens):
        del self.slots[slot][num_tokens:]
        return len(self.slots[slot])

    def tokenize(self, text):
        self.strike("hang" if text == "hang" else None)
        return list(text.encode())

    def close(self):
        self.slots.clear()
