"""The token mask for a request's next token: the grammar's mask, less banned tokens, plus tags and stop tokens."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import FinishReason
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher
from modules.sampling.masks import TokenFilter, TokenMask, pack

_MAX_SHOWN_CHARACTERS = 40


class MarkupTokens(NamedTuple):
    """The tokens that lead to another part of the reply."""

    token_ids: Sequence[int] = ()
    is_exclusive: bool = False  # Only these tokens are allowed, and no text.
    may_stop: bool = True


class AllowedTokens:
    """The token masks for one position. They are lazy, so they are valid only until the matcher advances."""

    mask: TokenMask
    answers: TokenMask  # The allowed tokens that continue the answer: neither stop tokens nor tags.
    constraint_mask: TokenMask | None  # What the grammar allows, ignoring bans. It is reported with log-probabilities.

    def __init__(self, token_filter: TokenFilter, stop_ids: frozenset[int], probe_tokens: Sequence[int]) -> None:
        self._token_filter = token_filter
        self._stop_ids = stop_ids
        self._probe_tokens = probe_tokens

    def update(
        self,
        matcher: AnyMatcher | None,
        markup: MarkupTokens,
        *,
        text: str,
        num_generated: int,
        has_tokens_left: bool,
    ) -> FinishReason | None:
        """Sets the masks, and returns the finish reason if the request is over. Raises at a dead end after `text`."""
        token_filter = self._token_filter
        constraint_mask = grammar_mask = _mask_of(matcher) if matcher else None
        self.answers = answers = token_filter.allowed_text(grammar_mask)
        tag_tokens = list(filter(token_filter.permits, markup.token_ids))
        if markup.is_exclusive:
            answers = TokenMask(lambda: np.zeros_like(token_filter.allowed_text(None).bitmask()))
            self.answers, constraint_mask, matcher = answers, answers, None
            tag_tokens = tag_tokens or list(markup.token_ids)  # A ban cannot leave a tag half written.
        may_end = markup.may_stop and (matcher is None or matcher.is_accepting)
        stop_ids = token_filter.allowed_stop_ids(num_generated) if may_end else []
        self.mask = self.answers.with_tokens([*tag_tokens, *stop_ids])
        self._unrestricted = answers, [*tag_tokens, *stop_ids], bool(matcher and may_end)
        self.constraint_mask = constraint_mask and constraint_mask.with_tokens(
            [*tag_tokens, *(self._stop_ids if may_end else ())]
        )
        can_continue = bool(tag_tokens) or self._has_any_token(answers)
        if matcher and may_end and not can_continue:
            return "stop"  # The grammar allows nothing more, so ignore_eos and min_tokens do not apply.
        if not has_tokens_left:
            return "length"
        if can_continue or stop_ids:
            return None
        if matcher is None or grammar_mask is None:
            message = "The settings ban every token. Shorten banned_tokens or logit_bias."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "banned_tokens")
        raise _dead_end_error(text, matcher.compute_next_bytes(), token_filter.settings_blocking(grammar_mask))

    def exclude(self, token_id: int) -> bool:
        """Narrows the masks to the answer's tokens other than this one. Returns whether any are left."""
        self.mask = self.answers = self.answers.with_tokens([token_id], allowed=False)
        self.constraint_mask = self.constraint_mask and self.constraint_mask.with_tokens([token_id], allowed=False)
        return self._has_any_token(self.answers)

    def restrict(self, texts: TokenMask, excluded: Container[int], is_last_resort: bool) -> bool:
        """Narrows the masks of the last `update`, and returns whether any token is left.

        Text must be among `texts`, and tags and stop tokens must not be `excluded`. As a last resort, a complete text
        may end in spite of ignore_eos and min_tokens.
        """
        answers, others, is_complete = self._unrestricted
        self.answers = texts & answers
        has_text = self._has_any_token(self.answers)
        if is_last_resort and is_complete and not has_text:
            others = [*others, *self._stop_ids]
        others = [token_id for token_id in others if token_id not in excluded]
        self.mask = self.answers.with_tokens(others)
        return has_text or bool(others)

    def _has_any_token(self, mask: TokenMask) -> bool:
        """Tries a few common tokens first, so that the full bitmask is not computed unless sampling needs it."""
        return any(token_id in mask for token_id in self._probe_tokens) or bool(mask.bitmask().any())


def describe_expected(expected: Sequence[bytes]) -> str:
    """Puts the result of a matcher's `compute_next_bytes` into words."""
    if not expected:
        return "a particular token"
    if len(expected) == 1:
        return repr(expected[0].decode(errors="backslashreplace")[:_MAX_SHOWN_CHARACTERS])
    characters = b"".join(piece for piece in expected if piece.isascii()).decode()
    parts = [f"one of {characters!r}"] if characters else []
    if len(characters) < len(expected):
        parts.append("a non-ASCII character")
    return " or ".join(parts)


def _mask_of(matcher: AnyMatcher) -> TokenMask:
    if isinstance(matcher, Matcher):
        return TokenMask(matcher.compute_bitmask, matcher.allows)
    return TokenMask(lambda: pack(matcher.compute_mask()))


def _dead_end_error(text: str, expected: Sequence[bytes], blocking_settings: Sequence[str]) -> GramaryeError:
    place = f"After {text[-_MAX_SHOWN_CHARACTERS:]!r}" if text else "At the start"
    if blocking_settings:
        cause = f"every token that fits is banned by {' and '.join(blocking_settings)}. Lift the ban"
    else:
        cause = "this model's vocabulary has no token that fits. Use another model"
    message = f"{place} the grammar expects {describe_expected(expected)}, but {cause} or change the grammar."
    return GramaryeError(ErrorCode.GRAMMAR_DEAD_END, message, next(iter(blocking_settings), None))
