"""Re-encodes pictures so that only their pixels are stored and served, and reads and writes a PNG's text chunks.

Pillow writes the text chunks but does not read them here. It refuses a compressed one of over 1 MiB, which a card with
a large lorebook can have, and it decodes the whole picture to reach one that follows the pixels, which makes listing a
folder of cards slow.
"""

import io
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import BinaryIO, NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo

from modules.store.files import UnusableFileError

MAX_PICTURE_BYTES = 50 * 2**20
MAX_PIXELS = 64_000_000
STORED_SIDE = 2048
AVATAR_SIDE = 384
_THUMBNAIL_HEIGHT = 280
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_TOO_LARGE = f"it is larger than {MAX_PICTURE_BYTES >> 20} MiB or {MAX_PIXELS // 10**6} megapixels. Scale it down."

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXT_KINDS = (b"tEXt", b"zTXt", b"iTXt")
_HEADER = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4
_MAX_KEYWORD_BYTES = 80
_MAX_CHUNKS = 100_000
_DAMAGED = "it is a damaged or incomplete PNG. Download it again."


def as_png(data: bytes, max_side: int) -> bytes:
    """Returns the picture as a PNG without any metadata, scaled down to fit `max_side`."""
    if len(data) > MAX_PICTURE_BYTES:
        raise UnusableFileError(_TOO_LARGE)
    data = _without_text(data) if data.startswith(PNG_SIGNATURE) else data
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnusableFileError(_TOO_LARGE)
            image.draft(None, (max_side, max_side))
            picture = ImageOps.exif_transpose(image).convert("RGBA" if image.has_transparency_data else "RGB")
    except Image.DecompressionBombError as error:
        raise UnusableFileError(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnusableFileError("it is not a PNG, JPEG, WebP, GIF or BMP picture. Save it as one.") from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow raises SyntaxError for a broken header.
        raise UnusableFileError(f"the picture is damaged ({error}). Use another copy.") from error
    picture.thumbnail((max_side, max_side))
    picture.info.clear()
    return _encode(picture)


def thumbnail_of(data: bytes) -> bytes:
    """Returns a small WebP of a checked picture. One with a side over twice the other is cropped to its beginning."""
    with Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
        image.draft(None, (_THUMBNAIL_HEIGHT, _THUMBNAIL_HEIGHT))
        picture = image.crop((0, 0, min(image.width, 2 * image.height), min(image.height, 2 * image.width)))
    picture.thumbnail((2 * _THUMBNAIL_HEIGHT, _THUMBNAIL_HEIGHT))
    output = io.BytesIO()
    picture.save(output, "WEBP", quality=75)
    return output.getvalue()


def media_type_of(data: bytes) -> str:
    """Only for a validated picture or a thumbnail, which is always a PNG, a WebP or a JPEG."""
    return "image/png" if data.startswith(PNG_SIGNATURE) else "image/webp" if data.startswith(b"RIFF") else "image/jpeg"


def blank_png() -> bytes:
    """Returns a placeholder for the card of a character that has no picture."""
    return _encode(Image.new("RGB", (400, 600), "#5b5670"))


def with_texts(png: bytes, texts: Mapping[str, bytes]) -> bytes:
    """Returns the same picture with these text chunks and no others."""
    text_chunks = PngInfo()
    for keyword, text in texts.items():
        text_chunks.add_text(keyword, text.decode("latin-1"))
    with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
        return _encode(image, text_chunks)


def has_text(file: BinaryIO, keywords: Collection[str]) -> bool:
    return any(keyword in keywords for keyword, _ in _text_chunks(file))


def read_first_text(png: bytes, keywords: Collection[str], max_bytes: int) -> bytes | None:
    """Returns the text chunk for the first of `keywords` that the picture has, in any letter case."""
    chunks = dict(_text_chunks(io.BytesIO(png)))
    chunk = next((chunks[keyword] for keyword in keywords if keyword in chunks), None)
    if chunk is None:
        return None
    body = png[chunk.start + _HEADER.size : chunk.end - _CHECKSUM_BYTES].partition(b"\0")[2]
    if chunk.kind == b"zTXt":
        return _inflate(body[1:], max_bytes)
    if chunk.kind == b"iTXt":
        text = body[2:].split(b"\0", 2)[-1]  # Skips the language and the translated keyword.
        return _inflate(text, max_bytes) if body.startswith(b"\1") else text
    return body


def _encode(picture: Image.Image, text_chunks: PngInfo | None = None) -> bytes:
    output = io.BytesIO()
    picture.save(output, "PNG", compress_level=3, pnginfo=text_chunks)
    return output.getvalue()


class _Chunk(NamedTuple):
    kind: bytes
    start: int
    end: int


def _without_text(png: bytes) -> bytes:
    """Removes the text chunks, since one large chunk makes Pillow refuse the whole picture."""
    kept = (png[chunk.start : chunk.end] for chunk in _chunks(io.BytesIO(png)) if chunk.kind not in _TEXT_KINDS)
    return PNG_SIGNATURE + b"".join(kept)


def _text_chunks(file: BinaryIO) -> Iterator[tuple[str, _Chunk]]:
    for chunk in _chunks(file):
        if chunk.kind in _TEXT_KINDS:
            yield file.read(_MAX_KEYWORD_BYTES).partition(b"\0")[0].decode("latin-1").lower(), chunk


def _chunks(file: BinaryIO) -> Iterator[_Chunk]:
    """Yields each chunk with the file positioned at the start of its body."""
    size, start = file.seek(0, io.SEEK_END), len(PNG_SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        file.seek(start)
        length, kind = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        end = start + _HEADER.size + length + _CHECKSUM_BYTES
        if end > size:
            break
        yield _Chunk(kind, start, end)
        if kind == b"IEND":
            return
        start = end
    raise UnusableFileError(_DAMAGED)


def _inflate(data: bytes, max_bytes: int) -> bytes:
    try:
        text = zlib.decompressobj().decompress(data, max_bytes + 1)
    except zlib.error as error:
        raise UnusableFileError(_DAMAGED) from error
    if len(text) > max_bytes:
        raise UnusableFileError(f"its text unpacks to more than the limit of {max_bytes >> 20} MiB. Use another card.")
    return text
