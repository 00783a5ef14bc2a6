"""Reads the models that Ollama has downloaded, and never writes to its folders.

A model is a manifest at HOST/NAMESPACE/MODEL/TAG. Its layers, such as the GGUF file, are blobs named by their digests.
"""

import logging
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from modules.contracts.errors import GramaryeError
from modules.models.inspection.files import read_json, read_object, read_whole
from modules.models.inspection.report import invalid

logger = logging.getLogger(__name__)

# Where Ollama's service keeps its models if it was installed by Ollama's script, by a distribution or as a snap.
_SERVICE_FOLDERS = (
    *("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama/models"),
    *("/var/lib/ollama", "/var/snap/ollama/common/models"),
)
_MANIFEST_TREES = ("manifests-v2", "manifests")  # A newer Ollama keeps both, and reads the first.
_OWN_HOSTS = ("registry.ollama.ai", "ollama.com")
_PART = r"\w[\w.%:-]{0,349}"
_NAME = re.compile(rf"(?:{_PART}/){{0,2}}(?P<model>\w[\w.-]{{0,349}}):\w[\w.-]{{0,79}}", re.ASCII)
_LAYER_TYPE = "application/vnd.ollama.image."
_MAX_MANIFEST_BYTES = 2**20


class _Reference(BaseModel):
    media_type: str = Field("", alias="mediaType")
    digest: str = Field(pattern=r"^sha256[:-][0-9a-fA-F]{64}$")
    format: str = ""  # These two are for the entries of a manifest list.
    runner: str = ""

    def blob_in(self, folder: Path) -> Path:
        return folder / "blobs" / self.digest.replace(":", "-")


class _Manifest(BaseModel):
    layers: list[_Reference] | None = None
    manifests: list[_Reference] = Field(default_factory=list)  # Builds of one model, such as for MLX and llama.cpp.


@dataclass(frozen=True)
class Modelfile:
    """The Modelfile's defaults for every request."""

    system: str
    messages: list[Any]
    parameters: dict[str, Any]


@dataclass(frozen=True)
class OllamaModel:
    name: str
    layers: dict[str, list[Path]]  # By kind.

    @property
    def path(self) -> Path:
        return self.layers["model"][0]

    @property
    def projector(self) -> Path | None:
        return self._layer("projector")

    @property
    def adapters(self) -> list[Path]:
        return self.layers.get("adapter", [])

    def modelfile(self) -> Modelfile:
        system, messages, parameters = map(self._layer, ("system", "messages", "params"))
        examples = read_json(messages) if messages else []
        if not isinstance(examples, list):
            raise invalid(f"The messages of {self.name}, in {messages}, are not a list. Pull it again with Ollama.")
        text = read_whole(system).decode(errors="replace") if system else ""
        return Modelfile(text, examples, read_object(parameters) if parameters else {})

    def _layer(self, kind: str) -> Path | None:
        return next(iter(self.layers.get(kind, ())), None)


def ollama_models(named_in: str | None = None) -> list[str]:
    """`named_in` leaves out the models whose name is not in that text, which saves reading their manifests."""
    return sorted({model.name for model in _models("*", named_in)}, key=str.lower)


def find_ollama_model(name: str) -> OllamaModel | None:
    """Takes a name as it is listed, with its tag."""
    match = _NAME.fullmatch(name)
    return match and next((model for model in _models(match["model"]) if model.name == name), None)


def ollama_folders() -> list[Path]:
    if moved := os.environ.get("OLLAMA_MODELS", "").strip("\"' "):
        return [Path(os.path.expanduser(moved)).absolute()]
    services = _SERVICE_FOLDERS if sys.platform == "linux" else ()
    return [Path(os.path.expanduser("~/.ollama/models")), *map(Path, services)]


def _models(pattern: str, named_in: str | None = None) -> Iterator[OllamaModel]:
    trees = [folder / tree for folder in ollama_folders() for tree in _MANIFEST_TREES]
    for tree in filter(os.path.isdir, trees):
        folders = tree.glob(f"*/*/{pattern}")
        named = (folder for folder in folders if named_in is None or folder.name.casefold() in named_in.casefold())
        for path in (path for folder in named for path in folder.glob("*")):
            if not _NAME.fullmatch(name := _name_of(path)):  # Such as .DS_Store.
                continue
            try:
                if layers := _read_layers(path, tree.parent):
                    yield OllamaModel(name, layers)
            except (GramaryeError, OSError) as error:
                _report_skipped(name, str(error))


def _name_of(manifest: Path) -> str:
    """As `ollama list` shows it."""
    host, namespace, model, tag = manifest.parts[-4:]
    owners = [host, namespace] if host not in _OWN_HOSTS else [namespace] * (namespace != "library")
    return f"{'/'.join([*owners, model])}:{tag}"


def _read_layers(path: Path, folder: Path) -> dict[str, list[Path]]:
    """Empty for a model that has no GGUF file here, such as one in Ollama's cloud or one for MLX."""
    manifest = _read_manifest(path)
    builds = sorted(manifest.manifests, key=lambda build: build.runner != "llamacpp")
    blobs = (build.blob_in(folder) for build in builds if build.format == "gguf")
    if downloaded := next(filter(os.path.isfile, blobs), None):
        manifest = _read_manifest(downloaded)
    layers: dict[str, list[Path]] = {}
    for layer in manifest.layers or ():
        layers.setdefault(layer.media_type.removeprefix(_LAYER_TYPE), []).append(layer.blob_in(folder))
    for blob in (blob for kind in ("model", "projector", "adapter") for blob in layers.get(kind, ())):
        if not blob.is_file():
            raise invalid(f"Its file {blob} is missing. Pull it again with Ollama.")
    return layers if "model" in layers else {}


def _read_manifest(path: Path) -> _Manifest:
    if path.stat().st_size > _MAX_MANIFEST_BYTES:
        raise invalid(f"{path} is too large to be a manifest.")
    try:
        return _Manifest.model_validate(read_json(path))
    except ValidationError as error:
        raise invalid(f"{path} is not a manifest ({error.errors()[0]['msg']}). Pull it again with Ollama.") from error


@lru_cache(maxsize=1024)
def _report_skipped(name: str, cause: str) -> None:
    """Cached so that it is said once, since apps ask for the list every few seconds."""
    logger.warning("Ollama's model %s is not listed. %s", name, cause)
