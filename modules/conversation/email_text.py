"""Turns an e-mail into text: its headers, its body, and its attachments."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from email import message_from_bytes, policy
from email.errors import CloseBoundaryNotFoundDefect, InvalidBase64LengthDefect
from email.message import Message

from modules.conversation.html_text import html_text
from modules.store.files import UnusableFileError, decode_declared, decode_text

_HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
_SIGNATURES = ("pkcs7-signature", "x-pkcs7-signature", "pgp-signature")
_ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
_HEADER_LINES = re.compile(rb"(?:[!-9;-~]+:.*\n(?:[ \t].*\n)*)+")
_SENDER = re.compile(rb"^from:", re.IGNORECASE | re.MULTILINE)
_MAILER_HEADER = re.compile(rb"^(message-id|mime-version|received):", re.IGNORECASE | re.MULTILINE)
_LEADING_BLANKS = re.compile(rb"(\xef\xbb\xbf)?\s*")
_FLOWED_BREAK = re.compile(r"(?<!^--) \n(?=[^\n>])", re.MULTILINE)


def looks_like_email(head: bytes) -> bool:
    """Whether the file begins with headers that a mail program wrote, and not a person."""
    headers = _HEADER_LINES.match(head)
    return bool(headers and _SENDER.search(headers[0]) and _MAILER_HEADER.search(headers[0]))


class _RawHeaders(policy.Compat32):
    """Keeps headers raw. `policy.default` raises on many malformed ones, and Compat32 replaces non-ASCII bytes."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        return value


class EmailReader:
    """`read_file` takes an attachment's name and bytes. After `read`, `gaps` says what could not be read."""

    def __init__(self, read_file: Callable[[str, bytes], str]) -> None:
        self._read_file = read_file
        self.gaps: list[str] = []

    def read(self, data: bytes) -> Iterator[str]:
        """Yields paragraphs."""
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):  # Saved by an editor as UTF-16.
            data = decode_text(data).text.encode()
        message = message_from_bytes(_LEADING_BLANKS.sub(b"", data, count=1), policy=_RawHeaders())
        if message.get_content_type() in _ENCRYPTED:
            raise UnusableFileError("it is encrypted or sealed. Save it from your mail program as plain text or PDF.")
        yield from filter(str.strip, self._message(message))

    def _message(self, message: Message) -> Iterator[str]:
        headers = [(name.lower(), value) for name, value in message.raw_items()]
        yield "\n".join(
            f"{name}: {_header_text(value)}" for name in _HEADERS for key, value in headers if key == name.lower()
        )
        yield from self._content(message)

    def _content(self, part: Message) -> Iterator[str]:
        kind, name = part.get_content_type(), _header_text(part.get_filename() or "")
        if any(isinstance(defect, CloseBoundaryNotFoundDefect) for defect in part.defects):
            self.gaps.append("its end is missing")
        if part.is_multipart():
            yield from self._parts(kind, [each for each in part.get_payload() if isinstance(each, Message)])
            return
        data = part.get_payload(decode=True)
        if not isinstance(data, bytes) or part.get_content_subtype() in _SIGNATURES:
            return
        if any(isinstance(defect, InvalidBase64LengthDefect) for defect in part.defects):
            yield self._gap(name or kind, "it is cut off or damaged.")
        elif part.get_content_maintype() in ("text", "multipart") and (not name or part.get_content_charset()):
            yield f"Attachment: {name}" if name else ""
            yield self._text(part, data, name)
        elif not (part.get_content_maintype() == "image" and "Content-ID" in part):  # Such as a logo in the body.
            yield self._attachment(name or kind, data)

    def _parts(self, kind: str, parts: list[Message]) -> Iterator[str]:
        if kind == "multipart/alternative":
            # The last alternative is the richest. The plain-text one often only says that the message is in HTML.
            parts.sort(key=lambda part: part.get_content_type() in ("text/plain", "text/html") or part.is_multipart())
            versions = ([*filter(str.strip, self._content(part))] for part in reversed(parts))
            yield from next(filter(None, versions), ())
            return
        for part in parts:
            if kind == "message/delivery-status":  # Its content has the form of headers.
                yield "\n".join(f"{name}: {_header_text(value)}" for name, value in part.raw_items())
            elif kind.startswith("message/"):
                yield "Attached message:"
                yield from self._message(part)
            else:
                yield from self._content(part)

    def _text(self, part: Message, data: bytes, name: str) -> str:
        try:
            text = _decoded(data, part.get_content_charset()).replace("\r\n", "\n")
        except UnusableFileError as error:
            return self._gap(name or "The body", str(error))
        if part.get_content_subtype() == "html":
            return html_text(text)
        if str(part.get_param("format")).lower() == "flowed":
            text = _FLOWED_BREAK.sub("" if str(part.get_param("delsp")).lower() == "yes" else " ", text)
        return text.strip()

    def _attachment(self, name: str, data: bytes) -> str:
        try:
            return f"Attachment: {name}\n\n{self._read_file(name, data).strip()}"
        except UnusableFileError as error:
            return self._gap(name, str(error))

    def _gap(self, name: str, cause: str) -> str:
        self.gaps.append(f"{name[:100]} was left out, as {cause.split('. ', maxsplit=1)[0].removesuffix('.')}")
        return f"[{name} could not be read.]"


def _header_text(value: str) -> str:
    """Decodes the encoded words, and the raw bytes that some mail programs send."""
    raw = " ".join(value.split()).encode(errors="surrogateescape")
    text = raw.decode(errors="replace")
    with suppress(UnusableFileError):  # One bad header should not cost the message.
        text = _decoded(raw, None)
    return " ".join(str(policy.default.header_factory("Subject", text)).split())


def _decoded(data: bytes, charset: str | None) -> str:
    """Detects the encoding if the declared charset is wrong or unknown, as it often is."""
    with suppress(LookupError, ValueError):
        return decode_declared(data, charset or "utf-8")
    return decode_text(data).text
