"""Which tokens a reply may draw next."""

from collections.abc import Sequence

import numpy as np

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import FinishReason
from modules.engine.call_opener import CallOpener
from modules.grammar.dead_end import dead_end_error
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher
from modules.sampling.permissions import AnyMask, LazyMask, Mask, Permissions


class NextTokens:
    allowed: AnyMask
    answers: AnyMask  # Those of them that go on with the answer: no stop token, and no tag.

    def __init__(
        self, permissions: Permissions, stop_ids: frozenset[int], witnesses: Sequence[int], is_scored: bool
    ) -> None:
        self.fitting: Mask | None = None  # For scores: what the constraint allows, whatever the settings ban.
        self._permissions = permissions
        self._stop_ids = stop_ids
        self._witnesses = witnesses
        self._is_scored = is_scored

    def find_lazily(self, matcher: AnyMatcher | None, num_written: int) -> bool:
        """Where one allowed token shows that the reply can go on, the mask is left until a draw needs it."""
        if self._is_scored or not isinstance(matcher, Matcher | None):
            return False
        permissions = self._permissions
        fits = matcher.allows if matcher else permissions.is_text
        answers = LazyMask(
            lambda token_id: permissions.permits(token_id) and fits(token_id),
            lambda: permissions.allowed_text(matcher.compute_mask() if matcher else None),
        )
        if not any(map(answers.__getitem__, self._witnesses)):
            return False
        may_end = matcher is None or matcher.is_accepting
        stop_ids = permissions.allowed_stop_ids(num_written) if may_end else []
        self.answers, self.allowed = answers, answers.with_tokens(stop_ids)
        return True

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
        grammar_mask = matcher.compute_mask() if matcher else None
        self.answers = answers = permissions.allowed_text(grammar_mask)
        if must_call := bool(opener and opener.is_required):
            answers[:] = False
        if opener:
            answers[opener.tokens[0]] |= must_call
            tag_tokens = [*tag_tokens, *filter(permissions.permits, opener.tokens[:1])]
        self.allowed = allowed = answers.copy()
        allowed[tag_tokens] = True
        may_end = not must_call and (matcher is None or matcher.is_accepting)
        if self._is_scored:
            self.fitting = self._find_fitting(answers if must_call else grammar_mask, tag_tokens, may_end)
        if matcher and may_end and not allowed.any():
            return "stop"  # Whatever ignore_eos and min_tokens say: there is nothing else to write.
        if not has_room:
            return "length"
        if may_end:
            allowed[permissions.allowed_stop_ids(num_written)] = True
        if allowed.any():
            return None
        if matcher is None or grammar_mask is None:
            message = "The settings ban every token. Shorten banned_tokens or logit_bias."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "banned_tokens")
        raise dead_end_error(text, matcher.compute_next_bytes(), permissions.settings_blocking(grammar_mask))

    def rule_out(self, token_id: int) -> Mask:
        """Returns the answers that are left."""
        self.answers = rest = np.asarray(self.answers)
        rest[token_id] = False
        if self.fitting is not None:
            self.fitting[token_id] = False
        return rest

    def _find_fitting(self, mask: Mask | None, tag_tokens: list[int], may_end: bool) -> Mask | None:
        if mask is None:
            return None
        fitting = mask.copy()
        fitting[[*tag_tokens, *(self._stop_ids if may_end else ())]] = True
        return fitting
