"""A GGUF model's projector (its mmproj file), which cuts a picture into tiles and encodes them, through mtmd."""

import ctypes
import io
import math
import os
import weakref
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp
from numpy.typing import NDArray
from PIL import Image

from loaders.llama_cpp.model import GgufModel, set_fields
from loaders.pausing import PausableCall
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import PictureData, PictureLayout, PictureSpan
from modules.contracts.pictures import Picture
from modules.contracts.vocabulary import Vocabulary

_MAX_ASPECT_RATIO = 32  # llama.cpp aborts if scaling leaves a side with no pixels.
# A picture with bidirectional attention needs one pass, for which memory is reserved. Gemma 4 uses 1,120 tokens.
_MAX_NON_CAUSAL_TOKENS = 1280
_TRIAL_SIDE = 2048
_SHRINK_FACTOR = 0.9
_NODES_BETWEEN_STOPS = 16  # About half a layer. Each stop waits for the GPU.
# An estimate that few models exceed, since mtmd does not report its tiles' size.
_PIXEL_BYTES_PER_TOKEN = 64 * 64 * 3 * 4
# mtmd gives t, x, y and z. A batch takes t, y, x and z.
_AXIS_ORDER = [0, 2, 1, 3]


class EncodedSpan(NamedTuple):
    embeddings: NDArray[np.float32]  # A row for each token.
    positions: NDArray[np.int32]  # Four for each token, as if the span began at position 0.
    moves: NDArray[np.int32]  # 1 where the position is relative to the span's start, and 0 where it is absolute.


class _Chunks:
    """mtmd's chunks for one picture: its tiles and the text tokens around them. They may outlive the projector."""

    def __init__(self) -> None:
        self.pointer: Any = mtmd_cpp.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd_cpp.mtmd_input_chunks_free, self.pointer)

    def all(self) -> list[Any]:
        count = mtmd_cpp.mtmd_input_chunks_size(self.pointer)
        return [mtmd_cpp.mtmd_input_chunks_get(self.pointer, index) for index in range(count)]

    def tiles(self) -> list[Any]:
        return [chunk for chunk in self.all() if mtmd_cpp.mtmd_input_chunk_get_tokens_image(chunk)]

    def longest_tile(self) -> int:
        return max(map(mtmd_cpp.mtmd_input_chunk_get_n_tokens, self.tiles()), default=0)


class _GraphRunner:
    """Runs a ggml graph in steps, by pausing in the callback that ggml makes between nodes."""

    def __init__(self) -> None:
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)
        self._call: PausableCall[int] | None = None
        self._num_nodes = 0

    def run(self, compute: Callable[[], int]) -> Generator[None, None, int]:
        """An unfinished earlier run is cancelled, since all use the same buffers."""
        self.cancel()
        self._call = PausableCall(compute)
        return self._call.steps()

    def cancel(self) -> None:
        if self._call:
            self._call.cancel()

    def _on_node(self, _node: int, is_question: bool, _data: int) -> bool:
        """ggml first asks whether to stop after a node. If so it calls again there, and False aborts the graph."""
        if self._call is None:
            return not is_question
        if is_question:
            self._num_nodes += 1
            return self._num_nodes % _NODES_BETWEEN_STOPS == 0
        self._call.pause_if_due()
        return not self._call.is_cancelled


