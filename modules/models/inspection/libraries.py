"""What the installed back ends know, read from their files: importing them takes seconds, and some need a GPU."""

import os
import re
from importlib import metadata, util
from pathlib import Path

UPGRADE_TRANSFORMERS = "Run: pip install --upgrade transformers. If that is not enough, try a GGUF of the model."
UPGRADE_LLAMA_CPP = (
    "Update Gramarye and run python3 scripts/start.py --install llama-cpp to upgrade it, "
    "or use the model's safetensors version."
)
_TABLE = re.compile(r"^(MODEL_\w*MAPPING_NAMES) = OrderedDict\((.*?)^\)", re.MULTILINE | re.DOTALL)
_TABLE_KEY = re.compile(r'(?:^ {8}|\[)\(\s*"([^"]+)"', re.MULTILINE)


def version_of(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


class TransformersTables:
    """The model types of each auto class. All are empty where the library's layout is not the one we know."""

    def __init__(self) -> None:
        tables = _TABLE.findall(_source("transformers", "models/auto/modeling_auto.py"))
        self._types = {name: set(_TABLE_KEY.findall(body)) for name, body in tables}
        if "llama" not in self._types.get("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", ()):
            self._types = {}

    @property
    def is_readable(self) -> bool:
        return bool(self._types)

    def knows(self, model_type: str | None) -> bool:
        return any(model_type in types for types in self._types.values())

    def has(self, task: str, model_type: str | None) -> bool:
        return model_type in self._types.get(f"MODEL_FOR_{task}_MAPPING_NAMES", ())


def transformers_code_matches(model_type: str, pattern: str) -> bool:
    module = model_type.replace("-", "_").removesuffix("_text")
    if re.search(r"self\.\w+ (//|\*)= ", _source("transformers", f"models/{module}/configuration_{module}.py")):
        return False  # It scales what config.json says.
    return bool(re.search(pattern, _source("transformers", f"models/{module}/modeling_{module}.py")))


def transformers_knows_quantization(method: str) -> bool | None:
    source = _source("transformers", "quantizers/auto.py")
    return f'"{method}' in source if '"gptq"' in source else None


def exllama_knows(package: str, class_name: str) -> bool | None:
    folder = _package_folder(package)
    files = [*folder.glob("architecture.py"), *folder.glob("architecture/*.py")] if folder else []
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    return f'"{class_name}"' in source if '"LlamaForCausalLM"' in source else None


def llama_cpp_knows(architecture: str) -> bool | None:
    for library in _llama_cpp_libraries():
        if re.fullmatch(r"(lib)?llama\.(so|dylib|dll)", library.name):
            code = library.read_bytes()
            # Only the end is matched, because a linker stores "bert" as the tail of "nomic-bert".
            return architecture.encode() + b"\0" in code if b"starcoder2\0" in code else None
    return None


def llama_cpp_type_count() -> int | None:
    match = re.search(r"^GGML_TYPE_COUNT = (\d+)", _source("llama_cpp", "llama_cpp.py"), re.MULTILINE)
    return int(match[1]) if match else None


def is_built_for_cpu(packages: tuple[str, ...]) -> bool:
    """Such a build leaves a GPU unused."""
    if "llama-cpp-python" in packages:
        names = [library.name for library in _llama_cpp_libraries()]
        return bool(names) and not any("cuda" in name or "vulkan" in name for name in names)
    return "transformers" in packages and (version_of("torch") or "").endswith("+cpu")


def _llama_cpp_libraries() -> list[Path]:
    package = _package_folder("llama_cpp")
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or (package and package / "lib")
    return sorted(Path(folder).glob("*")) if folder else []


def _source(package: str, name: str) -> str:
    folder = _package_folder(package)
    return (folder / name).read_text(encoding="utf-8") if folder and os.path.isfile(folder / name) else ""


def _package_folder(package: str) -> Path | None:
    spec = util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None
