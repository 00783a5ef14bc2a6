"""The transformers back end."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from loaders.hf_tokenizer import HFTokenizer
from loaders.memory import fit_context, fitting_tokens
from loaders.transformers_embedder import token_states
from loaders.transformers_linear import tune_linear_layers
from loaders.transformers_longrope import CACHES_PER_SLOT, LongRopeRunner, longrope_boundary, longrope_modules
from loaders.transformers_packing import PackedRunner, can_pack
from loaders.transformers_turns import TurnRunner
from loaders.transformers_weights import Weights
from modules.contracts.loader import Capacity, EmbeddingCapacity, ForwardItem, LoadSettings

_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 1024
_CPU_SCAN_TOKENS = 64


class TransformersLoader:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        trusts_code = bool(settings.options.get("trust_remote_code"))
        weights = Weights(_auto_class(path, trusts_code), path, settings)
        self._model, self._device = weights.model, weights.device
        self._decoder = _decoder_of(self._model)
        tune_linear_layers(self._model)
        if self._device.type == "cpu":
            _shorten_scans(self._model)
        self._tokenizer = HFTokenizer(path, self._model.config, trusts_code, settings.chat_template)
        turns = TurnRunner(self._model, self._device, CACHES_PER_SLOT * settings.num_slots)
        self.capacity = _capacity(weights, settings, turns.can_crop)
        self._runner = self._choose_runner(turns)

        num_embeddings, hidden_size = self._model.get_input_embeddings().weight.shape
        self.embedding_capacity = EmbeddingCapacity(
            hidden_size, self.capacity.context_length, self.capacity.max_batch_tokens
        )
        self.vocabulary = self._tokenizer.vocabulary(turns.logits_width, num_embeddings)
        self.chat_format = self._tokenizer.chat_format()
        self.device = weights.describe()
        self.warnings: Sequence[str] = list(self._tokenizer.mismatch_warnings(num_embeddings))

    def forward(self, batch: Sequence[ForwardItem]) -> list[torch.Tensor]:
        return self._runner.forward(batch)

    def num_tokens_to_reread(self, batch: Sequence[ForwardItem]) -> int:
        """How many earlier tokens `forward` would read besides these, which makes that call so much slower."""
        return self._runner.num_tokens_to_reread(batch) if isinstance(self._runner, LongRopeRunner) else 0

    def rewind(self, slot: int, num_tokens: int) -> int:
        return self._runner.rewind(slot, num_tokens)

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        self._runner.copy_prefix(source, target, num_tokens)

    def save_state(self, slot: int) -> None:
        self._runner.save_state(slot)

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.tokenize(text)

    def embedding_tokens(self, text: str) -> list[int]:
        return self.vocabulary.with_bos(self.tokenize(text))

    def embed(self, batch: Sequence[Sequence[int]]) -> torch.Tensor:
        return torch.stack([rows.mean(0) for rows in token_states(self._decoder, batch, self._device)])

    def close(self) -> None:
        del self._runner, self._decoder, self._model

    def _choose_runner(self, turns: TurnRunner) -> TurnRunner | PackedRunner | LongRopeRunner:
        model, capacity = self._model, self.capacity
        runner: TurnRunner | PackedRunner = turns
        if can_pack(model, self._device, turns):
            runner = PackedRunner(model, self._device, CACHES_PER_SLOT * capacity.num_slots)
        boundary = longrope_boundary(model.config.get_text_config())
        if boundary and boundary < capacity.context_length:
            return LongRopeRunner(runner, model, boundary, capacity.num_slots, capacity.max_batch_tokens)
        return runner


def _auto_class(path: Path, trusts_code: bool) -> Any:
    """Many multimodal models have no class for text alone, but write from plain tokens all the same."""
    config = json.loads((path / "config.json").read_bytes())
    model_type, remote_classes = config.get("model_type"), config.get("auto_map", {}) if trusts_code else {}
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in remote_classes
    is_wrapper = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not is_causal
    return AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM


def _shorten_scans(model: Any) -> None:
    """Mamba-2 pads each pass to whole chunks, at a cost of their length squared. Any length gives the same result."""
    for module in model.modules():
        if hasattr(module, "ssm_state_size") and hasattr(module, "chunk_size"):
            module.chunk_size = min(module.chunk_size, _CPU_SCAN_TOKENS)


def _decoder_of(model: Any) -> Any:
    """The innermost model that holds the embeddings. In some wrappers `base_model` still has the output layer."""
    embeddings = model.get_input_embeddings()
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and embeddings in part.modules()][-1]


def _capacity(weights: Weights, settings: LoadSettings, can_crop: bool) -> Capacity:
    config = weights.model.config.get_text_config()
    trained_length = getattr(config, "max_position_embeddings", None)
    if settings.footprint:  # It knows the other names that architectures give to this.
        trained_length = trained_length or settings.footprint.trained_length
    if not longrope_modules(weights.model):  # Remote code chooses its factors in a way that cannot be steered.
        trained_length = longrope_boundary(config) or trained_length
    spare_bytes, cache_scale = weights.spare_bytes(settings), weights.dtype.itemsize / 2
    context = fit_context(settings, trained_length, spare_bytes, cache_scale)
    cached_tokens = context * settings.num_slots
    if settings.footprint:
        cached_tokens = min(cached_tokens, max(context, fitting_tokens(settings.footprint, spare_bytes, cache_scale)))
    batch_tokens = _CPU_BATCH_TOKENS if weights.device.type == "cpu" else _GPU_BATCH_TOKENS
    return Capacity(context, settings.num_slots, batch_tokens, cached_tokens, rewinds_anywhere=can_crop)
