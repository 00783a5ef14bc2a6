"""The transformers back end."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from loaders.hf_tokenizer import HFTokenizer
from loaders.memory import fit_context, fitting_tokens
from loaders.transformers_embedder import token_states
from loaders.transformers_linear import tune_linear_layers
from loaders.transformers_packing import packed_runner
from loaders.transformers_turns import TurnRunner
from loaders.transformers_weights import Weights
from modules.contracts.loader import Capacity, EmbeddingCapacity, ForwardItem, LoadSettings

_CPU_BATCH_TOKENS = 128
_GPU_BATCH_TOKENS = 1024


class TransformersLoader:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        weights = Weights(AutoModelForCausalLM, path, settings)
        self._model, self._device = weights.model, weights.device
        tune_linear_layers(self._model)
        trusts_code = bool(settings.options.get("trust_remote_code"))
        self._tokenizer = HFTokenizer(path, self._model.config, trusts_code, settings.chat_template)
        turns = TurnRunner(self._model, self._device, settings.num_slots)
        self.capacity = _capacity(weights, settings, turns.can_crop)
        width = turns.forward([ForwardItem(0, [0], 1)])[0].shape[-1]
        turns.rewind(0, 0)
        self._runner = packed_runner(self._model, self._device, self.capacity, turns) or turns

        num_embeddings, hidden_size = self._model.get_input_embeddings().weight.shape
        self.embedding_capacity = EmbeddingCapacity(
            hidden_size, self.capacity.context_length, self.capacity.max_batch_tokens
        )
        self.vocabulary = self._tokenizer.vocabulary(width, num_embeddings)
        self.chat_format = self._tokenizer.chat_format()
        self.device = weights.describe()
        self.warnings: Sequence[str] = list(self._tokenizer.mismatch_warnings(num_embeddings))

    def forward(self, batch: Sequence[ForwardItem]) -> list[torch.Tensor]:
        return self._runner.forward(batch)

    def rewind(self, slot: int, num_tokens: int) -> int:
        return self._runner.rewind(slot, num_tokens)

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        self._runner.copy_prefix(source, target, num_tokens)

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.tokenize(text)

    def embedding_tokens(self, text: str) -> list[int]:
        return self.vocabulary.with_bos(self.tokenize(text))

    def embed(self, batch: Sequence[Sequence[int]]) -> torch.Tensor:
        return torch.stack([rows.mean(0) for rows in token_states(self._model.base_model, batch, self._device)])

    def close(self) -> None:
        del self._runner, self._model


def _capacity(weights: Weights, settings: LoadSettings, can_crop: bool) -> Capacity:
    trained_length = getattr(weights.model.config.get_text_config(), "max_position_embeddings", None)
    if settings.footprint:  # It knows the other names that architectures give to this.
        trained_length = trained_length or settings.footprint.trained_length
    spare_bytes, cache_scale = weights.spare_bytes(settings), weights.dtype.itemsize / 2
    context = fit_context(settings, trained_length, spare_bytes, cache_scale)
    cached_tokens = context * settings.num_slots
    if settings.footprint:
        cached_tokens = min(cached_tokens, max(context, fitting_tokens(settings.footprint, spare_bytes, cache_scale)))
    batch_tokens = _CPU_BATCH_TOKENS if weights.device.type == "cpu" else _GPU_BATCH_TOKENS
    return Capacity(context, settings.num_slots, batch_tokens, cached_tokens, rewinds_anywhere=can_crop)
