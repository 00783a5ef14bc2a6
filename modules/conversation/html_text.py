"""Turns HTML into the text that a browser would show."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lxml import etree

_UNSEEN = frozenset(["script", "style", "template", "noscript", "iframe", "datalist", "rt", "rp", "xml", "metadata"])
_PARAGRAPHS = "p h1 h2 h3 h4 h5 h6 title blockquote pre table hr figure"
_LINES = (
    "div li dt dd tr ul ol dl section article header footer nav main aside address caption figcaption form fieldset "
    "legend details summary center textarea"
)
_NUM_BREAKS = dict.fromkeys(_PARAGRAPHS.split(), 2) | dict.fromkeys(_LINES.split(), 1)
_STRUCK = ("del", "s", "strike")
_TEXTLESS_INPUTS = ("hidden", "password", "image", "file", "submit", "reset", "button")
_HIDING_STYLE = re.compile(r"(?<![\w-])display\s*:\s*none", re.IGNORECASE)
_KEEPING_STYLE = re.compile(r"white-space\s*:\s*pre", re.IGNORECASE)
_SPACES = re.compile(r"[ \t\r\n\f\xa0]+")
_INVISIBLE = re.compile("[\xad\u200b\u034f\ufeff]")
_EMPTY_ROW = re.compile(r"^[ |]+$", re.MULTILINE)
_MAX_COLUMN_SPAN = 100


def html_text(source: str) -> str:
    parser = etree.HTMLParser(target=_TextWriter(), encoding="utf-8", huge_tree=True)
    parser.feed(source.encode(errors="replace") or b" ")
    return str(parser.close())


@dataclass
class _Element:
    tag: str
    is_hidden: bool = False
    keeps_spaces: bool = False
    count: int = 0  # The number of a list's last item, or the separators that a row's next cell needs.


class _TextWriter:
    """A target for lxml's parser, which supplies the end tags that the source leaves out."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._open = [_Element("")]
        self._num_breaks = 0  # Pending line breaks, written when more text follows.
        self._follows_marker = False  # True after a bullet or a cell's start, whose text stays on the same line.

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        parent, style = self._open[-1], attributes.get("style", "")
        is_unchosen = tag == "option" and "selected" not in attributes
        is_unseen = tag in _UNSEEN or (tag == "title" and parent.tag == "svg")
        is_hidden = is_unseen or is_unchosen or "hidden" in attributes or bool(_HIDING_STYLE.search(style))
        keeps_spaces = tag in ("pre", "textarea") or bool(_KEEPING_STYLE.search(style))
        element = _Element(tag, parent.is_hidden or is_hidden, parent.keeps_spaces or keeps_spaces)
        self._open.append(element)
        if element.is_hidden:
            return
        self._break(tag)
        if tag == "br":
            self._num_breaks += not self._follows_marker
        elif tag == "ol":
            element.count = _number(attributes.get("start"), 1) - 1
        elif tag == "li":
            parent.count = _number(attributes.get("value"), parent.count + 1)
            self._write(f"{parent.count}. " if parent.tag == "ol" else "- ")
            self._follows_marker = True
        elif tag in ("td", "th"):
            if parent.count:
                self._num_breaks *= self._follows_marker  # A paragraph that ends a cell does not end the row.
                self._write(" |" * parent.count + " ")
            parent.count, self._follows_marker = min(_number(attributes.get("colspan"), 1), _MAX_COLUMN_SPAN), True
        else:
            self.data(_inline_text(tag, attributes))

    def end(self, tag: str) -> None:
        if self._open.pop().is_hidden:
            return
        if tag in ("tr", "li"):
            self._follows_marker = False
        self.data("~~" if tag in _STRUCK else " " if tag in ("option", "button") else "")
        self._break(tag)
        if tag == "table" and self._num_breaks:  # The next cell of a table around it is not part of its last row.
            self._write("")

    def data(self, text: str) -> None:
        if self._open[-1].is_hidden:
            return
        text = _INVISIBLE.sub("", text)
        if not self._open[-1].keeps_spaces:
            text = _SPACES.sub(" ", text)
            if self._num_breaks or not self._pieces or self._pieces[-1][-1] in " \n":
                text = text.lstrip(" ")
        if text:
            # Otherwise 10 squared, or a price with raised cents, would read as another number.
            is_raised = self._open[-1].tag == "sup" and text[0].isdecimal()
            self._write("^" * is_raised + text)
            self._follows_marker = False

    def close(self) -> str:
        lines = _EMPTY_ROW.sub("", "".join(self._pieces)).splitlines()
        return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in lines)).strip()

    def _break(self, tag: str) -> None:
        if not self._follows_marker:
            self._num_breaks = max(self._num_breaks, _NUM_BREAKS.get(tag, 0))

    def _write(self, text: str) -> None:
        if not self._num_breaks and self._pieces and self._pieces[-1].endswith(" ") and text.startswith(" |"):
            text = text[1:]
        self._pieces.append("\n" * self._num_breaks + text)
        self._num_breaks = 0


def _inline_text(tag: str, attributes: Mapping[str, str]) -> str:
    """What an element shows before its content."""
    if tag == "img" and (description := attributes.get("alt", "").strip()):
        return f" [{description}] "
    if tag == "input" and (kind := attributes.get("type", "").lower()) not in _TEXTLESS_INPUTS:
        tick = "☒" if "checked" in attributes else "☐"
        return f" {tick if kind in ('checkbox', 'radio') else attributes.get('value', '')} "
    return "~~" if tag in _STRUCK else ""


def _number(text: str | None, default: int) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 10 else default
