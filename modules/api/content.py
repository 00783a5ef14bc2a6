"""A message's content as a client sent it: texts, and pictures that have not been decoded yet."""

import binascii
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from modules.contracts.errors import ErrorCode, GramaryeError

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SEND_DATA = "Send the picture itself, in base64."


@dataclass(frozen=True)
class SentPicture:
    """Validated only in `data`, since a bad picture in a tool's result must not fail the request."""

    param: str  # The request's field that holds it.
    base64: str = field(default="", repr=False)
    url: str = field(default="", repr=False)
    is_file_id: bool = False

    def data(self, name: str) -> bytes:
        """The content decides the format, so the declared media type does not matter."""
        encoded = self.base64
        if start := _DATA_URL.match(self.url or encoded):
            encoded = (self.url or encoded)[start.end() :]
        elif self.url.lower().startswith("data:") or (self.url and ":" not in self.url[:50]):
            message = f"{name} is not a data URL in base64. One begins like data:image/png;base64,iVBOR."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, self.param)
        elif self.url:
            message = f"{name} is an address, and this server fetches none that a client names. {_SEND_DATA}"
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, self.param)
        elif self.is_file_id:
            message = f"{name} is a file's id, and this server keeps and fetches no files. {_SEND_DATA}"
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, self.param)
        try:
            compact = encoded.encode("ascii").translate(None, b" \r\n").rstrip(b"=")
            return binascii.a2b_base64(compact + b"=" * (-len(compact) % 4), strict_mode=True)
        except ValueError as error:
            message = f"{name} is not valid base64. Encode the file's bytes again."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, self.param) from error


ContentPart = str | SentPicture


def joined(parts: Sequence[ContentPart], separator: str) -> list[ContentPart]:
    """Merges adjacent texts. No separator goes beside a picture, since the chat template adds its own."""
    merged: list[ContentPart] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike = list(run)
        merged += [separator.join(map(str, alike))] if is_text else alike
    return merged
