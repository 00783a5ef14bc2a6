"""Decodes pictures in a sandbox, and caches recent ones, since API clients resend them in every turn."""

import asyncio
import hashlib
from collections.abc import Sequence

from cachetools import LRUCache

from modules.contracts.errors import ErrorCode
from modules.contracts.pictures import Picture
from modules.conversation.pictures import MAX_PICTURES, check_picture_size
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.store.files import UnusableFileError, reporting_unusable

_CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 1024  # Added to each entry's size, so that the number of tiny pictures is bounded too.
_PICTURE_LIMITS = SandboxLimits(seconds=30, num_processes=2, finishes_abandoned=True)
_PDF_LIMITS = SandboxLimits(seconds=120, num_processes=2)
_DECODE = "modules.conversation.pictures:read_picture"
_RENDER = "modules.conversation.pdf_pictures:read_pages"  # By name, so that the server does not load PDFium.


class PictureFileReader:
    """Its errors are GramaryeErrors that name the file and the cause."""

    def __init__(self) -> None:
        self._sandbox = Sandbox(_PICTURE_LIMITS)
        self._pdf_sandbox = self._sandbox.with_limits(_PDF_LIMITS)
        self._recent = LRUCache[tuple[str, bytes], Picture](_CACHE_BYTES, lambda each: len(each.data) + _ENTRY_BYTES)

    async def read(self, data: bytes, name: str, user: str) -> Picture:
        with reporting_unusable(name, ErrorCode.TOO_LARGE):
            check_picture_size(len(data))
        # The cache is per user, or a quick answer would reveal that someone else has sent the same picture.
        key = user, (await asyncio.to_thread(hashlib.sha256, data)).digest()
        if (picture := self._recent.get(key)) is None:
            with reporting_unusable(name):
                picture = self._recent[key] = await self.decode(_DECODE, data, name, user=user)
        return picture

    async def decode(self, function: str, *arguments: object, user: str) -> Picture:
        """Runs a function that returns a picture, without caching. Raises UnusableFileError at a sandbox limit."""
        try:
            return await self._sandbox.run(function, *arguments, user=user)
        except SandboxError as error:
            raise UnusableFileError(f"decoding it {error}. Scale it down, or save it again.") from error

    async def read_pdf_pages(self, data: bytes, numbers: Sequence[int], name: str, user: str) -> dict[int, Picture]:
        """The pictures of these pages, which count from 1. Blank pages are left out."""
        with reporting_unusable(name):
            if len(numbers) > MAX_PICTURES:
                raise UnusableFileError(f"it has more than the limit of {MAX_PICTURES} scanned pages. Split it.")
            try:
                return await self._pdf_sandbox.run(_RENDER, data, numbers, name, user=user)
            except SandboxError as error:
                raise UnusableFileError(f"drawing its pages {error}. Split it, or print it to a new PDF.") from error

    async def aclose(self) -> None:
        await self._sandbox.aclose()
