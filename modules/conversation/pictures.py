"""Decodes a picture file into what a model is given: upright, opaque 8-bit RGB of a bounded size, with no metadata.

Decoders are native code that a hostile file can crash or keep busy, so call these in a sandbox.
"""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from PIL import ExifTags, Image, ImageOps, ImageSequence, JpegImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from modules.contracts.pictures import Picture
from modules.store.files import UnusableFileError, reporting_unusable

MAX_PICTURES = 100  # In one request.
MAX_PICTURE_BYTES = 64 * 2**20
MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 250_000_000  # Phones take 200-megapixel photos. A JPEG can be decoded at a fraction of its size.
MAX_ASPECT_RATIO = 200
KEPT_PIXELS = 2048 * 2048  # Limits the area and not a side, so that a long receipt or web page stays readable.
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff")
_MAX_PNG_BYTES = 2 * 2**20  # A larger PNG is probably a photograph, and is stored as JPEG instead.

_FORMATS = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(....){0,8}avi[fs]",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
}
_UNREADABLE_FORMATS = {
    "HEIC": rb"....ftyp(hei|hev|mif1|msf1)",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "Photoshop": rb"8BPS\0",
}
_OTHER_FORMATS = {"SVG": rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg", "PDF": rb"%PDF-"}
_HEAD_BYTES = 512
# White for floats and for 8, 12 and 16 bits. A file often uses fewer bits than its samples have.
_WHITE_LEVELS = (1, 255, 4095, 65535)
_MAX_PIXEL_STRETCH = 4  # A fax's dots are up to this many times as tall as wide.
_WHITE_IS_ZERO, _SEPARATE_PLANES, _REDUCED_COPY = 0, 2, 1  # Values of TIFF's tags.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_picture(head: bytes) -> bool:
    """Whether a file that begins with `head` is a picture, even in a format that is refused."""
    return b"\0" in head and _format_of(head, _FORMATS | _UNREADABLE_FORMATS) is not None  # A text may begin GIF89a.


def check_picture_size(num_bytes: int) -> None:
    if num_bytes > MAX_PICTURE_BYTES:
        raise UnusableFileError(f"it is larger than the limit of {MAX_PICTURE_BYTES >> 20} MiB. Scale it down.")


def count_pages(data: bytes) -> int:
    """Only a TIFF has several pages. Raises an UnusableFileError for faults that show in the header."""
    with _opened(data) as image:
        return len(_page_frames(image)) if isinstance(image, TiffImageFile) else 1


def read_picture(data: bytes, file_name: str) -> Picture:
    with reporting_unusable(file_name):
        return decode_picture(data)


def decode_picture(data: bytes, page: int | None = None) -> Picture:
    """Raises an UnusableFileError. A TIFF of several pages needs `page`, which counts from 1."""
    with _opened(data) as image:
        if isinstance(image, TiffImageFile):
            _seek_page(image, page)
        stretch = _pixel_stretch(image)
        check_shape(image.width, image.height * stretch)
        image.draft(None, _kept_size(*image.size))
        image.load()
        transposition = _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        pixels = _as_rgb(image)
        size = _kept_size(pixels.width, round(pixels.height * stretch))
        pixels = pixels.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)
        return encode_picture(pixels if transposition is None else pixels.transpose(transposition), image.format)


def encode_picture(pixels: Image.Image, source_format: str | None = None) -> Picture:
    pixels.info.clear()
    output = io.BytesIO()
    if source_format != "JPEG":
        pixels.save(output, "PNG", compress_level=3)
    if not 0 < output.tell() <= _MAX_PNG_BYTES:
        output = io.BytesIO()
        pixels.save(output, "JPEG", quality=92, subsampling=0)
    return Picture(output.getvalue(), pixels.width, pixels.height)


