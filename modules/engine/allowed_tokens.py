"""Which tokens a reply may draw next."""

import codecs
from collections.abc import Sequence

import numpy as np

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import CallGate, FinishReason
from modules.engine.text_stream import TagWatcher, encode_tag
from modules.grammar.earley import ChartTooLargeError, Column
from modules.grammar.endings import dead_end_error, find_ending
from modules.grammar.matcher import AnyMatcher, Matcher
from modules.grammar.token_table import TokenTable
from modules.sampling.masks import PermittedTokens, TokenMask, pack

_MAX_CHARACTERS_PER_TOKEN = 16
_MAX_ENDING_CHARACTERS = 20_000
_AMPLE_TOKENS = 64
_TOKENS_BETWEEN_FAILED_SEARCHES = 16
_CONTINUATION_BYTES = [bytes([byte]) for byte in range(0x80, 0xC0)]


# MERGED steering: Keeps a valid ending within reach, so that a reply is complete before its tokens run out.


class Steering:
    """`ending` is a list of tokens that would finish the text and that fit, or None if none is known."""

    def __init__(
        self,
        table: TokenTable,
        matcher: Matcher,
        column: Column,
        permissions: PermittedTokens,
        room: int,
        begun_with: str,
    ) -> None:
        self._table = table
        self._matcher = matcher
        self._permissions = permissions
        self._column: Column | None = column
        self._unread = begun_with.encode()  # The chart is slow, so it catches up only when a new ending is needed.
        self.ending = self._plan(b"", room)

    def approve(self, token_id: int, room: int) -> bool:
        """Refuses a token after which no ending fits in `room` more. An approved token must then be written."""
        piece = self._table.vocabulary.token_bytes[token_id]
        ending = self._reuse_ending(piece, room)
        is_resting = self.ending is None and room > _AMPLE_TOKENS and room % _TOKENS_BETWEEN_FAILED_SEARCHES
        if ending is None and not is_resting:
            ending = self._plan(piece, room)
        if ending is None and self.ending is not None and not self._may_find_one_later(piece, room):
            return False
        self.ending = ending
        self._unread += piece
        return True

    def _reuse_ending(self, piece: bytes, room: int) -> list[int] | None:
        if self.ending is None:
            return None
        rest = self._table.vocabulary.spell(self.ending).removeprefix(piece)
        return self._tokens_for(rest, room) if self._matcher.try_bytes(piece + rest)[1] else None

    def _may_find_one_later(self, piece: bytes, room: int) -> bool:
        """A search that merely failed should not cut a reply short while there is plenty of room."""
        column, _ = self._column_after(piece)
        return room > _AMPLE_TOKENS + max(len(self.ending or ()), column.ending_length if column else 0)

    def _plan(self, piece: bytes, room: int) -> list[int] | None:
        column, last_bytes = self._column_after(piece)
        longest = min(_MAX_ENDING_CHARACTERS, room * _MAX_CHARACTERS_PER_TOKEN)
        try:
            text = find_ending(column, self._matcher, piece + last_bytes, longest) if column else None
        except ChartTooLargeError:
            text = self._column = None
        return None if text is None else self._tokens_for(last_bytes + text.encode(), room)

    def _column_after(self, piece: bytes) -> tuple[Column | None, bytes]:
        """With the bytes that were added to finish a character that the piece leaves open."""
        text, num_read = codecs.utf_8_decode(self._unread)
        self._unread, last_bytes = self._unread[num_read:], b""
        while codecs.utf_8_decode(data := self._unread + piece + last_bytes)[1] < len(data):
            lead = piece + last_bytes
            last_bytes += next(b for b in _CONTINUATION_BYTES if self._matcher.try_bytes(lead + b)[0] > len(lead))
        try:
            self._column = self._column and self._column.after(text)
            return self._column and self._column.after(data.decode()), last_bytes
        except ChartTooLargeError:
            self._column = None
            return None, b""

    def _tokens_for(self, data: bytes, room: int) -> list[int] | None:
        whole_from = next((index for index, byte in enumerate(data) if byte & 0xC0 != 0x80), len(data))
        tokens = [self._table.token_spelled(bytes([byte])) for byte in data[:whole_from]]
        tokens += self._table.encode(data[whole_from:])
        return tokens if len(tokens) <= room and all(map(self._permissions.permits, tokens)) else None


# MERGED call_opener: The way from a reply's text into its tool calls.


