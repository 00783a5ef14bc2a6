"""Keeps what a loader has made of recent pictures, so that a later turn neither resizes nor encodes them again."""

import threading
from collections.abc import Generator
from operator import attrgetter
from typing import TypeVar

from cachetools import LRUCache

from loaders.memory import free_ram_bytes
from modules.contracts.loader import PictureData, PictureLayout, PictureReader
from modules.contracts.pictures import Picture

MAX_ENCODED_BYTES = 2**30  # Or an eighth of the free memory, if that is less.
_MAX_LAYOUT_TOKENS = 2**20

_Key = tuple[str, str]  # A user and a picture's digest.
_Value = TypeVar("_Value")


class PictureCache:
    """Each entry serves only its own user, because the speed of a hit would reveal another user's picture."""

    def __init__(self, reader: PictureReader) -> None:
        self._reader = reader
        self._lock = threading.Lock()  # Admission asks for layouts on its own threads.
        max_bytes, size = min(MAX_ENCODED_BYTES, free_ram_bytes() // 8), attrgetter("num_bytes")
        self._layouts: LRUCache[_Key, PictureLayout] = LRUCache(_MAX_LAYOUT_TOKENS, lambda layout: len(layout.tokens))
        self._prepared: LRUCache[_Key, PictureData] = LRUCache(max_bytes // 2, size)  # Only until they are encoded.
        self._encoded: LRUCache[_Key, PictureData] = LRUCache(max_bytes, size)

    def layout(self, picture: Picture, user: str) -> PictureLayout:
        key = user, picture.digest
        with self._lock:
            layout = self._layouts.get(key)
        if layout is None:
            layout, prepared = self._reader.prepare_picture(picture)
            with self._lock:
                _put(self._layouts, key, layout)
                _put(self._prepared, key, prepared)
        return layout

    def encoding(self, picture: Picture, user: str) -> PictureData | None:
        with self._lock:
            return self._encoded.get((user, picture.digest))

    def encode(self, picture: Picture, user: str) -> Generator[None, None, PictureData]:
        key = user, picture.digest
        with self._lock:
            prepared = self._prepared.pop(key, None)
        encoded = yield from self._reader.encode_picture((prepared or self._reader.prepare_picture(picture)[1]).value)
        with self._lock:
            _put(self._encoded, key, encoded)
        return encoded


def _put(cache: LRUCache[_Key, _Value], key: _Key, value: _Value) -> None:
    if cache.getsizeof(value) <= cache.maxsize:
        cache[key] = value
