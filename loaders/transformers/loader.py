"""The transformers loader. It opens a model, tunes it for the device, and picks the fastest runner that is exact."""

import json
import re
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from loaders.hf_tokenizer import HFTokenizer, has_processor
from loaders.memory import fit_context, fitting_tokens
from loaders.transformers.embedder import token_states
from loaders.transformers.longrope import CACHES_PER_SLOT, LongRopeRunner, longrope_boundary, longrope_modules
from loaders.transformers.packed import PackedRunner, can_pack
from loaders.transformers.picture_processor import NoVisionError, PictureProcessor
from loaders.transformers.sequential import SequentialRunner
from loaders.transformers.vision import Vision, takes_encodings
from loaders.transformers.weights import Weights
from modules.contracts.generation import no_vision_error
from modules.contracts.loader import Capacity, EmbeddingCapacity, ForwardItem, LoadSettings, PictureData, PictureLayout
from modules.contracts.pictures import Picture

_MIN_TUNED_WEIGHTS = 2**16  # For a smaller layer, the call overhead outweighs the faster product.
_TUNED_ROWS = range(2, 129)  # For one row, and for many, both forms are equally fast.
_TRIAL_ROWS = (4, 32)
_NUM_TRIALS = 9
_MAX_TRIAL_WEIGHTS = 2**26  # For each number of rows. Nine trials of an output layer alone would take seconds.
_MAX_TIME_RATIO = 0.9

_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 1024
_CPU_SCAN_TOKENS = 64

_TOWER_WEIGHT = re.compile("vis(ual|ion)")


