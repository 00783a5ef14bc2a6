"""Checks that a loaded model works, and turns a back end's exceptions into errors for users."""

import logging
import re
import time
from collections.abc import Sequence
from importlib import metadata

import torch

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem, Loader, LoaderSpec, Logits
from modules.sampling.processor import DTYPE_ADVICE

logger = logging.getLogger(__name__)

_SAMPLE_TEXT = "one two\nthree"
_NO_MEMORY = re.compile(r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.I)


def trial_pass(loader: Loader, slot: int) -> tuple[float, torch.device]:
    """Runs a prefill and one decode in an empty slot. Returns the decode's seconds and the logits' device."""
    vocabulary = loader.vocabulary
    token_id = next((i for i in loader.tokenize(_SAMPLE_TEXT) if i < vocabulary.num_embeddings), 0)
    loader.forward([ForwardItem(slot, [token_id] * 2, num_logit_rows=0)])
    began = time.monotonic()
    logits = torch.as_tensor(loader.forward([ForwardItem(slot, [token_id], num_logit_rows=1)])[0])
    if logits.shape != (1, vocabulary.width):
        raise ValueError(f"forward gave logits of shape {tuple(logits.shape)}, not (1, {vocabulary.width})")
    if not logits.isfinite().any():
        message = f"The model gave only non-finite logits (NaN or infinity) in a trial pass. {DTYPE_ADVICE}"
        raise GramaryeError(ErrorCode.NON_FINITE_LOGITS, message)
    seconds = time.monotonic() - began
    loader.rewind(slot, 0)
    return seconds, logits.device


def require_logit_rows(items: Sequence[ForwardItem], outputs: Sequence[Logits]) -> None:
    """Raises if a loader returned too few rows of logits, since a request would wait for them for ever."""
    for item, rows in zip(items, outputs, strict=True):
        if item.num_logit_rows and len(rows) < item.num_logit_rows:
            raise ValueError(f"forward gave {len(rows)} rows of logits, not the {item.num_logit_rows} asked for")


def vocabulary_warnings(loader: Loader) -> list[str]:
    warnings = []
    spelled = loader.vocabulary.spell(loader.tokenize(_SAMPLE_TEXT)).decode(errors="replace")
    if spelled.removeprefix(" ") != _SAMPLE_TEXT:
        warnings.append(
            f"The tokenizer turns {_SAMPLE_TEXT!r} into {spelled!r}, so some text cannot be read or written. "
            "Check that the tokenizer files belong to this model."
        )
    if not loader.vocabulary.stop_ids:
        warnings.append("The model has no usable stop token, so a reply ends only at a limit or the grammar's end.")
    return warnings


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)[:1000]))


def explain_failure(error: BaseException, spec: LoaderSpec) -> GramaryeError:
    if isinstance(error, GramaryeError):
        return error
    logger.error("The %s loader raised", spec.name, exc_info=error)  # Shown with --verbose.
    cause = f"{type(error).__name__}: {str(error).strip()[:1000]}"
    if is_out_of_memory(error):
        advice = "Lower --ctx-size or --parallel, or use a smaller model or quantization."
        return GramaryeError(ErrorCode.OUT_OF_MEMORY, f"The model ran out of memory ({cause}). {advice}")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in dict.fromkeys([*spec.packages, "torch"]))
    return GramaryeError(
        ErrorCode.GENERATION_FAILED,
        f"The {spec.name} loader failed with {cause} (running {versions}). "
        "Try the versions in requirements.txt or another loader; --verbose shows the traceback.",
    )
