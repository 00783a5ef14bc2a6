"""Runs extensions' token-level hooks in the worker. Whatever they return, the sampler gets a row that it can draw from.

Their results are checked on the logits' device. The checks' flags are copied to the host with the step's tokens, so
they add no synchronization.
"""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from modules.compat import facade
from modules.contracts.extension_code import ExtensionCode
from modules.contracts.extensions import DecodeContext, RowHook
from modules.contracts.generation import ExtensionFailed, GenerationRequest
from modules.contracts.loader import Loader
from modules.plugins.discovery import import_script, params_of
from modules.plugins.hooks import HookError, call_with_accepted, expect, failure_text, plain_items
from modules.sampling.chain import DeviceCheck
from modules.sampling.samplers import bounded, sanitize
from modules.sampling.transfers import upload

_Hook = tuple[ExtensionCode, str, RowHook]


class WorkerScripts:
    """The extensions that this worker has imported. It also serves their calls of `modules.text_generation`.

    Their setup() does not run here: it is written for the server, where it may open ports or load models.
    """

    def __init__(self, loader: Loader, model_name: str = "") -> None:
        self.loader = loader
        self.model_name = model_name
        self.special_tokens: Mapping[str, str] = loader.chat_format.special_tokens
        self._modules: dict[str, tuple[ExtensionCode, ModuleType]] = {}
        self._lock = threading.Lock()

    def module(self, code: ExtensionCode) -> ModuleType:
        with self._lock:
            facade.connect(self, {})
            if code.name not in self._modules or self._modules[code.name][0] != code:
                self._modules[code.name] = code, import_script(code)
            module = self._modules[code.name][1]
            params_of(module).update(code.params)
            facade.publish_params(code.name, code.params)
            return module

    def encode(self, text: str, add_bos: bool) -> Any:
        ids = self.loader.tokenize(text)
        return torch.tensor([self.loader.vocabulary.with_bos(ids) if add_bos else ids], dtype=torch.long)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.loader.vocabulary.spell(token_ids).decode(errors="replace")

    def chat_prompt(self, *_: object) -> NoReturn:
        raise HookError("It asked for a prompt or a reply in the worker, which only hooks in the server can do.")

    generate = chat_prompt


