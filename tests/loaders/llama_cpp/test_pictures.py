"""Pictures on llama.cpp, against mtmd's own evaluation of the whole prompt in a context of its own."""

import ctypes
import functools
import io
import os
import random
import re
import threading
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp
from PIL import Image

from loaders import pausing
from loaders.llama_cpp import projector
from loaders.llama_cpp.model import GgufModel
from loaders.llama_cpp.picture_batch import PictureBatch
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem, LoadSettings, PicturePart
from modules.contracts.pictures import Picture, split_at_marks
from tests.support.back_ends import open_loader
from tests.support.families import write_family
from tests.support.family_ggufs import DELTA_NET, write_gguf
from tests.support.local_engine import LocalEngine, request
from tests.support.vision_ggufs import WIDTH, write_language_model, write_projector

NUM_SLOTS = 3
FAMILIES = {
    "tiles": ("llama", "idefics3"),
    "position_axes": ("qwen2vl", "qwen2vl_merger"),
    "recurrent_position_axes": ("qwen35", "qwen2vl_merger"),
    "two_way": ("gemma3", "gemma3"),
    "two_way_of_any_size": ("gemma3", "gemma4uv"),
}
TOLERANCE = 0.02  # For a float16 cache.


def noise(width, height, seed=0):
    """Coarse, so that pooling does not average it away."""
    output, colours = io.BytesIO(), Image.frombytes("RGB", (3, 3), random.Random(seed).randbytes(27))
    colours.resize((width, height)).save(output, "PNG")
    return Picture(output.getvalue(), width, height)


WIDE, OTHER_WIDE, STRIP, LARGE = noise(96, 56), noise(96, 56, seed=1), noise(8, 96), noise(216, 192)
PICTURES = (WIDE, OTHER_WIDE, STRIP, LARGE)


class Reference:
    def __init__(self, path, projector_path):
        self.model = GgufModel(path, LoadSettings(num_threads=1, device="cpu"))
        self.context = self.model.new_context(n_ctx=2048, n_batch=2048, n_ubatch=2048, n_outputs_max=1)
        params = mtmd_cpp.mtmd_context_params_default()
        params.n_threads, params.use_gpu = 1, False
        self.mtmd = mtmd_cpp.mtmd_init_from_file(os.fsencode(projector_path), self.model.pointer, params)

    def logits(self, prompt, reply=()):
        """After the prompt, and after each token of the reply."""
        parts = split_at_marks(prompt, PICTURES)
        pictures = [part for part in parts if isinstance(part, Picture)]
        text = b"".join(part.encode() if isinstance(part, str) else mtmd_cpp.mtmd_default_marker() for part in parts)
        bitmaps = (ctypes.c_void_p * len(pictures))(*map(self._bitmap, pictures))
        chunks, position = mtmd_cpp.mtmd_input_chunks_init(), llama_cpp.llama_pos()
        given = mtmd_cpp.mtmd_input_text(text, len(text), False, True)
        assert not mtmd_cpp.mtmd_tokenize(self.mtmd, chunks, given, bitmaps, len(bitmaps))
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        assert not mtmd_cpp.mtmd_helper_eval_chunks(self.mtmd, self.context, chunks, 0, 0, 2048, True, position)
        self.num_prompt_tokens = mtmd_cpp.mtmd_helper_get_n_tokens(chunks)
        mtmd_cpp.mtmd_input_chunks_free(chunks)
        for bitmap in bitmaps:
            mtmd_cpp.mtmd_bitmap_free(bitmap)
        rows = [self._last_row()]
        for at, token in enumerate(reply, position.value):
            tokens, positions = (llama_cpp.llama_token * 1)(token), (llama_cpp.llama_pos * 1)(at)
            self.model.decode(self.context, llama_cpp.llama_batch(1, tokens, None, positions))
            rows.append(self._last_row())
        return np.stack(rows)

    def close(self):
        mtmd_cpp.mtmd_free(self.mtmd)
        llama_cpp.llama_free(self.context)
        self.model.close()

    def _last_row(self):
        width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model.pointer))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (width,)).copy()

    @staticmethod
    def _bitmap(picture):
        pixels = bytearray(Image.open(io.BytesIO(picture.data)).tobytes())
        return mtmd_cpp.mtmd_bitmap_init(
            picture.width, picture.height, (ctypes.c_uint8 * len(pixels)).from_buffer(pixels)
        )


