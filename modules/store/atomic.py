"""Writes a file so that a crash leaves either the old content or the new."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from modules.store.paths import SCRATCH_SUFFIX
from modules.store.quota import charge_file, stored_size


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    with open_atomically(path, mode) as file:
        file.write(data)


@contextmanager
def open_atomically(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(8)}{SCRATCH_SUFFIX}")
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        charge_file(path, stored_size(scratch) - stored_size(path))
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
