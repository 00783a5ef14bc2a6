"""The names under `modules.*` that text-generation-webui's text extensions import.

These functions take no application object, so this is the one place with global state.
"""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NoReturn, Protocol

import numpy as np

from modules.contracts.extensions import State
from modules.plugins.hooks import HookError


class FacadeBackend(Protocol):
    """What the facade calls. The server and the worker each have one, and its methods block."""

    @property
    def model_name(self) -> str: ...

    @property
    def special_tokens(self) -> Mapping[str, str]: ...

    def encode(self, text: str, add_bos: bool) -> Any:
        """Returns an array with one row of token ids."""

    def decode(self, token_ids: Sequence[int]) -> str: ...

    def chat_prompt(self, user_input: str, state: State, options: Mapping[str, Any]) -> str: ...

    def generate(self, prompt: str, state: State, stops: Sequence[str], is_chat: bool) -> Iterator[str]: ...


request_backend: ContextVar[FacadeBackend | None] = ContextVar("request_backend", default=None)
_process: dict[str, FacadeBackend] = {}  # For calls outside a request.
_args = Namespace(verbose=False, multi_user=False, cpu=False, listen=False, share=False, extensions=[])
_settings: dict[str, Any] = {}
_logger = logging.getLogger("modules.extensions")


def connect(backend: FacadeBackend, flags: Mapping[str, object]) -> None:
    _process["backend"] = backend
    vars(_args).update(flags)


def publish_params(name: str, params: Mapping[str, Any]) -> None:
    _settings.update({f"{name}-{key}": value for key, value in params.items()})


def install() -> None:
    for name, members in _members().items():
        if f"modules.{name}" not in sys.modules:
            module = sys.modules[f"modules.{name}"] = _Facade(f"modules.{name}")
            vars(module).update(members)
            setattr(sys.modules["modules"], name, module)


def check_imports(script: ModuleType) -> None:
    """Refuses a script that imports modules.models.

    It means text-generation-webui's, but gets ours, and would fail only at the first use.
    """
    if any(isinstance(value, ModuleType) and value.__name__ == "modules.models" for value in vars(script).values()):
        raise ImportError("modules.models is not text-generation-webui's here", name="modules.models")


def _members() -> dict[str, dict[str, object]]:
    return {
        "shared": {
            "args": _args,
            "settings": _settings,
            "tokenizer": _SharedTokenizer(),
            "logger": _logger,
            "gradio": _NoComponents(),
            "processing_message": "",
            "stop_everything": False,
            "is_chat": lambda: True,
        },
        "chat": {"generate_chat_prompt": _generate_chat_prompt},
        "text_generation": {
            "encode": _encode,
            "decode": _decode,
            "get_encoded_length": lambda prompt: len(_encode(prompt)[0]),
            "get_max_prompt_length": lambda state: state["truncation_length"] - state["max_new_tokens"],
            "generate_reply": _generate_reply,
        },
        "logging_colors": {"logger": _logger},
        "utils": {"gradio": lambda *keys: _NoComponents()[keys]},
        "ui": {},
        "html_generator": {},
    }


class _Facade(ModuleType):
    def __getattr__(self, name: str) -> object:
        if (self.__name__, name) == ("modules.shared", "model_name"):
            return _backend().model_name
        raise AttributeError(f"{self.__name__}.{name} does not exist here; docs/hooks.md lists what does")


class _NoComponents(dict[str, object]):
    def __missing__(self, key: object) -> NoReturn:
        raise HookError(f"It wants the page's own component {key!r} from shared.gradio, which is empty here.")


class _SharedTokenizer:
    def encode(self, text: str, add_special_tokens: bool = True, return_tensors: str | None = None) -> Any:
        ids = _backend().encode(text, add_special_tokens)
        return ids if return_tensors else ids[0].tolist()

    def decode(self, token_ids: Any, **_: object) -> str:
        return _decode(token_ids)

    def __getattr__(self, name: str) -> object:
        if name not in ("bos_token", "eos_token", "bos_token_id", "eos_token_id"):
            raise AttributeError(f"shared.tokenizer.{name} does not exist here; docs/hooks.md lists what does")
        text = _backend().special_tokens.get(name.removesuffix("_id")) or None
        return self.encode(text, add_special_tokens=False)[-1] if text and name.endswith("_id") else text


def _backend() -> FacadeBackend:
    return request_backend.get() or _process["backend"]


def _encode(
    prompt: object, add_special_tokens: bool = True, add_bos_token: bool = True, truncation_length: int | None = None
) -> Any:
    ids = _backend().encode(str(prompt), add_special_tokens and add_bos_token)
    return ids[:, -truncation_length:] if truncation_length else ids


def _decode(output_ids: Any, skip_special_tokens: bool = True) -> str:
    ids = output_ids.tolist() if hasattr(output_ids, "tolist") else output_ids
    return _backend().decode([int(token_id) for token_id in np.ravel(ids)])


def _generate_chat_prompt(user_input: str, state: State, **options: Any) -> object:
    prompt = _backend().chat_prompt(user_input, state, options)
    return (prompt, [prompt]) if options.get("also_return_rows") else prompt


def _generate_reply(
    question: str, state: State, stopping_strings: Sequence[str] | None = None, is_chat: bool = False, **_: object
) -> Iterator[str]:
    return _backend().generate(question, state, stopping_strings or (), is_chat)
