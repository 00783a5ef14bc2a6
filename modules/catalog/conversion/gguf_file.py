"""Writes a GGUF file one tensor at a time, so that it appears only when it is whole."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from modules.contracts.errors import ErrorCode, GramaryeError

Tensors = Iterator[tuple[str, NDArray[np.float16] | NDArray[np.float32]]]


@contextmanager
def scratch_for(out: Path) -> Iterator[Path]:
    """A path beside `out`, which becomes `out` if all goes well."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".convert-") as folder:
            yield (scratch := Path(folder, "result.gguf"))
            scratch.replace(out)
    except OSError as error:
        message = f"{out} could not be written ({error}). Make room there, or name another place with --out."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error


def write_file(writer: gguf.GGUFWriter, tensors: Callable[[], Tensors]) -> None:
    """Goes through the tensors twice, so that only one is in memory at a time."""
    for name, array in tensors():
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, array in tensors():
            writer.write_tensor_data(array)


class Checkpoint:
    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, framework="pt") as file:
                    self._files |= dict.fromkeys(file.offset_keys(), path)
            except (OSError, SafetensorError) as error:
                message = f"{path} cannot be read ({error}). convert needs whole safetensors weights; download them."
                raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error
        self.names = list(self._files)

    def read(self, name: str) -> torch.Tensor:
        with safe_open(self._files[name], framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor
