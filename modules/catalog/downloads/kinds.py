"""Quick judgements of what a model is, where a full inspection would be too slow or too late."""

import posixpath
from pathlib import Path

from modules.catalog.downloads.selection import Listing, Selection
from modules.catalog.inspection.files import read_object
from modules.catalog.inspection.hf_config import HfConfig
from modules.catalog.inspection.hf_purpose import find_purpose
from modules.catalog.inspection.libraries import TransformersTables
from modules.contracts.errors import ErrorCode, GramaryeError

_GGUF_START_BYTES = 2**16


def is_text_model(path: Path, tables: TransformersTables) -> bool:
    if not path.is_dir():
        with path.open("rb") as file:  # Image models and adapters have no vocabulary.
            return b"tokenizer.ggml." in file.read(_GGUF_START_BYTES)
    if not (path / "config.json").is_file():
        return False
    try:
        find_purpose(path, HfConfig(read_object(path / "config.json")), tables)
    except GramaryeError:  # It says what other kind of model this is.
        return False
    return True


def refuse_remote_code(listing: Listing, selection: Selection) -> None:
    """Before the weights are fetched. Many models carry code that transformers no longer needs."""
    if (name := posixpath.join(selection.entry, "config.json")) not in selection.files:
        return
    config = HfConfig(listing.read_json(name))
    if not config.section("auto_map") or config.section("quantization_config"):  # ExLlama may know a quantized one.
        return
    if (tables := TransformersTables()).is_readable and not tables.knows(config.model_type):
        raise GramaryeError(
            ErrorCode.UNSUPPORTED,
            f"{listing.source} needs its own Python code, since transformers does not know the architecture "
            f"{config.model_type}. Read its .py files, and add --trust-remote-code if you trust them.",
        )