class TransformersLoader:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        trusts_code = bool(settings.options.get("trust_remote_code"))
        self._vision: Vision | None = None
        self.why_blind, processor = "", None
        try:
            processor = _open_processor(path, settings)
        except NoVisionError as error:
            self.why_blind = str(error)
        weights = Weights(AutoModelForImageTextToText if processor else auto_class(path, trusts_code), path, settings)
        self._model, self._device = weights.model, weights.device
        self._decoder = _decoder_of(self._model)
        weights.compact_for_inference(settings.options)
        tune_linear_layers(self._model)
        if self._device.type == "cpu":
            _shorten_scans(self._model)
        self._tokenizer = HFTokenizer(path, self._model.config, trusts_code, settings.chat_template)
        sequential = SequentialRunner(self._model, self._device, CACHES_PER_SLOT * settings.num_slots)
        self.capacity = _capacity(weights, settings, sequential.can_crop)
        self._runner = self._choose_runner(sequential)

        num_embeddings, hidden_size = self._model.get_input_embeddings().weight.shape
        self.embedding_capacity = EmbeddingCapacity(
            hidden_size, self.capacity.context_length, self.capacity.max_batch_tokens
        )
        self.vocabulary = self._tokenizer.vocabulary(sequential.logits_width, num_embeddings)
        self.chat_format = self._tokenizer.chat_format()
        self.device = weights.describe()
        try:
            self._vision = self._start_vision(processor, weights) if processor else None
        except NoVisionError as error:
            self.why_blind = str(error)
        self.sees = self._vision is not None
        vision_warnings = [no_vision_error(self.why_blind).message] if self.why_blind else []
        self.warnings: Sequence[str] = [*self._tokenizer.mismatch_warnings(num_embeddings), *vision_warnings]

    def forward(self, batch: Sequence[ForwardItem]) -> list[torch.Tensor]:
        return self._runner.forward(batch)

    def num_tokens_to_recompute(self, batch: Sequence[ForwardItem]) -> int:
        """How many earlier tokens `forward` would prefill again for this batch, as when LongRoPE switches factors."""
        return self._runner.num_tokens_to_recompute(batch) if isinstance(self._runner, LongRopeRunner) else 0

    def rewind(self, slot: int, num_tokens: int) -> int:
        return self._runner.rewind(slot, num_tokens)

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        self._runner.copy_prefix(source, target, num_tokens)

    def save_state(self, slot: int) -> None:
        self._runner.save_state(slot)

    def set_threads(self, num_threads: int) -> None:
        torch.set_num_threads(num_threads)

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.tokenize(text)

    def prepare_picture(self, picture: Picture) -> tuple[PictureLayout, PictureData]:
        return self._require_vision().prepare(picture)

    def encode_picture(self, prepared: Any) -> Generator[None, None, PictureData]:
        return self._require_vision().encode(prepared)

    def embedding_tokens(self, text: str) -> list[int]:
        return self.vocabulary.with_bos(self.tokenize(text))

    def embed(self, batch: Sequence[Sequence[int]]) -> torch.Tensor:
        return torch.stack([rows.mean(0) for rows in token_states(self._decoder, batch, self._device)])

    def close(self) -> None:
        del self._runner, self._decoder, self._model, self._vision

    def _require_vision(self) -> Vision:
        if self._vision is None:
            raise no_vision_error(self.why_blind)
        return self._vision

    def _start_vision(self, processor: PictureProcessor, weights: Weights) -> Vision:
        if isinstance(self._runner, LongRopeRunner):
            boundary = longrope_boundary(self._model.config.get_text_config())
            raise NoVisionError(f"With LongRoPE, it sees only in a short context. Load it with --ctx-size {boundary}.")
        if skipped := weights.skipped_adapter_weights:
            raise NoVisionError(f"Its adapter's {skipped[0]} could not be applied. Merge the adapter into the model.")
        vision = Vision(self._model, self._decoder, self._device, processor, self.vocabulary, self.tokenize)
        vision.require_exact(self._runner)
        template = processor.template or self.chat_format.template
        self.chat_format = replace(
            self.chat_format, picture_placeholder=processor.placeholder, picture_template=template
        )
        return vision

    def _choose_runner(self, sequential: SequentialRunner) -> SequentialRunner | PackedRunner | LongRopeRunner:
        model, capacity = self._model, self.capacity
        runner: SequentialRunner | PackedRunner = sequential
        if can_pack(model, self._device, sequential):
            runner = PackedRunner(model, self._device, CACHES_PER_SLOT * capacity.num_slots)
        boundary = longrope_boundary(model.config.get_text_config())
        if boundary and boundary < capacity.context_length:
            return LongRopeRunner(runner, model, boundary, capacity.num_slots, capacity.max_batch_tokens)
        return runner


def auto_class(path: Path, trusts_code: bool) -> Any:
    """Many multimodal models have no class for text alone, but can still generate from text."""
    config = json.loads((path / "config.json").read_bytes())
    model_type, remote_classes = config.get("model_type"), config.get("auto_map", {}) if trusts_code else {}
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in remote_classes
    is_wrapper = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not is_causal
    return AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM


def _open_processor(path: Path, settings: LoadSettings) -> PictureProcessor | None:
    """The picture processor, or None for a text-only model or a fine-tune that has dropped its vision tower."""
    trusts_code = bool(settings.options.get("trust_remote_code"))
    config = json.loads((path / "config.json").read_bytes())
    class_name = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.get("model_type"))
    if not class_name or not has_processor(path):
        return None
    if trusts_code and "AutoModelForCausalLM" in config.get("auto_map", {}):
        raise NoVisionError("A model's own code gets no pictures. Load it without --trust-remote-code.")
    if not takes_encodings(getattr(transformers, class_name)):
        raise NoVisionError(
            f"The transformers loader cannot show pictures to {class_name} with transformers "
            f"{transformers.__version__}. Try the version in requirements.txt, or a GGUF of the model."
        )
    has_text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"], class_name) != class_name
    if has_text_class and not _has_tower(path):
        return None
    return PictureProcessor(path, int(settings.options.get("max_picture_size", 0)))