def _format_of(data: bytes, formats: dict[str, bytes]) -> str | None:
    return next((name for name, start in formats.items() if re.match(start, data[:_HEAD_BYTES], re.S)), None)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Reads only the header. A failure to read the rest, inside the block, is reported as damage too."""
    check_picture_size(len(data))
    name = _format_of(data, _FORMATS | _UNREADABLE_FORMATS | _OTHER_FORMATS)
    if name is None:
        cause = f"it is not a picture in one of the formats {', '.join(_FORMATS)}" if data else "it is empty"
        raise UnusableFileError(f"{cause}. Check that it is the right file.")
    if name not in _FORMATS:
        raise UnusableFileError(f"it is in the format {name}, which is not read as a picture. Save it as JPEG or PNG.")
    file = io.BytesIO(data)
    try:
        # Image.open would refuse a phone's largest JPEGs, and take their depth or gain maps for further frames.
        with JpegImagePlugin.JpegImageFile(file) if name == "JPEG" else Image.open(file, formats=[name]) as image:
            _check_pixels(image)
            if name != "TIFF" and getattr(image, "is_animated", False):
                raise UnusableFileError(f"it is an animated {name}. Save the frame that you mean as PNG.")
            yield image
    except UnusableFileError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _too_many_pixels(MAX_PIXELS) from error
    except Exception as error:  # Pillow's readers let errors of any type escape from a damaged file.
        detail = ", or of a rare kind" if isinstance(error, UnidentifiedImageError) else f" ({str(error)[:200]})"
        raise UnusableFileError(f"it is a damaged or incomplete {name}{detail}. Use another copy.") from error


def _page_frames(tiff: TiffImageFile) -> list[int]:
    """The frames that are not previews. A scanner may add one per page, and in a RAW photo Pillow finds only that."""
    kinds = [frame.getexif().get(ExifTags.Base.NewSubfileType, 0) for frame in ImageSequence.Iterator(tiff)]
    if not (frames := [index for index, kind in enumerate(kinds) if not kind & _REDUCED_COPY]):
        raise UnusableFileError("it is a RAW photo, such as DNG or NEF, or only a preview. Save it as JPEG or PNG.")
    return frames


def _seek_page(tiff: TiffImageFile, page: int | None) -> None:
    frames = _page_frames(tiff)
    if page is None and len(frames) > 1:
        raise UnusableFileError(f"it is a TIFF of {len(frames)} pages. Save each page as a picture of its own.")
    tiff.seek(frames[(page or 1) - 1])
    _check_pixels(tiff)
    bits = tiff.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    # Pillow would scramble the pixels, and raise no error.
    if tiff.tag_v2.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES and len(bits) > 1 and bits[0] > 8:
        raise UnusableFileError("it is a TIFF with 16 bits in separate planes. Save it as JPEG or PNG.")


def _pixel_stretch(image: Image.Image) -> float:
    """A pixel's height divided by its width. A standard fax has 204 by 98 dpi."""
    # Pillow swaps the width and height of a rotated TIFF when it loads it.
    if image.format != "TIFF" or image.getexif().get(ExifTags.Base.Orientation, 1) > 4:
        return 1.0
    across, down = map(float, image.info.get("dpi", (1, 1)))
    return across / down if 0 < down < across <= down * _MAX_PIXEL_STRETCH else 1.0


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > (limit := MAX_JPEG_PIXELS if image.format == "JPEG" else MAX_PIXELS):
        raise _too_many_pixels(limit)
    check_shape(*image.size)


def check_shape(width: float, height: float) -> None:
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise UnusableFileError(f"one side is more than {MAX_ASPECT_RATIO} times as long as the other. Crop it.")


def _too_many_pixels(limit: int) -> UnusableFileError:
    return UnusableFileError(f"it has more than the limit of {limit // 10**6} megapixels. Scale it down.")


def _kept_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(KEPT_PIXELS / (width * height)))
    return int(width * scale), int(height * scale)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _as_8_bits(image).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    flat = Image.new("RGB", layer.size, _background_for(layer))
    flat.paste(layer, mask=layer)
    return flat


def _as_8_bits(image: Image.Image) -> Image.Image:
    """Scales grey levels of more than 8 bits. Pillow's own conversion would clip everything above 255."""
    levels = image.convert("F")
    darkest, brightest = cast(tuple[float, float], levels.getextrema())
    if not math.isfinite(brightest - darkest):
        raise UnusableFileError("it has samples that are infinite or not numbers. Save it as JPEG or PNG.")
    black = min(darkest, 0)
    white = next((level for level in _WHITE_LEVELS if level / 2 < brightest <= level), brightest)
    scale = 255 / ((white - black) or 1)
    grey = levels.point(lambda level: (level - black) * scale + 0.5).convert("L")
    is_negative = image.getexif().get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return ImageOps.invert(grey) if is_negative and image.format == "TIFF" else grey


def _background_for(layer: Image.Image) -> str:
    """White under dark ink, black under light ink, and grey under both."""
    counts = layer.convert("L").histogram(layer.getchannel("A"))
    few = sum(counts) // 1000
    if sum(counts[192:]) <= few:
        return "white"
    return "black" if sum(counts[:64]) <= few else "gray"
