"""Embedding models on transformers: sentence-transformers folders and plain encoders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding, AutoTokenizer

from loaders.sentence_pooling import SentencePooling
from loaders.transformers_weights import Weights
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import EmbeddingCapacity, LoadSettings

_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 16384


class TransformersEmbedder:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        self._pooling = SentencePooling(path)
        trust = bool(settings.options.get("trust_remote_code"))
        has_decoder = "t5" in AutoConfig.from_pretrained(path, trust_remote_code=trust).model_type
        weights = Weights(AutoModelForTextEncoding if has_decoder else AutoModel, path, settings)
        self._model, self._device = weights.model, weights.device
        tokenizer: Any = AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._num_skipped = 0
        if self._pooling.prompt and not self._pooling.includes_prompt:
            prompt = self.embedding_tokens("")
            self._num_skipped = len(prompt) - (prompt[-1] in tokenizer.all_special_ids)

        # A sentence model was trained on shorter texts than its positions allow; only --ctx-size goes past that.
        usual_length = None if settings.context_length else self._pooling.max_tokens or tokenizer.model_max_length
        max_tokens = settings.context_for(min(filter(None, [usual_length, _num_positions(self._model)]), default=None))
        batch_tokens = _CPU_BATCH_TOKENS if self._device.type == "cpu" else _GPU_BATCH_TOKENS
        width = self.embed([self.embedding_tokens("a")]).shape[1]
        self.embedding_capacity = EmbeddingCapacity(width, max_tokens, batch_tokens)
        self.device = weights.describe()
        self.warnings: Sequence[str] = ()

    def embedding_tokens(self, text: str) -> list[int]:
        text = self._pooling.prompt + text
        return list(self._tokenizer.encode_batch_fast([text.lower() if self._pooling.lowers_case else text])[0].ids)

    def embed(self, batch: Sequence[Sequence[int]]) -> torch.Tensor:
        states = token_states(self._model, batch, self._device)
        return torch.stack([self._pooling.pool(rows[self._num_skipped :]) for rows in states])

    def close(self) -> None:
        del self._model


@torch.inference_mode()
def token_states(model: Any, batch: Sequence[Sequence[int]], device: torch.device) -> list[torch.Tensor]:
    """Each text's last hidden states, in float32."""
    num_embeddings = model.get_input_embeddings().weight.shape[0]
    if (highest := max(map(max, batch))) >= num_embeddings:  # On a GPU this would be a device assert.
        raise GramaryeError(
            ErrorCode.TOKEN_OUT_OF_RANGE,
            f"The input holds the token id {highest}, but the model has only {num_embeddings} embeddings. "
            "Its tokenizer and its weights may come from different models.",
            "input",
        )
    ids = pad_sequence([torch.tensor(tokens) for tokens in batch], batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([[len(tokens)] for tokens in batch])
    states = model(input_ids=ids.to(device), attention_mask=mask.long().to(device))[0]
    return [rows[: len(tokens)].float() for rows, tokens in zip(states, batch, strict=True)]


def _num_positions(model: Any) -> int | None:
    """RoBERTa and its kin count positions from just past the padding id."""
    total: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    return total - padding - 1 if total and padding is not None else total