def _has_tower(folder: Path) -> bool:
    for path in folder.glob("*.safetensors"):
        with suppress(SafetensorError), safe_open(path, "pt") as weights:  # Loading it will report the damage.
            if any(map(_TOWER_WEIGHT.search, weights.keys())):
                return True
    return False


def _decoder_of(model: Any) -> Any:
    """The innermost model that holds the embeddings. In some wrappers `base_model` still has the output layer."""
    embeddings = model.get_input_embeddings()
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and embeddings in part.modules()][-1]


def _capacity(weights: Weights, settings: LoadSettings, can_crop: bool) -> Capacity:
    config = weights.model.config.get_text_config()
    trained_length = getattr(config, "max_position_embeddings", None)
    if settings.footprint:  # The footprint also knows the other names that configs use for this length.
        trained_length = trained_length or settings.footprint.trained_length
    if not longrope_modules(weights.model):  # Remote code picks its own LongRoPE factors, so stay below the boundary.
        trained_length = longrope_boundary(config) or trained_length
    spare_bytes, cache_scale = weights.spare_bytes(settings), weights.dtype.itemsize / 2
    context = fit_context(settings, trained_length, spare_bytes, cache_scale)
    cached_tokens = context * settings.num_slots
    if settings.footprint:
        cached_tokens = min(cached_tokens, max(context, fitting_tokens(settings.footprint, spare_bytes, cache_scale)))
    batch_tokens = _CPU_BATCH_TOKENS if weights.device.type == "cpu" else _GPU_BATCH_TOKENS
    exact = None if weights.dtype is torch.float32 and not getattr(weights.model, "is_quantized", False) else 1
    return Capacity(context, settings.num_slots, batch_tokens, cached_tokens, can_crop, batch_invariant_tokens=exact)


def _shorten_scans(model: Any) -> None:
    """Shrinks Mamba-2's chunk size. Each pass is padded to whole chunks at quadratic cost, and any size is exact."""
    for module in model.modules():
        if hasattr(module, "ssm_state_size") and hasattr(module, "chunk_size"):
            module.chunk_size = min(module.chunk_size, _CPU_SCAN_TOKENS)


def tune_linear_layers(model: nn.Module) -> None:
    """On some CPUs, W·xᵀ takes half the time of x·Wᵀ for a few rows. This times both, and uses the faster."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and (layer.weight.is_cpu and layer.weight.dtype is torch.float32 and layer.weight.numel() >= _MIN_TUNED_WEIGHTS)
    ]
    if layers and _is_transposed_faster(layers):
        for layer in layers:
            layer.__class__ = _TransposedLinear  # Changing the class keeps tied weights tied.


class _TransposedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_few = input.numel() // self.in_features in _TUNED_ROWS
        return _transposed_product(self, input) if is_few else super().forward(input)


def _transposed_product(layer: nn.Linear, input: Tensor) -> Tensor:
    product = torch.mm(layer.weight, input.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        product += layer.bias
    return product.view(*input.shape[:-1], layer.out_features)


@torch.inference_mode()
def _is_transposed_faster(layers: Sequence[nn.Linear]) -> bool:
    # The layers alternate, so that each product reads its weights from memory, as it does in a forward pass.
    shape = layers[len(layers) // 2].weight.shape
    same_shape = cycle(layer for layer in layers if layer.weight.shape == shape)
    num_trials = min(_NUM_TRIALS, max(2, _MAX_TRIAL_WEIGHTS // shape.numel()))

    def seconds(product: Callable[[nn.Linear, Tensor], Tensor], rows: Tensor) -> float:
        layer, start = next(same_shape), time.perf_counter()
        product(layer, rows)
        return time.perf_counter() - start

    ratios = [
        seconds(_transposed_product, rows) / seconds(nn.Linear.forward, rows)
        for rows in (torch.ones(num_rows, shape[1]) for num_rows in _TRIAL_ROWS)
        for _ in range(num_trials)
    ]
    return sorted(ratios)[len(ratios) // 2] < _MAX_TIME_RATIO