@pytest.fixture(scope="module")
def files_of(tmp_path_factory):
    @functools.cache
    def write(family):
        (architecture, kind), folder = FAMILIES[family], tmp_path_factory.mktemp(family)
        if architecture == "qwen35":
            sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "max_position_embeddings": 4096}
            path = write_gguf(
                write_family(folder / "model", "qwen3_5_text", initializer_range=0.15, **sizes | DELTA_NET)
            )
        else:
            path = write_language_model(folder / "model.gguf", architecture)
        return path, write_projector(folder / "mmproj.gguf", kind)

    return write


@pytest.fixture
def opened(files_of):
    def open_family(family):
        path, projector_path = files_of(family)
        settings = {"context_length": 4096, "num_slots": NUM_SLOTS, "num_threads": 1, "projector": projector_path}
        loader = stack.enter_context(closing(open_loader("llama.cpp", path, **settings)))
        assert (loader.sees, loader.why_blind) == (True, "")
        return loader, stack.enter_context(closing(Reference(path, projector_path)))

    with ExitStack() as stack:
        yield open_family


def finish(steps):
    """The generator's result, and how often it paused."""
    for num_pauses in range(10_000):
        try:
            next(steps)
        except StopIteration as end:
            return end.value.value, num_pauses
    raise AssertionError("it never ended")


def encoded(loader, picture):
    layout, prepared = loader.prepare_picture(picture)
    return layout, finish(loader.encode_picture(prepared.value))[0]


def asking(prompt, **options):
    return replace(request(prompt, max_tokens=6, ignore_eos=True, **options), pictures=PICTURES)


