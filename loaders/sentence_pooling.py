"""How a sentence-transformers folder turns token states into one vector."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from modules.contracts.errors import ErrorCode, GramaryeError

Step = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, dtype=states.dtype, device=states.device)
    return weights @ states / weights.sum()


# Each mode's name, its name in older files, and what it does to one text's states.
_MODES: dict[str, tuple[str, Step]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.amax(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states: states.sum(0) / len(states) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


class SentencePooling:
    """A folder with no modules.json gets the mean."""

    def __init__(self, folder: Path) -> None:
        self._modes, self.includes_prompt = ["mean"], True
        self._steps: list[Step] = []
        for module in _read(folder / "modules.json") or ():
            self._add(module["type"].rpartition(".")[2], folder / module["path"])
        limits, prompts = (
            _read(folder / "sentence_bert_config.json"),
            _read(folder / "config_sentence_transformers.json"),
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
            config = _read(folder / "config.json")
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


def _dense(folder: Path) -> list[Step]:
    activation = _read(folder / "config.json").get("activation_function", "Tanh").rpartition(".")[2]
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


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{path} is damaged ({error}). Download it again.") from error


def _unsupported(what: str) -> GramaryeError:
    return GramaryeError(
        ErrorCode.UNSUPPORTED, f"This embedding model uses {what}, which is not supported. Use another."
    )