class WorkerHooks:
    """One request's hooks."""

    def __init__(self, scripts: WorkerScripts, request: GenerationRequest) -> None:
        self.warnings: dict[str, None] = {}
        self._loader = scripts.loader
        self._state = dict(request.state)
        self._failures: list[ExtensionFailed] = []
        self._modules: dict[ExtensionCode, ModuleType] = {}  # An extension that fails is removed.
        self._notes: dict[str, dict[str, Any]] = {}
        self._before_mask_hooks: list[_Hook] = []
        self._after_mask_hooks: list[_Hook] = []
        # The hooks' result for the latest position. A position may be sampled twice, but the hooks must run only once.
        self._latest: tuple[int, Tensor] | None = None
        self._checks: list[DeviceCheck] = []
        for code in request.extensions:
            with self._catching_failure(code, "at import in the model's worker"):
                self._modules[code] = scripts.module(code)

    def take_failures(self) -> list[ExtensionFailed]:
        failures, self._failures = self._failures, []
        return failures

    def take_checks(self) -> list[DeviceCheck]:
        checks, self._checks = self._checks, []
        return checks

    def notes(self) -> dict[str, dict[str, Any]]:
        return {name: plain_items(notes) for name, notes in self._notes.items() if notes}

    def modify_prompt(self, prompt: object, tokens: list[int]) -> list[int]:
        for code, hook in self._hooks_named("tokenizer_modifier"):
            with self._catching_failure(code, "in tokenizer_modifier()"):
                prompt, input_ids, input_embeds = hook(self._state, prompt, torch.tensor([tokens]), None)
                if input_embeds is not None:
                    raise HookError("It gave input_embeds, and the loaders here take only token ids.")
                tokens = self._checked_ids(input_ids)
        return tokens

    def start(self, prompt: Sequence[int], logits_device: torch.device) -> None:
        for code, hook in self._hooks_named("logits_processor_modifier"):
            with self._catching_failure(code, "in logits_processor_modifier()"):
                processors: list[Any] = []
                result = call_with_accepted(hook, processors, upload(np.array([prompt], np.int64), logits_device))
                for processor in processors or result or ():
                    self._before_mask_hooks.append(
                        (code, "a logits processor", partial(_call_logits_processor, processor))
                    )
        for name, hooks in (("logits_hook", self._before_mask_hooks), ("sampler", self._after_mask_hooks)):
            for code, hook in self._hooks_named(name):
                notes = self._notes.setdefault(code.name, {})
                context = DecodeContext(
                    self._state, tuple(prompt), self._loader.vocabulary, self._loader.tokenize, notes
                )
                with self._catching_failure(code, f"in {name}()"):
                    if (row_hook := call_with_accepted(hook, context)) is not None:
                        hooks.append((code, f"its {name}", row_hook))
        self._before_mask_hooks.sort(key=lambda hook: [*self._modules, hook[0]].index(hook[0]))

    @property
    def changes_rows(self) -> bool:
        return bool(self._before_mask_hooks or self._after_mask_hooks)

    def before_mask(self, scores: Tensor, history: Sequence[int], upper_bounds: Tensor) -> Tensor:
        if not self._before_mask_hooks:
            return scores
        if self._latest is None or self._latest[0] != len(history):
            changed = scores.clone()
            for hook in self._before_mask_hooks:
                changed = self._run(hook, changed, history)
            self._latest = len(history), changed
        return self._unless_empty(self._latest[1].minimum(upper_bounds), scores, self._before_mask_hooks)

    def after_mask(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        for hook in self._after_mask_hooks:
            changed = self._run(hook, scores, history)
            changed = bounded(changed, scores).masked_fill(changed == -math.inf, -math.inf)
            scores = self._unless_empty(changed, scores, [hook])
        return scores

    def _run(self, hook: _Hook, scores: Tensor, history: Sequence[int]) -> Tensor:
        code, kind, function = hook
        if code in self._modules:
            with self._catching_failure(code, f"in {kind}"):
                row = expect(function(scores.clone(), tuple(history)), Tensor).detach().to(scores)
                if row.shape != scores.shape:
                    raise HookError(f"It gave scores of shape {tuple(row.shape)} for {len(scores)} tokens.")
                has_nan = (row.isnan() & scores.isfinite()).any()
                self._checks.append(
                    DeviceCheck(has_nan, partial(self._fail, code, f"in {kind}", HookError("It gave NaN.")))
                )
                return torch.where(has_nan, scores, sanitize(row))
        return scores

    def _unless_empty(self, changed: Tensor, scores: Tensor, hooks: Sequence[_Hook]) -> Tensor:
        is_empty = changed.amax() == -math.inf
        self._checks.append(DeviceCheck(is_empty, partial(self._warn_of_empty_row, hooks)))
        return torch.where(is_empty, scores, changed)

    def _warn_of_empty_row(self, hooks: Sequence[_Hook]) -> None:
        names = " or ".join(dict.fromkeys(code.name for code, _, _ in hooks))
        self.warnings[f"The extension {names} ruled out every allowed token, and was ignored at that step."] = None

    def _checked_ids(self, input_ids: Any) -> list[int]:
        ids, limit = torch.as_tensor(input_ids), self._loader.vocabulary.num_embeddings
        is_one_row = ids.numel() > 0 and ids.dim() > 0 and ids.numel() == ids.shape[-1]
        if not is_one_row or ids.is_floating_point() or ids.min() < 0 or ids.max() >= limit:
            raise HookError(f"Its input_ids must be one row of ids from 0 to {limit - 1}.")
        return [int(token_id) for token_id in ids.flatten().tolist()]

    def _hooks_named(self, name: str) -> list[tuple[ExtensionCode, Callable[..., Any]]]:
        return [(code, hook) for code, module in self._modules.items() if callable(hook := getattr(module, name, None))]

    @contextmanager
    def _catching_failure(self, code: ExtensionCode, where: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Also sys.exit(), which would end the worker.
            self._fail(code, where, error)

    def _fail(self, code: ExtensionCode, where: str, error: BaseException) -> None:
        self._modules.pop(code, None)
        if all(failure.name != code.name for failure in self._failures):
            self._failures.append(ExtensionFailed(code.name, failure_text(code, where, error)))


def _call_logits_processor(processor: Callable[[Tensor, Tensor], Any], row: Tensor, history: Sequence[int]) -> Tensor:
    input_ids = upload(np.array([history], np.int64), row.device)
    return expect(processor(input_ids, row[None]), Tensor).squeeze(0)
