"""Opens a model's files, and explains the ones that are not what they should be.

A failed download can leave a Git LFS pointer or a web page under a model file's name, and people download models in
formats that no loader opens.
"""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from modules.contracts.errors import GramaryeError
from modules.models.inspection.report import invalid, join_names, size_text, unsupported, wrong_kind

_MAX_TEXT_BYTES = 2**27
_SNIFFED_BYTES = 512
_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec")
_WEB_PAGE = re.compile(rb"<(!doctype|html|head|body|meta|script|title|\?xml|!--)", re.IGNORECASE)
_SERVER_REPLY = re.compile(
    rb'\{\s*"error"\s*:|(entry|repository|revision) not found|(404:? )?not found|invalid (username|credentials)'
    rb"|access to model|(temporary |found\. )redirect",
    re.IGNORECASE,
)
_DOWNLOAD_ADVICE = "fetch the model in the Models tab or with: python3 scripts/start.py download OWNER/NAME"

_OTHER_VERSION_ADVICE = "Download the model's Hugging Face (safetensors) or GGUF version instead."
_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".zst", ".7z", ".rar", ".bz2")
_OTHER_RUNTIMES = {
    ".onnx": "ONNX",
    ".h5": "TensorFlow",
    ".keras": "Keras",
    ".tflite": "TensorFlow Lite",
    ".msgpack": "Flax",
    ".nemo": "NeMo",
    ".npz": "MLX or NumPy",
    ".mlpackage": "Core ML",
    ".mlmodel": "Core ML",
    ".engine": "TensorRT",
    ".llamafile": "llamafile",
}


def open_checked(path: Path) -> BinaryIO:
    """Opens the file, unless it is an unfinished download or a placeholder for the real file."""
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise _not_a_file(path)
    if is_present(path.with_name(f"{path.name[:200]}.aria2")):  # aria2 preallocates, so size proves nothing.
        raise invalid(f"{path} is an unfinished download. Let aria2 finish it; if it has, delete the .aria2 file.")
    with path.open("rb") as file:
        _refuse_placeholder(path, file.read(_SNIFFED_BYTES))
    return path.open("rb")


def first_bytes(path: Path, count: int) -> bytes:
    with open_checked(path) as file:
        return file.read(count)


def is_present(path: Path) -> bool:
    """A broken link counts, so that it is reported as one."""
    return os.path.lexists(path)


def read_whole(path: Path) -> bytes:
    with open_checked(path) as file:
        if (size := path.stat().st_size) > _MAX_TEXT_BYTES:
            raise invalid(f"{path} holds {size_text(size)}, far too much for such a file. Download it again.")
        return file.read()


