"""The report of an inspection: its fields, how it is built and shown, and the errors that several checks share."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat
from modules.contracts.loader import Footprint, Purpose

logger = logging.getLogger(__name__)

# What a value of the wrong type or size in a model's files can raise, beyond the cases with a message of their own.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_TOOL_CALLS = {"native": "native", "generic": "through generic instructions"}


@dataclass(frozen=True)
class StopToken:
    id: int
    text: str | None  # None where the tokenizer's files do not tell.


@dataclass(frozen=True)
class MemoryEstimate:
    needed_bytes: int  # The weights, and a cache of `context_length` tokens.
    free_bytes: int
    device: str  # "cpu" or "gpu".
    context_length: int


@dataclass(frozen=True)
class DraftReport:
    """The draft model, which has passed its own inspection."""

    path: Path
    loader: str
    footprint: Footprint | None


@dataclass(frozen=True)
class ModelReport:
    """What a model is and whether it can load. Whatever could be read is filled in, even if there is an error."""

    path: Path  # What the loader should open.
    format: str | None = None
    purpose: Purpose = "generation"
    architecture: str | None = None
    quantization: str | None = None
    context_length: int | None = None  # The trained length.
    template_source: str | None = None
    chat_format: ChatFormat | None = None  # `thinks` and `tool_calls` are derived from it, in a sandbox.
    thinks: bool | None = None
    tool_calls: Literal["native", "generic"] | None = None
    sees: bool = False  # Whether it takes pictures, on this loader and with these settings.
    why_blind: str = ""  # Why a GGUF model's vision is unavailable, and how to fix it.
    projector: Path | None = None  # The mmproj file that gives a GGUF model vision.
    projector_bytes: int = 0
    can_download_projector: bool = False  # Its repository has one that is not here.
    stop_tokens: tuple[StopToken, ...] = ()
    footprint: Footprint | None = None
    adapter_bytes: int = 0
    draft: DraftReport | None = None
    loader: str | None = None  # If --loader names one that cannot open the model, this is one that can.
    is_loader_installed: bool = False
    memory: MemoryEstimate | None = None
    warnings: tuple[str, ...] = ()
    error: GramaryeError | None = None  # Set exactly when the model cannot load.


class ReportBuilder:
    """Collects the fields, warnings and error of a report while the checks run."""

    def __init__(self, path: Path) -> None:
        self.report = ModelReport(path)

    def record(self, **fields: Any) -> None:
        self.report = replace(self.report, **fields)

    def warn(self, message: str) -> None:
        self.record(warnings=(*self.report.warnings, message))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Lets the inspection go on after an error. The first error is the report's, and later ones become warnings."""
        try:
            yield
        except GramaryeError as error:
            self._record_error(error)
        except OSError as error:
            where = error.filename or self.report.path
            self._record_error(
                invalid(f"{where} cannot be read: {error.strerror}. Check the path and its permissions.")
            )
        except _MALFORMED as error:
            logger.debug("Inspecting %s failed", self.report.path, exc_info=error)
            cause = f"{type(error).__name__}: {error}"
            self._record_error(invalid(f"{self.report.path} holds a malformed value ({cause}). Download it again."))

    def _record_error(self, error: GramaryeError) -> None:
        if self.report.error is None:
            self.record(error=error.with_traceback(None))
        elif error.message != self.report.error.message:
            self.warn(error.message)


def report_rows(report: ModelReport) -> dict[str, str]:
    """The labels and values that `inspect` and the page show."""
    footprint, memory, draft = report.footprint, report.memory, report.draft
    draft_size = f"{size_text(draft.footprint.weight_bytes)}, " if draft and draft.footprint else ""
    stops = [f"{stop.text} ({stop.id})" if stop.text else str(stop.id) for stop in report.stop_tokens]
    is_generator = footprint and report.purpose == "generation"
    rows = {
        "Path": report.format and report.path,
        "Format": report.format,
        "Purpose": report.purpose if footprint and not report.error else None,
        "Architecture": report.architecture,
        "Quantization": report.quantization or (footprint and "none"),
        "Weights": footprint and size_text(footprint.weight_bytes),
        "Context length": report.context_length,
        "Chat template": report.template_source or (is_generator and "none"),
        "Thinks": report.thinks is not None and ("yes" if report.thinks else "no"),
        "Tool calls": report.tool_calls and _TOOL_CALLS[report.tool_calls],
        "Sees pictures": is_generator and not report.error and ("yes" if report.sees else "no"),
        "Projector": report.projector and f"{report.projector} ({size_text(report.projector_bytes)})",
        "Draft model": draft and f"{draft_size}on {draft.loader}",
        "Stop tokens": ", ".join(stops),
        "Loader": report.loader and f"{report.loader} ({'' if report.is_loader_installed else 'not '}installed)",
        "Memory needed": memory and f"{size_text(memory.needed_bytes)} with a context of {memory.context_length}",
        "Memory free": memory and f"{size_text(memory.free_bytes)} ({memory.device})",
    }
    return {label: str(value) for label, value in rows.items() if value}


def invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.MODEL_INVALID, message)


def unsupported(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.UNSUPPORTED, message)


def wrong_kind(path: Path, kind: str) -> GramaryeError:
    return unsupported(f"{path} is {kind}. Gramarye runs chat, completion and text embedding models; choose one.")


def pickle_refusal(path: Path) -> GramaryeError:
    return invalid(
        f"{path} holds only pickled weights, which can run code when opened. Download its safetensors version, "
        "or add --trust-remote-code if you trust it."
    )


def missing_shards(folder: Path, missing: list[str], count: int) -> GramaryeError:
    share = f"{len(missing)} of the model's {count} shards" if count > 1 else "the model's weights"
    return invalid(f"{folder} is missing {share}: {join_names(missing)}. Download what is missing into that folder.")


def join_names(names: Iterable[str], limit: int = 6) -> str:
    items = list(names)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def size_text(num_bytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if num_bytes >= size:
            return f"{num_bytes / size:,.1f} {unit}"
    return f"{num_bytes} bytes"
