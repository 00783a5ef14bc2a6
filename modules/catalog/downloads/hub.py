"""Fetches models from Hugging Face into its cache."""

from pathlib import Path

from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from modules.catalog.locate import weight_files
from modules.contracts.errors import ErrorCode, GramaryeError

_SMALL_FILES = (".json", ".jinja", ".model", "merges.txt")
_LISTING_TIMEOUT_SECONDS = 20


def fetch(repo_id: str) -> Path:
    """Uses the network only when the cache lacks part of the model."""
    try:
        return _whole_cached_copy(repo_id) or _download(repo_id)
    except GramaryeError:
        raise
    except GatedRepoError as error:
        raise _not_found(f"{repo_id} is gated. Accept its terms on huggingface.co and set HF_TOKEN.") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        message = f"{repo_id} is neither on this disk nor on huggingface.co. Check the name; if private, set HF_TOKEN."
        raise _not_found(message) from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise _not_found(
            f"{repo_id} could not be downloaded ({cause}). Connect to the internet and load it again, "
            "or load a model folder or GGUF file that is already on this machine."
        ) from error


def _whole_cached_copy(repo_id: str) -> Path | None:
    config = try_to_load_from_cache(repo_id, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_tokenizer = any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    return folder if has_tokenizer and all(path.is_file() for path in weight_files(folder)) else None


def _download(repo_id: str) -> Path:
    siblings = HfApi().model_info(repo_id, timeout=_LISTING_TIMEOUT_SECONDS).siblings or []
    names = [sibling.rfilename for sibling in siblings if "/" not in sibling.rfilename]
    weights = [name for name in names if name.startswith("model") and name.endswith(".safetensors")]
    if not weights or "config.json" not in names:
        raise GramaryeError(
            ErrorCode.MODEL_INVALID,
            f"{repo_id} holds no safetensors model with a config.json. "
            "If it holds GGUF files, download one into the models folder and load that.",
        )
    # Weights come last, so a cache that has them has everything.
    snapshot_download(repo_id, allow_patterns=[name for name in names if name.endswith(_SMALL_FILES)])
    return Path(snapshot_download(repo_id, allow_patterns=weights))


def _not_found(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)
