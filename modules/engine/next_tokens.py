"""Which tokens a reply may draw next."""

from collections.abc import Sequence

import numpy as np

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import FinishReason
from modules.engine.call_opener import CallOpener
from modules.grammar.dead_end import dead_end_error
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher
from modules.sampling.masks import TokenMask, pack
from modules.sampling.permissions import Permissions


class NextTokens:
    """Its masks read the matcher when they are first used, so they hold only until that moves."""

    allowed: TokenMask
    answers: TokenMask  # Those of them that go on with the answer: no stop token, and no tag.
    fitting: TokenMask | None  # For scores: what the constraint allows, whatever the settings ban.

    def __init__(self, permissions: Permissions, stop_ids: frozenset[int], witnesses: Sequence[int]) -> None:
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
