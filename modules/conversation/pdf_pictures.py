"""Renders pages of a PDF as pictures, for a model that can see. PDFium is native code, so call this in a sandbox."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import pypdfium2
from PIL import Image

from modules.contracts.pictures import MAX_STAMP_CHARACTERS, Picture
from modules.conversation.pictures import KEPT_PIXELS, check_shape, encode_picture
from modules.store.files import UnusableFileError, reporting_unusable

_PIXELS_PER_POINT = 200 / 72
_MIN_LONG_SIDE = 1024  # Some programs put a whole photograph on a tiny page.
_MIN_PICTURE_SHARE = 0.1  # A share of the page's area. A smaller picture beside a few words is a logo.


def render_pages(data: bytes, numbers: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
    """Yields those of the pages, counted from 1, that are not blank. Raises an UnusableFileError."""
    with _opened(data) as document:
        for number in numbers:
            with closing(document[number - 1]) as page:
                pixels = _render(page)
            if pixels:
                yield number, pixels


def find_scans(data: bytes) -> tuple[list[int], int]:
    """Returns the numbers of the scanned pages, and how many pages are not blank."""
    scans, num_pages = [], 0
    with _opened(data) as document:
        for number, page in enumerate(document, 1):
            with closing(page), closing(page.get_textpage()) as texts:
                length = len(texts.get_text_range().strip())
                if length <= MAX_STAMP_CHARACTERS and (_has_large_picture(page) or (not length and _render(page))):
                    scans.append(number)
                num_pages += bool(length) or number in scans[-1:]
    return scans, num_pages


def read_pages(data: bytes, numbers: Iterable[int], file_name: str) -> dict[int, Picture]:
    with reporting_unusable(file_name):
        return {number: encode_picture(pixels) for number, pixels in render_pages(data, numbers)}


@contextmanager
def _opened(data: bytes) -> Iterator[pypdfium2.PdfDocument]:
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            document.init_forms()
            yield document
    except pypdfium2.PdfiumError as error:
        raise UnusableFileError(f"its pages cannot be drawn ({error}). Print it to a new PDF.") from error


def _has_large_picture(page: pypdfium2.PdfPage) -> bool:
    """Adds up the areas of all the page's images, since some scanners store a page as many strips."""
    area = 0.0
    for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
        part, scale = image, 1.0
        while part is not None:  # An image is a unit square, and each form that holds it scales it again.
            a, b, c, d, _, _ = part.get_matrix().get()
            part, scale = part.container, scale * abs(a * d - b * c)
        area += scale
    return bool(area >= _MIN_PICTURE_SHARE * math.prod(page.get_size()))


def _render(page: pypdfium2.PdfPage) -> Image.Image | None:
    """None if the page is blank."""
    pixels: Image.Image = page.render(_scale_for(*page.get_size())).to_pil().convert("RGB")
    return None if pixels.getcolors(1) else pixels


def _scale_for(width: float, height: float) -> float:
    check_shape(width, height)
    wanted = max(_PIXELS_PER_POINT, _MIN_LONG_SIDE / max(width, height))
    return min(wanted, math.sqrt(KEPT_PIXELS / ((width + 1) * (height + 1))))