class CallOpener:
    """Free text is watched for the opener. Beside a constraint, the reply's first token decides between the two."""

    def __init__(self, gate: CallGate, table: TokenTable, matcher: AnyMatcher, steering: Steering | None) -> None:
        self.is_required = gate.is_required
        self.matcher = matcher
        self.steering = steering
        self._table = table
        # Where the opener is plain JSON, only a tool's name after it tells a call from an answer.
        leads = [f'{gate.layout.first}{name}"' for name in gate.names] if gate.layout.is_only_at_start else [""]
        self._leads = {opener + lead: lead for opener in gate.layout.openers for lead in leads}
        self.watcher = TagWatcher(list(self._leads), table, gate.layout.is_only_at_start)
        self.tokens = encode_tag(table, gate.layout.openers[0].encode())
        if not self.tokens:
            message = f"This model's tokenizer cannot write {gate.layout.openers[0]}, which begins a tool call."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Use another model.", "tools")

    def catch_up(self, room: int) -> bytes:
        """Gives the matcher the start of the call that the watcher has already seen, and returns it."""
        lead = self._leads[self.watcher.met_tag or ""].encode()
        for token_id in self._table.encode(lead):
            if self.steering:
                self.steering.approve(token_id, room)
            self.matcher.consume(token_id)
        return lead


# MERGED next_tokens: Which tokens a reply may draw next.


class NextTokens:
    """Its masks read the matcher when they are first used, so they hold only until that moves."""

    allowed: TokenMask
    answers: TokenMask  # Those of them that go on with the answer: no stop token, and no tag.
    fitting: TokenMask | None  # For scores: what the constraint allows, whatever the settings ban.

    def __init__(self, permissions: PermittedTokens, stop_ids: frozenset[int], witnesses: Sequence[int]) -> None:
        self._permissions = permissions
        self._stop_ids = stop_ids
        self._witnesses = witnesses

    def find(
        self,
        matcher: AnyMatcher | None,
        opener: CallOpener | None,
        tag_tokens: list[int],
        *,
        text: str,
        num_written: int,
        has_room: bool,
    ) -> FinishReason | None:
        """Returns why the reply is over, if it is. Raises if it can neither end nor go on from `text`."""
        permissions = self._permissions
        fitting = grammar_mask = _mask_of(matcher) if matcher else None
        self.answers = answers = permissions.allowed_text(grammar_mask)
        if must_call := bool(opener and opener.is_required):
            nothing = TokenMask(lambda: np.zeros_like(permissions.allowed_text(None).bitmask()))
            self.answers = fitting = nothing.with_tokens(opener.tokens[:1] if opener else ())
        if opener:
            tag_tokens = [*tag_tokens, *filter(permissions.permits, opener.tokens[:1])]
        may_end = not must_call and (matcher is None or matcher.is_accepting)
        stop_ids = permissions.allowed_stop_ids(num_written) if may_end else []
        self.allowed = self.answers.with_tokens([*tag_tokens, *stop_ids])
        self.fitting = fitting and fitting.with_tokens([*tag_tokens, *(self._stop_ids if may_end else ())])
        can_go_on = must_call or bool(tag_tokens) or self._holds_any(answers)
        if matcher and may_end and not can_go_on:
            return "stop"  # Whatever ignore_eos and min_tokens say: there is nothing else to write.
        if not has_room:
            return "length"
        if can_go_on or stop_ids:
            return None
        if matcher is None or grammar_mask is None:
            message = "The settings ban every token. Shorten banned_tokens or logit_bias."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "banned_tokens")
        raise dead_end_error(text, matcher.compute_next_bytes(), permissions.settings_blocking(grammar_mask))

    def rule_out(self, token_id: int) -> bool:
        """Leaves only the other answers allowed, and returns whether there are any."""
        self.allowed = self.answers = self.answers.with_tokens([token_id], allowed=False)
        self.fitting = self.fitting and self.fitting.with_tokens([token_id], allowed=False)
        return self._holds_any(self.answers)

    def _holds_any(self, mask: TokenMask) -> bool:
        """Where one token shows it, the bitmask is left until a draw needs it."""
        return any(token_id in mask for token_id in self._witnesses) or bool(mask.bitmask().any())


def _mask_of(matcher: AnyMatcher) -> TokenMask:
    if isinstance(matcher, Matcher):
        return TokenMask(matcher.compute_bitmask, matcher.allows)
    return TokenMask(lambda: pack(matcher.compute_mask()))
