"""A picture in a prompt, and the mark that stands for it in a message's text.

Messages stay plain text, so a picture keeps its place when they are merged, dropped or rewritten by an extension.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

MARK = re.compile("(\ue001picture:[0-9a-f]{64}\ue001)")
MAX_STAMP_CHARACTERS = 80  # A scanner adds its name, a date or a number to the picture of a PDF's page.


@dataclass(frozen=True)
class Picture:
    """A validated picture: an upright, opaque, 8-bit RGB PNG or JPEG within the size limits."""

    data: bytes = field(repr=False)
    width: int
    height: int

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def mark(self) -> str:
        return f"\ue001picture:{self.digest}\ue001"


def split_at_marks(text: str, pictures: Iterable[Picture]) -> list[str | Picture]:
    """Splits the text into strings and pictures. A mark that matches none of these pictures stays text."""
    by_mark = {picture.mark: picture for picture in pictures}
    return [by_mark.get(part, part) for part in MARK.split(text) if part]


def without_marks(text: str) -> str:
    return MARK.sub("", text)


def with_marks_named(text: str) -> str:
    """Replaces marks with "[picture]" for display. A digest in a log would reveal which known picture a user sent."""
    return MARK.sub("[picture]", text)
