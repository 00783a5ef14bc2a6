"""The one exception that reaches users, and its codes."""

import logging
from enum import StrEnum
from http import HTTPStatus


class ErrorCode(StrEnum):
    """Each code with its HTTP status."""

    status: HTTPStatus

    def __new__(cls, value: str, status: int) -> "ErrorCode":
        member = str.__new__(cls, value)
        member._value_ = value
        member.status = HTTPStatus(status)
        return member

    GRAMMAR_INVALID = "grammar_invalid", 400
    INVALID_PARAMETER = "invalid_parameter", 400
    UNSUPPORTED = "unsupported", 400
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded", 400
    TOKEN_OUT_OF_RANGE = "token_out_of_range", 400
    MODEL_INVALID = "model_invalid", 400
    UNAUTHORIZED = "unauthorized", 401
    FORBIDDEN = "forbidden", 403
    MODEL_NOT_FOUND = "model_not_found", 404
    NOT_FOUND = "not_found", 404
    TOO_LARGE = "too_large", 413
    GRAMMAR_DEAD_END = "grammar_dead_end", 422
    CONSTRAINT_VIOLATED = "constraint_violated", 422
    RATE_LIMITED = "rate_limited", 429
    NON_FINITE_LOGITS = "non_finite_logits", 500
    GENERATION_FAILED = "generation_failed", 500
    OUT_OF_MEMORY = "out_of_memory", 503
    WORKER_CRASHED = "worker_crashed", 503
    WORKER_STALLED = "worker_stalled", 503
    MODEL_UNLOADED = "model_unloaded", 503
    OVERLOADED = "overloaded", 503


# A process of the server died or stalled. Neither the request nor an extension is to blame.
LOST_PROCESS_CODES = frozenset({ErrorCode.WORKER_CRASHED, ErrorCode.WORKER_STALLED})


class GramaryeError(Exception):
    """A failure whose message gives the cause and the next step.

    `details` are extra fields of the API's error object, such as `line` and `column`.
    """

    def __init__(self, code: ErrorCode, message: str, param: str | None = None, **details: int | str) -> None:
        super().__init__(code, message)  # These two and __dict__ are what pickle carries between processes.
        self.code = code
        self.message = message
        self.param = param
        self.details = details

    def __str__(self) -> str:
        return self.message


def as_coded(error: Exception) -> GramaryeError:
    """Wraps an unexpected exception, so that even a bug reaches the client with an error code."""
    if isinstance(error, GramaryeError):
        return error
    logging.getLogger(__name__).error("Unexpected error", exc_info=error)
    message = f"The server failed with {type(error).__name__}: {error}. Its log has the traceback; please report it."
    return GramaryeError(ErrorCode.GENERATION_FAILED, message)


def draft_model_error(error: GramaryeError) -> GramaryeError:
    """Says that the error is about the draft model, since its own words would seem to blame the main one."""
    return GramaryeError(error.code, f"The draft model cannot be used. {error.message}", "model_draft")