def read_json(path: Path) -> Any:
    data = read_whole(path)
    advice = "Correct it, or download it again."
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        near = " ".join(error.doc[error.pos : error.pos + 20].split())
        where = f"line {error.lineno}, column {error.colno}, at {repr(near) if near else 'its end'}"
        rule = " JSON allows no comments, and no comma before a closing bracket." if near[:1] in tuple("/#}]") else ""
        raise invalid(f"{path} is not valid JSON ({error.msg}: {where}).{rule} {advice}") from error
    except (ValueError, RecursionError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else "a value is too long or too deep"
        raise invalid(f"{path} is not valid JSON: {cause}. {advice}") from error


def read_object(path: Path) -> dict[str, Any]:
    """Reads a JSON object. A missing file counts as an empty one."""
    value = read_json(path) if is_present(path) else {}
    if not isinstance(value, dict):
        raise invalid(f"{path} should hold a JSON object, in braces. Correct it, or download it again.")
    return value


def require_plain_utf8(path: Path) -> None:
    """Refuses UTF-16 and byte order marks, which Windows editors write. Inspection reads them, but loaders do not."""
    if path.is_file() and (encoding := json.detect_encoding(first_bytes(path, 4))) != "utf-8":
        found = "starts with a byte order mark" if encoding == "utf-8-sig" else f"is saved as {encoding[:6].upper()}"
        raise invalid(f"{path} {found}, which the loader cannot read. Save it as UTF-8 without a BOM.")


def is_weights_name(path: Path) -> bool:
    return path.suffix == ".safetensors" or path.match("pytorch_model*")


def truncated_error(path: Path, expected_bytes: int, advice: str = "Download it again.") -> GramaryeError:
    size = path.stat().st_size
    sizes = f"it has {size:,} bytes, but its header describes {expected_bytes:,}"
    return invalid(f"{path} is truncated: {sizes} ({100 * size // expected_bytes}% is there). {advice}")


def explain_file(path: Path, neighbours: list[Path]) -> GramaryeError:
    """The error for a file that is not a model."""
    head = first_bytes(path, 9)
    if head[:4] in _OLD_GGML_MAGICS:
        return unsupported(f"{path} is in the old GGML format, which llama.cpp no longer reads. Download a GGUF of it.")
    if path.suffix.lower() == ".gguf":
        found = "a safetensors file" if head[8:] == b"{" else f"a file that starts with {head[:4]!r}"
        return invalid(
            f"{path} is not a GGUF file but {found}. If it is a later piece of a byte-split file, "
            "join the pieces with cat; otherwise download it again."
        )
    if path.name == "params.json" or path.name.startswith("consolidated"):
        return explain_folder(path.parent, neighbours)
    if path.suffix.lower() in (".safetensors", ".bin", ".pth", ".pt", ".ckpt"):
        return invalid(
            f"{path} holds weights alone: there is no config.json beside it. "
            "Download the model's whole repository into one folder, and name that folder."
        )
    return other_format(path, [path]) or invalid(
        f"{path} is not a model. Name a GGUF file, or a folder that holds config.json and the weights."
    )


def explain_folder(folder: Path, files: list[Path]) -> GramaryeError:
    """The error for a folder that has no config.json."""
    names = [file.name for file in files]
    holds = f"it holds {join_names(names)}" if names else "it is empty"
    if "model_index.json" in names:
        return wrong_kind(folder, "a diffusion model, which makes images, sound or video")
    if "params.json" in names or any(name.startswith("consolidated") for name in names):
        return _native_layout(folder, names)
    if any(name.startswith("adapter_model") for name in names):
        return invalid(
            f"{folder} is a LoRA adapter that lacks its adapter_config.json; {holds}. "
            "Download that file too, then add it to its base in the Models tab, "
            "or use --model BASE --lora with this folder."
        )
    if misnamed := [name for name in names if name.lower().startswith("config.")]:
        return invalid(
            f"{folder} has no config.json, but it has {misnamed[0]}. If that is the model's JSON "
            "configuration, rename it; otherwise download config.json from the model's repository."
        )
    start = f"{folder} has no config.json and no GGUF file; {holds}."
    if weights := next(filter(is_weights_name, files), None):
        try:
            first_bytes(weights, 1)
        except GramaryeError as error:
            return invalid(f"{start} Besides, {error}")
        return invalid(f"{start} Download config.json and the tokenizer from the model's repository into it.")
    return other_format(folder, files) or invalid(f"{start} Name the folder of a whole model, or a GGUF file.")


def other_format(path: Path, files: list[Path]) -> GramaryeError | None:
    """The error for an archive or another runtime's model, if `files` hold one."""
    for file in files:
        if runtime := _OTHER_RUNTIMES.get(file.suffix.lower()):
            return unsupported(
                f"{path} is a model in the {runtime} format ({file.name}), which no loader opens. "
                + _OTHER_VERSION_ADVICE
            )
        if file.suffix.lower() in _ARCHIVE_SUFFIXES:
            return invalid(f"{file} is an archive. Unpack it, and name the folder or GGUF file that it holds.")
        if file.suffix.lower() in (".bin", ".ggml") and file.is_file() and first_bytes(file, 4) in _OLD_GGML_MAGICS:
            return explain_file(file, files)
    return None


def _not_a_file(path: Path) -> GramaryeError:
    if path.exists():
        return invalid(f"{path} is not a regular file. Replace it with the model's file of that name.")
    if path.is_symlink():
        return invalid(
            f"{path} is a broken link to {path.readlink()}. A folder copied out of the Hugging Face cache loses its "
            "files this way: copy it with cp -rL, or download the model again."
        )
    return invalid(f"{path} is missing. Check the path, or download the model again.")


def _refuse_placeholder(path: Path, head: bytes) -> None:
    if not head:
        raise invalid(f"{path} is empty (0 bytes): its download failed, or the disk was full. Download it again.")
    if not head.strip(b"\0"):
        raise invalid(f"{path} starts with nothing but zeros: its download has not finished. Download it again.")
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if _LFS_POINTER.match(text):
        raise invalid(
            f"{path} is a Git LFS pointer, not the file itself. Run git lfs pull in its folder, or {_DOWNLOAD_ADVICE}"
        )
    if _WEB_PAGE.match(text):
        advice = "Use a link with /resolve/ in place of /blob/ (and HF_TOKEN for a gated model), or"
        raise invalid(f"{path} is a saved web page (HTML), not a model's file. {advice} {_DOWNLOAD_ADVICE}")
    if _SERVER_REPLY.match(text):
        reply = " ".join(text[:120].decode(errors="replace").split())
        raise invalid(
            f"{path} holds a server's reply ({reply!r}), not a model's file. Check the link, or {_DOWNLOAD_ADVICE}"
        )


def _native_layout(folder: Path, names: list[str]) -> GramaryeError:
    is_mistral = any(name in ("tekken.json", "consolidated.safetensors", "tokenizer.model.v3") for name in names)
    vendor, example = (
        ("Mistral", "mistralai/Mistral-7B-Instruct-v0.3") if is_mistral else ("Meta", "meta-llama/Llama-2-7b-chat-hf")
    )
    start = f"{folder} has no config.json: it holds {join_names(names)}, which is {vendor}'s native layout."
    if (folder.parent / "config.json").is_file():
        return invalid(f"{start} The Hugging Face version is one folder up: name {folder.parent} instead.")
    return invalid(
        f"{start} No loader reads that. Download the repository in the Hugging Face format, which has config.json "
        f"and *.safetensors and whose name may end in -hf (such as {example}), or a GGUF of the model."
    )
