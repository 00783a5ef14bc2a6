"""Names what a file or folder is when it is no model that a loader opens."""

from pathlib import Path

from modules.catalog.inspection.files import first_bytes
from modules.catalog.inspection.findings import invalid, listed, unsupported, wrong_kind
from modules.contracts.errors import GramaryeError

_TAKE_ANOTHER = "Download the model's Hugging Face (safetensors) or GGUF version instead."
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


def is_weights_name(path: Path) -> bool:
    return path.suffix == ".safetensors" or path.match("pytorch_model*")


def explain_file(path: Path, neighbours: list[Path]) -> GramaryeError:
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
    """For one without config.json."""
    names = [file.name for file in files]
    holds = f"it holds {listed(names)}" if names else "it is empty"
    if "model_index.json" in names:
        return wrong_kind(folder, "a diffusion model, which makes images, sound or video")
    if "params.json" in names or any(name.startswith("consolidated") for name in names):
        return _native_layout(folder, names)
    if any(name.startswith("adapter_model") for name in names):
        return invalid(
            f"{folder} is a LoRA adapter that lacks its adapter_config.json; {holds}. "
            "Download that file too, then use --model BASE --lora with this folder."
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
    for file in files:
        if runtime := _OTHER_RUNTIMES.get(file.suffix.lower()):
            return unsupported(
                f"{path} is a model in the {runtime} format ({file.name}), which no loader opens. " + _TAKE_ANOTHER
            )
        if file.suffix.lower() in _ARCHIVE_SUFFIXES:
            return invalid(f"{file} is an archive. Unpack it, and name the folder or GGUF file that it holds.")
        if file.suffix.lower() in (".bin", ".ggml") and file.is_file() and first_bytes(file, 4) in _OLD_GGML_MAGICS:
            return explain_file(file, files)
    return None


def _native_layout(folder: Path, names: list[str]) -> GramaryeError:
    is_mistral = any(name in ("tekken.json", "consolidated.safetensors", "tokenizer.model.v3") for name in names)
    vendor, example = (
        ("Mistral", "mistralai/Mistral-7B-Instruct-v0.3") if is_mistral else ("Meta", "meta-llama/Llama-2-7b-chat-hf")
    )
    start = f"{folder} has no config.json: it holds {listed(names)}, which is {vendor}'s native layout."
    if (folder.parent / "config.json").is_file():
        return invalid(f"{start} The Hugging Face version is one folder up: name {folder.parent} instead.")
    return invalid(
        f"{start} No loader reads that. Download the repository in the Hugging Face format, which has config.json "
        f"and *.safetensors and whose name may end in -hf (such as {example}), or a GGUF of the model."
    )
