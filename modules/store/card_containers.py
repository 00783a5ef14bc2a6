"""The pictures and archives that carry a card: a PNG's text chunk, the EXIF comment of a WebP or JPEG, and CHARX."""

import base64
import binascii
import io
import re
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from PIL import ExifTags, Image

from modules.store.card_documents import MAX_DOCUMENT_BYTES, parse_document
from modules.store.pictures import MAX_PICTURE_BYTES
from modules.store.png_chunks import SIGNATURE, has_text, read_first_text
from modules.store.text_files import UnusableFileError, read_bytes

_CARD_KEYWORDS = ("ccv3", "chara")
GET_ORIGINAL = "Download the original card; chat apps and image editors strip the character from it."
_ARCHIVE = b"PK\3\4"
_PICTURES = (SIGNATURE, b"\xff\xd8\xff", b"RIFF", b"GIF8")
_BYTE_LIST = re.compile(rb"123(?:,(?:25[0-5]|2[0-4]\d|1?\d?\d))++")  # TavernAI writes "{" and the rest as numbers.
_EMBEDDED_URI = re.compile(r"embedd?ed://|__asset:")  # The format itself spells it with one d.
_STILL_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")


def is_container(data: bytes) -> bool:
    return data.startswith((_ARCHIVE, *_PICTURES))


def embedded_card(data: bytes) -> bytes:
    """Its JSON."""
    if _is_archive(data):
        return _member(data, "card.json", MAX_DOCUMENT_BYTES)
    is_png = data.startswith(SIGNATURE)
    text = read_first_text(data, _CARD_KEYWORDS, 2 * MAX_DOCUMENT_BYTES) if is_png else _card_in_exif(data)
    if text is None:
        raise UnusableFileError(f"it is a picture with no character in it. {GET_ORIGINAL}")
    if _BYTE_LIST.fullmatch(text):
        return bytes(map(int, text.split(b",")))
    try:
        return text if text.lstrip().startswith(b"{") else base64.b64decode(text + b"==", altchars=b"-_")
    except binascii.Error as error:
        raise UnusableFileError(f"the character in it is damaged. {GET_ORIGINAL}") from error


def embedded_picture(data: bytes) -> bytes | None:
    """The character's picture, if the file is one or holds one."""
    if not data.startswith(_ARCHIVE):
        return data if is_container(data) else None
    card = parse_document("card.json", embedded_card(data), GET_ORIGINAL).get("data")
    assets = card.get("assets") if isinstance(card, dict) else None
    icons = [a for a in assets if isinstance(a, dict) and a.get("type") == "icon"] if isinstance(assets, list) else []
    for icon in sorted(icons, key=lambda icon: icon.get("name") != "main"):
        uri = str(icon.get("uri"))
        if (scheme := _EMBEDDED_URI.match(uri)) and uri.lower().endswith(_STILL_PICTURES):
            return _member(data, uri[scheme.end() :], MAX_PICTURE_BYTES)
    return None


def holds_card(path: Path) -> bool:
    """False for a plain picture. A damaged file counts, so that it is listed and reading it says what is wrong."""
    try:
        with path.open("rb") as file:
            if file.read(len(SIGNATURE)) == SIGNATURE:
                return has_text(file, _CARD_KEYWORDS)
        data = read_bytes(path, MAX_PICTURE_BYTES)
        return _is_archive(data) or _card_in_exif(data) is not None
    except (OSError, UnusableFileError):
        return True


def _is_archive(data: bytes) -> bool:
    """RisuAI also puts a CHARX behind a JPEG."""
    return data.startswith(_ARCHIVE) or (data.startswith(b"\xff\xd8") and zipfile.is_zipfile(io.BytesIO(data)))


def _member(data: bytes, name: str, max_bytes: int) -> bytes:
    """It may be in a folder, if the archive was unpacked and packed again."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            found = [member for member in archive.infolist() if f"/{member.filename}".endswith(f"/{name}")]
            if not found:
                raise UnusableFileError(f"it is an archive without {name[:100]}, so it is no whole CHARX. Unpack it.")
            member = min(found, key=lambda each: len(PurePosixPath(each.filename).parts))
            if member.file_size > max_bytes:  # zipfile never unpacks more than a member declares.
                limit = f"the limit of {max_bytes >> 20} MiB"
                raise UnusableFileError(f"its {name[:100]} unpacks to more than {limit}. Use another card.")
            return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise UnusableFileError("it is a damaged CHARX archive, or has a password. Download it again.") from error


def _card_in_exif(data: bytes) -> bytes | None:
    try:
        with Image.open(io.BytesIO(data), formats=("WEBP", "JPEG", "GIF")) as image:
            exif = image.getexif()
            tag = ExifTags.Base.UserComment
            comment = exif.get_ifd(ExifTags.IFD.Exif).get(tag, exif.get(tag))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnusableFileError("it is a damaged picture. Download it again.") from error
    if isinstance(comment, str):
        comment = comment.encode("latin-1", "replace")  # As Pillow decoded it.
    if not isinstance(comment, bytes):
        return None
    if comment.startswith(b"UNICODE\0"):  # Writers disagree on the byte order, but a card starts with ASCII.
        comment = comment[8:].decode("utf-16-be" if comment[8:9] == b"\0" else "utf-16-le", "replace").encode()
    text = comment.removeprefix(b"ASCII").strip(b"\0 \r\n")
    # Cameras and image generators write comments too. "ey" and "ew" are the start of JSON in base64.
    is_card = text.startswith((b"ey", b"ew", b"123,")) or (text.startswith(b"{") and b'name"' in text)
    return text if is_card else None
