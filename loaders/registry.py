"""Every known loader: the built-in ones, and those that packages register under `gramarye.loaders`."""

import logging
import re
from importlib import metadata

from loaders.exllama_specs import EXLLAMA_SPECS
from loaders.specs import LLAMA_CPP, TRANSFORMERS
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoaderSpec

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "gramarye.loaders"


class Registry:
    def __init__(self) -> None:
        self.specs = [TRANSFORMERS, LLAMA_CPP, *EXLLAMA_SPECS]
        for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
            try:
                self.specs.append(entry_point.load())
            except Exception as error:  # One broken package must not keep the server from starting.
                logger.warning("The loader %s is switched off: importing it raised %r.", entry_point.name, error)

    def named(self, name: str) -> LoaderSpec:
        for spec in self.specs:
            if _plain(name) in map(_plain, (spec.name, *spec.aliases)):
                return spec
        known = ", ".join(spec.name for spec in self.specs)
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"There is no loader named {name}. Choose one of: {known}.")

    def choose(self, model_format: str, name: str | None) -> LoaderSpec:
        """The named loader if it opens this format, or else the first that does."""
        fitting = next((spec for spec in self.specs if model_format in spec.formats), None)
        if fitting is None:
            message = f"No loader opens {model_format} models. Use a GGUF or safetensors version of this one."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message)
        spec = self.named(name) if name else fitting
        if model_format not in spec.formats:
            message = f"This is a {model_format} model, which the {spec.name} loader cannot open."
            raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} Use --loader {fitting.name}.")
        require_installed(spec)
        return spec


def require_installed(spec: LoaderSpec) -> None:
    for package in spec.packages:
        if not any(metadata.distributions(name=package)):
            command = f"pip install {package}"
            if spec.extra:
                command = f"python3 scripts/start.py --install {spec.extra} (or {command})"
            message = f"The {spec.name} loader needs {package}, which is not installed. Run: {command}"
            raise GramaryeError(ErrorCode.UNSUPPORTED, message)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
