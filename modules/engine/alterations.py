"""Finds the values of a reply that are not what the model would have written, so that the reply can name them."""

import re
import unicodedata

from modules.contracts.constraints import CompiledConstraint
from modules.contracts.generation import AlterationCause, AlteredValue, ArgumentsDelta
from modules.contracts.vocabulary import Vocabulary
from modules.engine.prefix_cache import common_prefix_length
from modules.grammar.call_reader import CallReader
from modules.grammar.json_cursor import Effect, JsonCursor, Mode, Place
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher

_WHOLE_REPLY = Place(None, "")
# In a grammar that is not JSON, these identify text that only closes something and adds no content.
_CLOSING_TAG = re.compile(r"</[\w:.-]+>")
_CLOSING_CATEGORIES = ("Pe", "Pf", "Po")
_CLOSING_SYMBOLS = "`>_|~"
_EMPTY_PAIR = re.compile(r"""(["'])\1|[(\[{«“‘「『]\s*[)\]}»”’」』]""")
_NUM_BYTES_BEFORE_ENDING = 80


class AlterationTracker:
    """Tracks which values of a constrained text were altered. Call a `note_` method before the matcher advances.

    `unbounded` matches the same schema without its upper limits. If it accepts more of the model's likeliest token than
    the real matcher does, a limit has cut the value short.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        matcher: AnyMatcher,
        unbounded: AnyMatcher | None,
        cursor: JsonCursor | None,
        begun_with: str,
        calls: CompiledConstraint | None = None,
    ) -> None:
        self._calls = calls
        self.unbounded = unbounded
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._cursor = cursor  # None unless the text is JSON.
        self._text = bytearray()
        self._num_read = 0  # Most replies alter nothing, so the cursor reads the text only when it is needed.
        self._causes: dict[Place, AlterationCause] = {}
        self.skip(begun_with.encode())

    @property
    def altered_values(self) -> tuple[AlteredValue, ...]:
        return tuple(AlteredValue(place.path, cause, place.call_index) for place, cause in self._causes.items())

    def skip(self, data: bytes) -> None:
        """Advances past text that is already in the sequence."""
        self._text += data
        if self.unbounded and data:
            self.unbounded.consume_text(data.decode(errors="ignore"))

    def consume(self, token_id: int) -> None:
        self._text += self._vocabulary.written(token_id)
        if isinstance(self.unbounded, Matcher):
            self.unbounded.refill_fuel()
        if self.unbounded:
            self.unbounded.consume(token_id)

    def only_closes(self, ending: bytes) -> bool:
        """Whether the ending only closes what is open, and adds no value, not even an empty one."""
        if cursor := self._cursor_after(b""):
            return all(cursor.step(byte) in (Effect.NONE, Effect.CLOSES) for byte in ending)
        before = self._text[-_NUM_BYTES_BEFORE_ENDING:].decode(errors="ignore").rstrip()[-1:]
        marks = _CLOSING_TAG.sub("", ending.decode(errors="replace"))
        return bool(before) and not _EMPTY_PAIR.search(before + marks) and all(map(_is_closing_mark, marks))

    def note_likeliest(self, token_id: int) -> None:
        """Records a value as cut short if only a limit forbade the model's likeliest token, which was not sampled."""
        wanted = self._vocabulary.token_bytes[token_id]
        num_fitting = self._matcher.try_bytes(wanted)[0]
        if num_fitting == len(wanted) or not self.unbounded or self.unbounded.try_bytes(wanted)[0] <= num_fitting:
            return
        fitting, refused = wanted[:num_fitting], wanted[num_fitting]
        if not (cursor := self._cursor_after(fitting) or self._cursor_in_arguments(fitting)):
            return
        if cursor.mode is Mode.STRING:
            self._causes.setdefault(cursor.value, "length_limit")
        elif cursor.continues_word(refused):
            # If the first digit is refused, the range only guides the model, as an enum does, and cuts nothing.
            if not (self._text[-1:] + fitting).endswith(b"-"):
                self._causes.setdefault(cursor.value, "number_limit")
        elif refused == ord(",") and self._allows(fitting + b"]"):
            self._causes.setdefault(cursor.container, "item_limit")

    def note_replacement(self, wanted: bytes, written: bytes) -> None:
        """Records the values that change when `written` replaces the model's token `wanted` to fit max_tokens."""
        start = common_prefix_length(wanted, written)
        if not (cursor := self._cursor_after(written[:start])):
            self._note_budget(_WHOLE_REPLY, "max_tokens" if self.only_closes(written) else "filled")
            return
        found: dict[Place, AlterationCause] = {}
        if cursor.mode is Mode.WORD and (start == len(wanted) or cursor.continues_word(wanted[start])):
            found[cursor.value] = "max_tokens"
        # What to report if no value is cut, but the model's token would have chosen another tool, key or type.
        turn: dict[Place, AlterationCause] = {cursor.container: "max_tokens"}
        if cursor.mode is Mode.OUTSIDE:
            turn = {_WHOLE_REPLY: "max_tokens"}
        elif cursor.mode is Mode.BEFORE_VALUE:
            turn = {cursor.value: "filled"}
        for index in range(start, len(written)):
            is_in_string, effect = cursor.mode is Mode.STRING, cursor.step(written[index])
            if effect is Effect.WRITES:
                found[cursor.value] = "filled"
            elif effect is Effect.CLOSES and self._could_go_on(written[:index], is_in_string):
                found.setdefault(cursor.value, "max_tokens")
        if not found and wanted[start:].strip(b" \t\n]}"):
            found = turn
        for place, cause in found.items():
            self._note_budget(place, cause)

    def _note_budget(self, place: Place, cause: AlterationCause) -> None:
        if self._causes.get(place) != "filled":
            self._causes[place] = cause

    def _could_go_on(self, before: bytes, is_in_string: bool) -> bool:
        return is_in_string or self._allows(before + b",")

    def _allows(self, data: bytes) -> bool:
        return self._matcher.try_bytes(data)[0] == len(data)

    def _cursor_in_arguments(self, data: bytes) -> JsonCursor | None:
        """For tool arguments that are not written as JSON, returns a cursor in the JSON that they convert to."""
        if not (self._calls and self._calls.layout):
            return None
        cursor = JsonCursor(head="")
        for part in CallReader(self._calls.layout, self._calls.tools).feed((self._text + data).decode(errors="ignore")):
            cursor.advance(part.text.encode() if isinstance(part, ArgumentsDelta) else b"")
        return cursor

    def _cursor_after(self, data: bytes) -> JsonCursor | None:
        if self._cursor is None:
            return None
        self._cursor.advance(bytes(self._text[self._num_read :]))
        self._num_read = len(self._text)
        cursor = self._cursor.copy()
        cursor.advance(data)
        return cursor


def _is_closing_mark(character: str) -> bool:
    return (
        character.isspace() or character in _CLOSING_SYMBOLS or unicodedata.category(character) in _CLOSING_CATEGORIES
    )