class Projector:
    def __init__(self, path: Path, model: GgufModel, vocabulary: Vocabulary, max_tokens: int) -> None:
        """`max_tokens` limits a picture's tokens in models with dynamic resolution. 0 keeps the model's default."""
        self._model, self._name, self._max_tokens = model, path.name, max_tokens
        self._runner = _GraphRunner()
        self._width = llama_cpp.llama_model_n_embd_inp(model.pointer)
        self._filler_id = _filler_id(vocabulary)
        model.log.attach(mtmd_cpp.mtmd_helper_log_set)
        params = mtmd_cpp.mtmd_context_params_default()
        set_fields(params, use_gpu=model.device != "cpu", n_threads=model.num_threads, cb_eval=self._runner.callback)
        set_fields(params, image_max_tokens=max_tokens)
        self._context: Any = mtmd_cpp.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not self._context:
            raise self._unusable(model.log.last_errors())
        try:
            self.is_non_causal, self.max_non_causal_tokens = self._try_a_picture()
        except GramaryeError:
            self.close()
            raise

    def prepare(self, picture: Picture) -> tuple[PictureLayout, PictureData]:
        with Image.open(io.BytesIO(picture.data), formats=("PNG", "JPEG")) as opened:
            image = _padded(opened.convert("RGB"))
        chunks = self._cut(image.size, image.tobytes())
        while self.is_non_causal and (longest := chunks.longest_tile()) > self.max_non_causal_tokens:
            if min(image.size) == 1:
                raise self._unusable(f"it makes {longest:,} tokens of any picture")
            scale = min(_SHRINK_FACTOR, math.sqrt(self.max_non_causal_tokens / longest))
            image = image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
            chunks = self._cut(image.size, image.tobytes())
        layout = self._layout(chunks)
        return layout, PictureData(chunks, sum(span.num_tokens for span in layout.spans) * _PIXEL_BYTES_PER_TOKEN)

    def encode(self, chunks: _Chunks) -> Generator[None, None, PictureData]:
        spans: list[EncodedSpan] = []
        for tile in chunks.tiles():
            if spans:
                yield
            status = yield from self._runner.run(partial(mtmd_cpp.mtmd_encode_chunk, self._context, tile))
            if status:
                raise self._model.log.as_error("encode the picture")
            shape = (mtmd_cpp.mtmd_input_chunk_get_n_tokens(tile), self._width)
            embeddings = np.ctypeslib.as_array(mtmd_cpp.mtmd_get_output_embd(self._context), shape).copy()
            spans.append(EncodedSpan(embeddings, at_zero := _positions(tile, 0), _positions(tile, 1) - at_zero))
        return PictureData(spans, sum(array.nbytes for span in spans for array in span))

    def close(self) -> None:
        self._runner.cancel()
        mtmd_cpp.mtmd_free(self._context)

    def _try_a_picture(self) -> tuple[bool, int]:
        """Whether attention within a picture is bidirectional, and if so, how many tokens one pass must hold."""
        if not mtmd_cpp.mtmd_support_vision(self._context):
            raise self._unusable("it has no encoder for pictures")
        chunks = self._cut((_TRIAL_SIDE, _TRIAL_SIDE), None)
        is_non_causal = mtmd_cpp.mtmd_decode_use_non_causal(self._context, None)
        if any(token_id < 0 for chunk in chunks.all() for token_id in _text_tokens(chunk)):
            raise self._unusable("the model lacks the tokens that it puts around a picture")
        if not is_non_causal:
            return False, 0
        smallest = self._cut((1, 1), None).longest_tile()
        if smallest == chunks.longest_tile():  # Every picture is scaled to one size.
            return True, smallest
        return True, max(smallest, _MAX_NON_CAUSAL_TOKENS)

    def _cut(self, size: tuple[int, int], pixels: bytes | None) -> _Chunks:
        """Without pixels, the chunks have only their sizes."""
        data: Any = pixels and ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
        chunks, marker = _Chunks(), mtmd_cpp.mtmd_default_marker()
        text = mtmd_cpp.mtmd_input_text(marker, len(marker), False, True)
        bitmap: Any = mtmd_cpp.mtmd_bitmap_init(*size, data)
        try:
            bitmaps = (ctypes.c_void_p * 1)(bitmap)
            if mtmd_cpp.mtmd_tokenize(self._context, chunks.pointer, ctypes.pointer(text), bitmaps, 1):
                raise self._unusable(self._model.log.last_errors())
        finally:
            mtmd_cpp.mtmd_bitmap_free(bitmap)
        return chunks

    def _layout(self, chunks: _Chunks) -> PictureLayout:
        tokens, spans = list[int](), list[PictureSpan]()
        for chunk in chunks.all():
            if mtmd_cpp.mtmd_input_chunk_get_tokens_image(chunk):
                num_tokens = mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk)
                num_positions = mtmd_cpp.mtmd_input_chunk_get_n_pos(chunk)
                spans.append(PictureSpan(len(tokens), num_tokens, num_positions, self.is_non_causal))
                tokens += [self._filler_id] * num_tokens
            tokens += _text_tokens(chunk)
        return PictureLayout(tokens, spans)

    def _unusable(self, cause: str) -> GramaryeError:
        message = f"llama.cpp cannot use the projector {self._name} ({cause})."
        advice = "Raise --max-picture-tokens, or name" if self._max_tokens else "Name"
        return GramaryeError(ErrorCode.MODEL_INVALID, f"{message} {advice} the model's own with --mmproj.")


def _filler_id(vocabulary: Vocabulary) -> int:
    """The placeholder id for a picture's tokens. It has no text, so repetition penalties on it affect no word."""
    textless = (token_id for token_id, piece in enumerate(vocabulary.token_bytes) if not piece)
    return max(set(textless) - vocabulary.stop_ids - {vocabulary.bos_id}, default=0)


def _padded(image: Image.Image) -> Image.Image:
    shortest = math.ceil(max(image.size) / _MAX_ASPECT_RATIO)
    if min(image.size) >= shortest:
        return image
    padded = Image.new("RGB", (max(image.width, shortest), max(image.height, shortest)), "white")
    padded.paste(image)
    return padded


def _text_tokens(chunk: Any) -> list[int]:
    count = ctypes.c_size_t()
    tokens = mtmd_cpp.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
    return list(tokens[: count.value]) if tokens else []


def _positions(tile: Any, first_position: Any) -> NDArray[np.int32]:
    positions = np.empty((mtmd_cpp.mtmd_input_chunk_get_n_tokens(tile), len(_AXIS_ORDER)), dtype=np.int32)
    image: Any = mtmd_cpp.mtmd_input_chunk_get_tokens_image(tile)
    target = positions.ctypes.data_as(ctypes.POINTER(mtmd_cpp.mtmd_decoder_pos))
    mtmd_cpp.mtmd_helper_image_get_decoder_pos(image, first_position, target)
    return positions[:, _AXIS_ORDER]
