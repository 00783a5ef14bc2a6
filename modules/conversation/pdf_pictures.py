"""Renders pages of a PDF as pictures, for a model that can see. PDFium is native code, so call this in a sandbox."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing

import pypdfium2
from PIL import Image

from modules.contracts.pictures import Picture
from modules.conversation.pictures import KEPT_PIXELS, check_shape, encode_picture
from modules.store.files import UnusableFileError, reporting_unusable

_PIXELS_PER_POINT = 200 / 72
_MIN_LONG_SIDE = 1024  # Some programs put a whole photograph on a tiny page.


def render_pages(data: bytes, numbers: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
    """Yields those of the pages, counted from 1, that are not blank. Raises an UnusableFileError."""
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            document.init_forms()
            for number in numbers:
                with closing(document[number - 1]) as page:
                    pixels = page.render(_scale_for(*page.get_size())).to_pil().convert("RGB")
                if pixels.getcolors(1) is None:
                    yield number, pixels
    except pypdfium2.PdfiumError as error:
        raise UnusableFileError(f"its pages cannot be drawn ({error}). Print it to a new PDF.") from error


def read_pages(data: bytes, numbers: Iterable[int], file_name: str) -> dict[int, Picture]:
    with reporting_unusable(file_name):
        return {number: encode_picture(pixels) for number, pixels in render_pages(data, numbers)}


def _scale_for(width: float, height: float) -> float:
    check_shape(width, height)
    wanted = max(_PIXELS_PER_POINT, _MIN_LONG_SIDE / max(width, height))
    return min(wanted, math.sqrt(KEPT_PIXELS / ((width + 1) * (height + 1))))
