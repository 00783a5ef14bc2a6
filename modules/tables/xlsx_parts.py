"""Streams the XML parts of an XLSX or ODS file, within limits that a zip bomb cannot get round."""

import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lxml import etree

from modules.store.text_files import UnusableFileError
from modules.tables.faults import MAX_ROW_CHARACTERS, TooLargeError

_SMALL_PART_BYTES = 64 * 2**20
_MAX_PACKING_RATIO = 500  # Real sheets pack to a tenth or so, and a bomb to a thousandth.
_CHUNK_BYTES = 2**16
_OTHER_ARCHIVES = {
    "word/document.xml": "a Word document",
    "index/document.iwa": "a Numbers or Pages file",
}
# The last three are zipfile's for a password or a rare packing, and ours for a value that names nothing.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, etree.LxmlError, RuntimeError, LookupError, ValueError)


class Parts:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members = {member.filename.replace("\\", "/").lower(): member for member in archive.infolist()}

    def has(self, part: str) -> bool:
        return part in self._members

    def workbook(self) -> str:
        for name, kind in _OTHER_ARCHIVES.items():
            if name in self._members:
                raise UnusableFileError(f"it is {kind}. Save it as XLSX or CSV.")
        for kind, part in self.links("").values():
            if kind == "officeDocument":
                return part
        raise UnusableFileError("it is a ZIP archive and no workbook. Unpack it, and give the file or the folder.")

    def links(self, source: str) -> dict[str, tuple[str, str]]:
        """The kind and the name of each part that `source` refers to, by id."""
        folder, name = posixpath.split(source)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        links = {}
        for link in self.elements(listing, "Relationship") if listing in self._members else ():
            part = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/").lower()
            if part in self._members:
                links[link.attrib["Id"]] = (posixpath.basename(link.attrib["Type"]), part)
        return links

    def elements(self, part: str, *tags: str, max_bytes: int = _SMALL_PART_BYTES) -> Iterator[Any]:
        """Those with one of the `tags`, in any namespace. Each is valid until the next is asked for."""
        member = self._checked(part, max_bytes)
        parser = etree.XMLPullParser(tag=[f"{{*}}{tag}" for tag in tags], resolve_entities=False)
        num_held_bytes = 0
        with self._archive.open(member) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                parser.feed(chunk)
                num_held_bytes += len(chunk)
                for _, element in parser.read_events():
                    yield element
                    num_held_bytes = 0
                    element.clear()
                    while element.getprevious() is not None:
                        del element.getparent()[0]
                if num_held_bytes > MAX_ROW_CHARACTERS:
                    raise TooLargeError(f"one entry of {part} is over {MAX_ROW_CHARACTERS:,} bytes. Save it as CSV.")
        parser.close()

    def find_all(self, part: str, tag: re.Pattern[bytes], max_bytes: int) -> Iterator[re.Match[bytes]]:
        """For a few tags at the end of a large part. It is ten times as fast as parsing what comes before them."""
        rest = b""
        with self._archive.open(self._checked(part, max_bytes)) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                whole_tags, _, rest = (rest[-_CHUNK_BYTES:] + chunk).rpartition(b">")
                yield from tag.finditer(whole_tags)

    def _checked(self, part: str, max_bytes: int) -> zipfile.ZipInfo:
        member = self._members[part]
        if member.file_size > max_bytes:  # zipfile never unpacks more than a member declares.
            raise TooLargeError(f"{part} unpacks to more than the limit of {max_bytes >> 20:,} MiB. Save it as CSV.")
        if member.file_size > max(_SMALL_PART_BYTES, _MAX_PACKING_RATIO * member.compress_size):
            raise TooLargeError(f"{part} unpacks to over {_MAX_PACKING_RATIO} times its size. Save it as CSV.")
        return member


@contextmanager
def open_parts(path: Path) -> Iterator[Parts]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield Parts(archive)
    except _DAMAGE as error:
        raise UnusableFileError(f"it is a damaged workbook ({str(error)[:200]}). Save it again.") from error
