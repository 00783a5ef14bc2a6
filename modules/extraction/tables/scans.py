"""Finds and decodes the pictures in an input's file, which is a picture or a PDF. Call these in a sandbox."""

from pathlib import Path

from modules.contracts.pictures import Picture
from modules.conversation.pdf_pictures import find_scans, render_pages
from modules.conversation.pictures import MAX_PICTURE_BYTES, count_pages, decode_picture, encode_picture, is_picture
from modules.extraction.tables.documents import FoundPictures
from modules.extraction.tables.picture_files import file_digest
from modules.extraction.tables.table import PictureFile
from modules.store.files import UnusableFileError, read_bytes, reporting_unusable


def find_pictures(path: Path) -> FoundPictures:
    """A file that cannot be read counts as one picture, whose row then fails with the cause."""
    data = b""
    try:
        data = read_bytes(path, MAX_PICTURE_BYTES)
        if not is_picture(data):
            scans, num_pages = find_scans(data)
            return FoundPictures(file_digest(data), list(scans), has_text=len(scans) < num_pages)
        num_pages = count_pages(data)
    except UnusableFileError as error:
        return FoundPictures(file_digest(data), [None], problem=str(error))
    return FoundPictures(file_digest(data), [None] if num_pages == 1 else list(range(1, num_pages + 1)))


def read_picture(file: PictureFile, name: str) -> Picture:
    with reporting_unusable(name):
        data = read_bytes(file.path, MAX_PICTURE_BYTES)
        if file_digest(data) != file.digest:
            raise UnusableFileError("it has changed since the job read it. Start the job anew to read it as it is.")
        if is_picture(data):
            return decode_picture(data, file.page)
        for _, pixels in render_pages(data, [file.page or 1]):
            return encode_picture(pixels)
        raise UnusableFileError("the page is blank, so there is nothing to read.")
