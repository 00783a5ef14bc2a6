"""Puts the failures of the hub's client into words."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import errors, get_token

from modules.catalog.downloads.transfer import as_disk_error, describe
from modules.contracts.errors import ErrorCode, GramaryeError

_SET_TOKEN = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens"


@contextmanager
def explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except GramaryeError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise as_disk_error(error) or GramaryeError(ErrorCode.MODEL_NOT_FOUND, _explain(repo_id, error)) from error


def _explain(repo_id: str, error: Exception) -> str:
    if isinstance(error, errors.HFValidationError):
        return f"{repo_id} is neither on this disk nor a valid Hugging Face id. Check the name."
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_refusal(repo_id, error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    else:  # An HTTP library quotes a header that it cannot send.
        cause = describe(error).replace(token, "***") if (token := get_token()) else describe(error)
    return (
        f"{repo_id} could not be downloaded ({cause}). Connect to the internet and try again, which resumes it, "
        "or load a model folder or GGUF file that is already on this machine."
    )


def _explain_refusal(repo_id: str, error: errors.HfHubHTTPError) -> str:
    has_token, status = bool(get_token()), error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{repo_id}"
        if has_token:
            return f"{repo_id} is gated, and your token (HF_TOKEN) has no access. Accept its terms at {page}."
        return f"{repo_id} is gated. Accept its terms at {page}, and {_SET_TOKEN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        advice = "your token (HF_TOKEN) has no access to it" if has_token else _SET_TOKEN
        return f"{repo_id} is neither on this disk nor on huggingface.co. Check the name; if it is private, {advice}."
    if isinstance(error, errors.DisabledRepoError):
        return f"Hugging Face has disabled {repo_id}. Use another copy of the model."
    if status == HTTPStatus.UNAUTHORIZED:
        return f"The hub did not accept your credentials for {repo_id}. To go on, {_SET_TOKEN}."
    if status == HTTPStatus.FORBIDDEN:
        return (
            f"The hub, or a proxy before it, refused {repo_id} (HTTP 403). Check the name, and what HF_TOKEN may read."
        )
    if status == HTTPStatus.NOT_FOUND:
        return f"The hub does not have {repo_id}, or one of its files (HTTP 404). Check the name."
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"The hub is limiting your requests. Wait a few minutes, or {_SET_TOKEN}; the download will resume."
    return f"The hub answered HTTP {status} for {repo_id}. Try again later; the download will resume."
