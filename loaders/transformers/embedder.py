"""Embedding models on transformers: sentence-transformers folders and plain encoders."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding, AutoTokenizer

from loaders.transformers.weights import Weights
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import EmbeddingCapacity, LoadSettings

_Step = Callable[[Tensor], Tensor]

_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 16384


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, dtype=states.dtype, device=states.device)
    return weights @ states / weights.sum()


# Each pooling mode's name, its name in older files, and what it does to one text's states.
_MODES: dict[str, tuple[str, _Step]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.amax(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states: states.sum(0) / len(states) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


class TransformersEmbedder:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        self._pooling = _SentencePooling(path)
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

        # A sentence model was trained on shorter texts than its positions allow, so only --ctx-size goes beyond that.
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

    def set_threads(self, num_threads: int) -> None:
        torch.set_num_threads(num_threads)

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
    """The number of usable positions. RoBERTa-style models start counting just after the padding id."""
    total: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    return total - padding - 1 if total and padding is not None else total


class _SentencePooling:
    """How a sentence-transformers folder turns token states into one vector. Without modules.json it is the mean."""

    def __init__(self, folder: Path) -> None:
        self._modes, self.includes_prompt = ["mean"], True
        self._steps: list[_Step] = []
        for module in _read_json(folder / "modules.json") or ():
            self._add(module["type"].rpartition(".")[2], folder / module["path"])
        limits, prompts = (
            _read_json(folder / "sentence_bert_config.json"),
            _read_json(folder / "config_sentence_transformers.json"),
        )
        if "message" in (limits.get("modality_config") or ()):
            raise _unsupported("a chat template round each text")
        self.max_tokens: int | None = limits.get("max_seq_length")
        self.lowers_case = bool(limits.get("do_lower_case"))
        self.prompt: str = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""

    def pool(self, states: Tensor) -> Tensor:
        vector = torch.cat([_MODES[mode][1](states) for mode in self._modes]).cpu()
        for step in self._steps:
            vector = step(vector)
        return vector

    def _add(self, kind: str, folder: Path) -> None:
        if kind == "Pooling":
            config = _read_json(folder / "config.json")
            if not config:
                message = f"{folder / 'config.json'} is missing, so the model's pooling is unknown. Download it too."
                raise GramaryeError(ErrorCode.MODEL_INVALID, message)
            flagged = [mode for mode, (old_name, _) in _MODES.items() if config.get(f"pooling_mode_{old_name}")]
            modes = config.get("pooling_mode") or flagged or "mean"
            self._modes = [modes] if isinstance(modes, str) else modes
            self.includes_prompt = config.get("include_prompt", True)
            for mode in set(self._modes) - _MODES.keys():
                raise _unsupported(f"the pooling mode {mode}")
        elif kind == "Dense":
            self._steps += _dense(folder)
        elif kind == "Normalize":
            self._steps.append(lambda vector: functional.normalize(vector, dim=0))
        elif kind not in ("Transformer", "Dropout"):
            raise _unsupported(f"a {kind} module")


def _dense(folder: Path) -> list[_Step]:
    activation = _read_json(folder / "config.json").get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise _unsupported(f"the activation {activation}")
    if not (folder / "model.safetensors").is_file():
        raise _unsupported("a Dense module with no model.safetensors")
    weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    if weights.keys() - {"linear.weight", "linear.bias"}:
        raise _unsupported("a Dense module with further weights")
    return [
        lambda vector: functional.linear(vector, weights["linear.weight"], weights.get("linear.bias")),
        getattr(torch.nn, activation)(),
    ]


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{path} is damaged ({error}). Download it again.") from error


def _unsupported(what: str) -> GramaryeError:
    return GramaryeError(
        ErrorCode.UNSUPPORTED, f"This embedding model uses {what}, which is not supported. Use another."
    )