def assert_greedy(loader, reference, prompt, outcome):
    assert outcome.error is None
    logits = reference.logits(prompt, outcome.tokens[:-1])
    logits[:, [not piece for piece in loader.vocabulary.token_bytes]] = -np.inf  # Special tokens are not drawn.
    assert outcome.finished.usage.num_prompt_tokens == reference.num_prompt_tokens
    np.testing.assert_allclose(logits[range(6), outcome.tokens], logits.max(1), atol=TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_to_pictures_and_to_text_are_batched_and_reuse_only_the_same_picture(opened, family):
    loader, reference = opened(family)
    engine, start = LocalEngine(loader), "Look closely at this picture:</s>"
    prompts = [f"{start}{WIDE.mark}What?", "Only text " * 9, f"{LARGE.mark}and{STRIP.mark}{WIDE.mark}Which?"]
    outcomes = engine.run_together(list(map(asking, prompts)))
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        assert_greedy(loader, reference, prompt, outcome)

    later = [f"{start}{WIDE.mark}What?</s>Why?", f"{start}{OTHER_WIDE.mark}What?"]
    same, other = (engine.run_together([asking(prompt)])[0] for prompt in later)
    for prompt, outcome in zip(later, (same, other), strict=True):
        assert_greedy(loader, reference, prompt, outcome)
    spans, offset = loader.prepare_picture(WIDE)[0].spans, len(loader.tokenize(start))
    assert same.finished.usage.num_cached_tokens >= offset + spans[-1].start + spans[-1].num_tokens
    assert other.finished.usage.num_cached_tokens <= offset + spans[0].start


class Walk:
    """Reads one prompt into every slot, in random chunks and with random rewinds and copies in between."""

    def __init__(self, loader, prompt):
        self.loader, self.rng = loader, random.Random(0)
        self.tokens, self.parts, self.lengths, self.outcomes = [], [], [0] * NUM_SLOTS, Counter()
        for piece in split_at_marks(prompt, PICTURES):
            if isinstance(piece, str):
                self.tokens += loader.tokenize(piece)
                continue
            layout, encoding = encoded(loader, piece)
            start = len(self.tokens)
            self.parts += [PicturePart(encoding, i, span, start + span.start) for i, span in enumerate(layout.spans)]
            self.tokens += layout.tokens

    def last_logits(self, num_steps):
        for step in self.rng.choices([self.forward, self.save, self.rewind, self.copy], [6, 2, 1, 1], k=num_steps):
            yield from step(*self.rng.sample(range(NUM_SLOTS), 2)) or ()

    def forward(self, *slots):
        batch = [self.chunk(slot) for slot in slots if self.lengths[slot] < len(self.tokens)]
        for item, logits in zip(batch, self.loader.forward(batch) if batch else (), strict=True):
            self.lengths[item.slot] += len(item.tokens)
            if item.num_logit_rows:
                yield logits
                self.rewind(item.slot, None)

    def chunk(self, slot):
        start = self.lengths[slot]
        end = min(len(self.tokens), start + self.rng.choice([1, 9, 50, 128]))
        parts = [part for part in self.parts if start < part.offset + part.span.num_tokens and part.offset < end]
        if parts and parts[-1].span.is_indivisible:
            end = max(end, parts[-1].offset + parts[-1].span.num_tokens)
        parts = [replace(part, offset=part.offset - start) for part in parts]
        num_rows, moves = int(end == len(self.tokens)), sum(self.lengths) % 2 == 0  # Its cells, to close any gaps.
        return ForwardItem(slot, self.tokens[start:end], num_rows, pictures=parts, must_be_reproducible=moves)

    def save(self, slot, _):
        if self.lengths[slot] < len(self.tokens):
            self.loader.save_state(slot)

    def rewind(self, slot, _):
        target = self.rng.randint(0, max(0, self.lengths[slot] - 1))
        self.lengths[slot] = self.loader.rewind(slot, target)
        assert self.lengths[slot] <= target
        self.outcomes["rewound past a picture"] += self.lengths[slot] > self.parts[0].offset

    def copy(self, source, target):
        num_tokens = self.rng.choice([self.lengths[source], self.rng.randint(0, self.lengths[source])])
        self.loader.rewind(target, 0)
        self.loader.copy_prefix(source, target, num_tokens)
        self.lengths[target] = self.loader.rewind(target, num_tokens)
        self.outcomes["copied a picture"] += self.lengths[target] > self.parts[0].offset


@pytest.mark.parametrize(("family", "can_mix"), [*((name, True) for name in FAMILIES), ("position_axes", False)])
@pytest.mark.slow
def test_chunks_rewinds_and_copies_do_not_change_the_logits(opened, family, can_mix, monkeypatch):
    if not can_mix:
        monkeypatch.setattr(PictureBatch, "_can_mix", lambda _: False)
    loader, reference = opened(family)
    prompt = f"First this one{WIDE.mark}and then a narrow one, {STRIP.mark}{OTHER_WIDE.mark}What do they show?"
    walk = Walk(loader, prompt)
    found = np.concatenate(list(walk.last_logits(300)))
    expected = reference.logits(prompt)
    np.testing.assert_allclose(found, expected.repeat(len(found), 0), atol=TOLERANCE)
    assert min(len(found), *walk.outcomes.values()) >= 3
    swapped = prompt.replace(WIDE.mark, OTHER_WIDE.mark)
    assert np.abs(reference.logits(swapped) - expected).max() > 3 * TOLERANCE  # So the first picture counts.


def test_tiles_and_text_share_one_pass(opened, monkeypatch):
    loader, _ = opened("tiles")
    walk, passes, decode = Walk(loader, f"{WIDE.mark}What?"), [], GgufModel.decode
    monkeypatch.setattr(GgufModel, "decode", lambda *arguments: passes.append(decode(*arguments)))
    loader.forward([ForwardItem(0, walk.tokens, 1, pictures=walk.parts), ForwardItem(1, [20], 1)])
    assert (len(walk.parts), len(passes)) == (5, 1)


@pytest.mark.parametrize("family", ["tiles", "position_axes", "two_way", "two_way_of_any_size"])
def test_no_shape_of_picture_aborts(opened, family):
    loader, _ = opened(family)
    engine = LocalEngine(loader)
    for picture in (noise(1, 1), noise(1, 200), noise(1000, 5)):
        asked = replace(request(f"{picture.mark}?", max_tokens=1), pictures=(picture,))
        assert engine.run_together([asked])[0].error is None


def test_a_picture_with_two_way_attention_is_scaled_to_fit_one_pass_and_never_divided(opened, monkeypatch):
    monkeypatch.setattr(projector, "_MAX_NON_CAUSAL_TOKENS", 270)
    loader, _ = opened("two_way_of_any_size")
    layout, encoding = encoded(loader, LARGE)
    (span,) = layout.spans
    assert 200 < span.num_tokens <= 270
    with pytest.raises(ValueError, match="must be read in one pass"):
        loader.forward([ForwardItem(0, layout.tokens[:50], 0, pictures=[PicturePart(encoding, 0, span, span.start)])])


@pytest.mark.parametrize(("family", "limit", "expected"), [("position_axes", 72, 72), ("tiles", 16, 32)])
def test_max_picture_tokens_shrinks_a_picture_and_a_grammar_holds_after_it(files_of, family, limit, expected):
    path, given = files_of(family)
    options = {"max_picture_tokens": limit}
    with closing(open_loader("llama.cpp", path, projector=given, num_threads=1, options=options)) as loader:
        assert sum(span.num_tokens for span in loader.prepare_picture(LARGE)[0].spans) == expected
        asked = replace(request(f"{LARGE.mark}Total?", 'root ::= [0-9]{3} "!"'), pictures=(LARGE,))
        assert re.fullmatch(r"\d{3}!", LocalEngine(loader).run_together([asked])[0].text)


def test_the_encoder_pauses_within_a_tile_and_may_be_abandoned_there(opened, monkeypatch):
    loader, _ = opened("position_axes")
    prepared = loader.prepare_picture(WIDE)[1].value
    ((expected, *_),), _ = finish(loader.encode_picture(prepared))
    monkeypatch.setattr(pausing, "_STEP_SECONDS", 0)
    closed, forgotten = loader.encode_picture(prepared), loader.encode_picture(prepared)
    next(closed)
    assert loader.forward([ForwardItem(0, [20], 1)])[0].shape == (1, loader.vocabulary.width)
    closed.close()
    next(forgotten)
    ((found, *_),), num_pauses = finish(loader.encode_picture(prepared))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert num_pauses > 1
    with pytest.raises(RuntimeError, match="cancelled"):
        next(forgotten)
    assert "pausable call" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("model", "width", "cause"),
    [
        ({}, 32, r"text model \(n_embd = 64\) and mmproj \(n_embd = 32\)"),
        ({"picture_tokens": []}, 64, "lacks the tokens"),
    ],
)
def test_a_projector_that_llama_cpp_refuses_leaves_a_model_for_text(tmp_path, model, width, cause):
    path, given = write_language_model(tmp_path / "m.gguf", **model), write_projector(tmp_path / "p.gguf", width=width)
    with closing(open_loader("llama.cpp", path, projector=given, num_threads=1)) as loader:
        assert (loader.sees, loader.warnings) == (False, [f"The model cannot see pictures. {loader.why_blind}"])
        engine = LocalEngine(loader)
        assert engine.run("Hello", 'root ::= "Yes"').text == "Yes"
        with pytest.raises(GramaryeError, match=cause):
            engine.admission.admit(asking(f"{WIDE.mark}What?"))


def test_a_projector_gives_way_if_the_context_does_not_fit_beside_it(files_of, monkeypatch):
    def new_context(model, **fields):
        if fields["n_ubatch"] > 256:
            raise GramaryeError(ErrorCode.OUT_OF_MEMORY, "failed to allocate")
        return original(model, **fields)

    original, (path, given) = GgufModel.new_context, files_of("two_way_of_any_size")
    monkeypatch.setattr(GgufModel, "new_context", new_context)
    with closing(open_loader("llama.cpp", path, projector=given, num_threads=1)) as loader:
        assert not loader.sees
        assert "no memory for the context" in loader.warnings[0]
