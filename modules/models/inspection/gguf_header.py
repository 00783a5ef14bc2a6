"""Reads a GGUF file's header.

The gguf package's reader is not used: it trusts every count in a damaged file, and takes seconds to read a vocabulary.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from modules.contracts.errors import GramaryeError
from modules.models.inspection.files import explain_file, open_checked, truncated_error
from modules.models.inspection.report import invalid, unsupported

TOKENS_KEY = "tokenizer.ggml.tokens"
_NUMBER_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# Each limit is many times what any real model has.
_MAX_ENTRIES = 2**16
_MAX_STRINGS = 2**22
_MAX_HEADER_BYTES = 2**27
_MAX_DIMENSIONS = 4
_MAX_KEPT_NUMBERS = 1024  # Enough for a value per layer.
_ADVICE = "Download it again. If it is the first piece of a byte-split file, join the pieces with cat."


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]  # Rows first, as in torch.
    type_id: int
    offset: int

    @property
    def num_bytes(self) -> int:
        """0 for a type that is newer than the gguf package."""
        block_length, block_bytes = GGML_QUANT_SIZES.get(self.type_id, (1, 0))  # type: ignore[call-overload]
        return int(math.prod(self.shape) // block_length * block_bytes)


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    metadata: dict[str, Any]  # A long array is None, except for the tokens, which are a list of bytes.
    tensors: dict[str, GgufTensor]
    expected_bytes: int

    @property
    def architecture(self) -> str | None:
        return self.text("general.architecture")

    def text(self, key: str) -> str | None:
        value = self.metadata.get(key)
        return value if isinstance(value, str) and value else None

    def number(self, key: str) -> int | None:
        """`{arch}` in the key stands for the architecture."""
        value = self.metadata.get(key.format(arch=self.architecture))
        return value if isinstance(value, int) else None

    def require_complete(self) -> None:
        if self.path.stat().st_size < self.expected_bytes:
            raise truncated_error(self.path, self.expected_bytes, _ADVICE)


def read_gguf(path: Path) -> GgufHeader:
    with open_checked(path) as file:
        if file.read(4) != b"GGUF":
            raise explain_file(path, [])
        return _HeaderReader(path, file).header()


class _HeaderReader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = os.fstat(file.fileno()).st_size
        self._strings_left = _MAX_STRINGS
        self._numbers_left = _MAX_STRINGS

    def header(self) -> GgufHeader:
        self._check_version(self._number("I"))
        num_tensors, num_keys = self._count("tensors", _MAX_ENTRIES), self._count("keys", _MAX_ENTRIES)
        metadata = {}
        for _ in range(num_keys):
            key = self._text()
            metadata[key] = self._value(key, self._number("I"))
        tensors = {self._text(): self._tensor() for _ in range(num_tensors)}
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment.bit_count() != 1:
            raise self._damaged("its alignment is not a power of two")
        start = -(-self._file.tell() // alignment) * alignment
        end = max((start + tensor.offset + tensor.num_bytes for tensor in tensors.values()), default=0)
        return GgufHeader(self._path, metadata, tensors, end)

    def _check_version(self, version: int) -> None:
        if version in (2, 3):
            return
        found = "a big-endian GGUF file" if version in (2 << 24, 3 << 24) else f"in version {version} of GGUF"
        raise unsupported(
            f"{self._path} is {found}; llama.cpp reads versions 2 and 3, little-endian. "
            "Download another GGUF of the model."
        )

    def _value(self, key: str, value_type: int) -> Any:
        if value_type == GGUFValueType.STRING:
            return self._text()
        if value_type != GGUFValueType.ARRAY:
            return self._number(self._code(value_type))
        item_type = self._number("I")
        if item_type == GGUFValueType.STRING:
            return self._strings(keep=key == TOKENS_KEY)
        code, count = self._code(item_type), self._count("items in one list", _MAX_HEADER_BYTES)
        data = self._bytes(count * struct.calcsize(f"<{code}"))
        if count > min(_MAX_KEPT_NUMBERS, self._numbers_left):
            return None
        self._numbers_left -= count
        return list(struct.unpack(f"<{count}{code}", data))

    def _strings(self, keep: bool) -> list[bytes] | None:
        """The hot loop: a large vocabulary and its merges are 700,000 strings."""
        count = self._count("strings in one list", self._strings_left)
        self._strings_left -= count
        read, bytes_left, kept = self._file.read, self._bytes_left(), []
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            if (bytes_left := bytes_left - 8 - length) < 0:
                raise self._overrun(length)
            data = read(length)
            if keep:
                kept.append(data)
        return kept if keep else None

    def _tensor(self) -> GgufTensor:
        if (num_dimensions := self._number("I")) > _MAX_DIMENSIONS:
            raise self._damaged(f"it claims {num_dimensions:,} dimensions for a tensor")
        shape = [self._count("rows in a tensor", 2**40) for _ in range(num_dimensions)]
        return GgufTensor(tuple(reversed(shape)), self._number("I"), self._number("Q"))

    def _code(self, value_type: int) -> str:
        if value_type not in _NUMBER_CODES:
            raise self._damaged(f"it has a value of the unknown type {value_type}")
        return _NUMBER_CODES[value_type]

    def _count(self, what: str, limit: int) -> int:
        if (count := self._number("Q")) > limit:
            raise self._damaged(f"it claims {count:,} {what}")
        return int(count)

    def _text(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _bytes(self, length: int) -> bytes:
        if length > self._bytes_left():
            raise self._overrun(length)
        return self._file.read(length)

    def _bytes_left(self) -> int:
        return min(self._size, _MAX_HEADER_BYTES) - self._file.tell()

    def _overrun(self, length: int) -> GramaryeError:
        if self._file.tell() + length + 8 > _MAX_HEADER_BYTES:
            return self._damaged(f"it claims a value of {length:,} bytes")
        return invalid(f"{self._path} is truncated: it ends inside its header, after {self._size:,} bytes. {_ADVICE}")

    def _damaged(self, cause: str) -> GramaryeError:
        return invalid(f"{self._path} has a damaged header: {cause}. Download it again.")
