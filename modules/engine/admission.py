"""Admission: tokenizes and validates a request, starts its matchers and builds its RequestState.

This can be slow, so the worker does it on other threads than the decode loop's.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch

from modules.contracts.constraints import CompiledConstraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import MAX_BEGUN_CHARACTERS, GenerationRequest, ReplySettings, no_vision_error
from modules.contracts.loader import Loader, PictureReader
from modules.contracts.pictures import Picture
from modules.contracts.reply_format import AnswerMarkup
from modules.engine.allowed_tokens import describe_expected
from modules.engine.alterations import AlterationTracker
from modules.engine.banned_strings import BannedStrings, TokenTexts
from modules.engine.drafter import Drafter, DraftHistories
from modules.engine.prompt_pictures import PictureTokenizer, PlacedPicture, PromptPictures, find_again
from modules.engine.request_state import DecodingRules, RequestState
from modules.engine.steering import ConstraintState
from modules.engine.tags import ReplyPlan, ReplyTracker
from modules.grammar.endings import EndingPlanner
from modules.grammar.json_cursor import JsonCursor
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher, MatcherCache
from modules.grammar.token_table import TokenTable
from modules.grammar.token_terminals import TokenTerminalMatcher
from modules.plugins.worker_hooks import WorkerHooks, WorkerScripts
from modules.sampling.chain import is_greedy, is_seeded
from modules.sampling.masks import TokenFilter, text_token_mask

_MAX_SHOWN_CHARACTERS = 30
_MAX_COUNTED_TOKENS = 2**22  # Limits token counting, since a short text can repeat a picture's mark many times.
# A mask that allows many tokens usually allows one of these, so they are a cheap test that it is not empty.
_PROBE_PIECES = (b"a", b" ", b"1", b"A", b'"', b".", b",")

# Each model family's fill-in-the-middle prompt. 0 stands for the prefix, and 1 for the suffix.
_INFILL_LAYOUTS: tuple[tuple[str | int, ...], ...] = (
    ("<|fim_prefix|>", 0, "<|fim_suffix|>", 1, "<|fim_middle|>"),
    ("<fim_prefix>", 0, "<fim_suffix>", 1, "<fim_middle>"),
    ("<｜fim▁begin｜>", 0, "<｜fim▁hole｜>", 1, "<｜fim▁end｜>"),
    ("▁<PRE>", 0, "▁<SUF>", 1, "▁<MID>"),
    ("[SUFFIX]", 1, "[PREFIX]", 0),
)
_INFILL_ENDS = ("<|endoftext|>", "<|file_sep|>", "<|fim_pad|>", "<|file_separator|>", "<file_sep>", "▁<EOT>")


class Admission:
    """Holds what all requests to one model share, such as the token table and the cache of compiled matchers."""

    def __init__(self, loader: Loader, model_name: str = "", logits_device: torch.device | str = "cpu") -> None:
        self._logits_device = torch.device(logits_device)
        self._scripts = WorkerScripts(loader, model_name)
        self._vocabulary, self._tokenize = loader.vocabulary, loader.tokenize
        self._table = TokenTable(loader.vocabulary, loader.tokenize)
        self._prompt_tokenizer = _PromptTokenizer(loader, self._table)
        self.matchers = MatcherCache(self._table)
        self._line_breaks = [i for i, piece in enumerate(loader.vocabulary.token_bytes) if piece in (b"\n", b"\n\n")]
        self._text_tokens = text_token_mask(loader.vocabulary)
        self._probe_tokens = list(map(self._table.token_spelled, _PROBE_PIECES))
        self._draft_histories = DraftHistories(self._table) if loader.capacity.can_undo_draft else None

    def tokenize_with_pictures(
        self, text: str, pictures: Sequence[Picture], user: str, on_progress: Callable[[], None]
    ) -> list[int]:
        def on_picture(num_tokens: int) -> None:
            if num_tokens > _MAX_COUNTED_TOKENS:
                message = f"With its pictures, the prompt has more than {_MAX_COUNTED_TOKENS:,} tokens. Send fewer."
                raise GramaryeError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)
            on_progress()

        return self._prompt_tokenizer.picture_tokenizer().tokenize(text, pictures, user, self._tokenize, on_picture)[0]

    def admit(self, request: GenerationRequest, on_progress: Callable[[], None] = lambda: None) -> RequestState:
        """`on_progress` is called after each picture."""
        hooks = WorkerHooks(self._scripts, request) if request.extensions else None
        settings, prompt = (
            request.settings,
            self._prompt_tokenizer.tokenize(request, hooks.modify_prompt if hooks else None, on_progress),
        )
        if begun_with := settings.begun_with if request.constraint else "":
            # Reasoning and tool calls cannot follow an answer that has begun.
            request = replace(request, reasoning=None, markup=AnswerMarkup(endings=request.markup.endings), calls=None)
        negative = (
            self._prompt_tokenizer.tokenize_negative(prompt, settings)
            if settings.sampling.guidance_scale != 1
            else None
        )
        max_tokens = (negative or prompt).max_tokens
        plan = ReplyPlan(self._table, request)
        stop_ids = prompt.stop_ids | plan.stop_ids
        vocabulary = replace(self._vocabulary, stop_ids=self._vocabulary.stop_ids | stop_ids)
        text_tokens = self._text_tokens.copy()
        text_tokens[list(stop_ids)] = False
        token_filter = TokenFilter(settings.sampling, text_tokens, vocabulary.stop_ids)

        start = partial(self._start, settings, begun_with, token_filter, max_tokens)
        answer = start(request.constraint) if request.constraint else None
        calls = start(request.calls.constraint) if request.calls else None
        tracker = self._track(request, plan, calls if plan.must_call else answer, max_tokens)
        phrases = settings.sampling.banned_strings
        rules = DecodingRules(
            vocabulary,
            token_filter,
            max_tokens,
            answer,
            calls,
            tracker,
            prompt.warnings,
            begun_with,
            self._probe_tokens,
            (BannedStrings(phrases), self._token_texts) if any(phrases) else None,
        )
        if hooks:
            hooks.start(prompt.tokens, self._logits_device)
        drafter = None
        if self._draft_histories and _wants_drafts(settings) and not negative:
            drafter = Drafter(self._table, self._draft_histories.for_request(request), prompt.tokens)
        return RequestState(
            prompt.tokens, settings, rules, negative.tokens if negative else None, hooks, drafter, prompt.pictures
        )

    @cached_property
    def _token_texts(self) -> TokenTexts:
        return TokenTexts(self._vocabulary)

    def _track(
        self, request: GenerationRequest, plan: ReplyPlan, answer: ConstraintState | None, max_tokens: int
    ) -> ReplyTracker:
        """Builds the reply's tracker, with its reasoning budget.

        With finish_in_budget, the answer is left a quarter of max_tokens, or more if its shortest form needs more."""
        budget = request.settings.reasoning_budget
        if answer and answer.planner and plan.thought:
            room = max_tokens - max(max_tokens // 4, len(answer.planner.ending or ())) - plan.num_markup_tokens()
            budget = room if budget is None else min(room, budget)
        if answer and plan.thought and not plan.thought.is_open and budget is not None and budget <= 0:
            plan = ReplyPlan(self._table, replace(request, reasoning=None))  # The mask then forbids a thought.
        return ReplyTracker(plan, self._line_breaks, budget)

    def _start(
        self,
        settings: ReplySettings,
        begun_with: str,
        token_filter: TokenFilter,
        max_tokens: int,
        constraint: CompiledConstraint,
    ) -> ConstraintState:
        matcher, unbounded, column = self.matchers.start(constraint)
        if begun_with:
            _consume_answer_start(matcher, begun_with)
        planner = None
        if settings.finish_in_budget and column and isinstance(matcher, Matcher):
            planner = EndingPlanner(self._table, matcher, column, token_filter.permits, max_tokens, begun_with)
        if not (planner or unbounded):
            return ConstraintState(matcher, None, None)
        head = constraint.layout.head_pattern(list(constraint.tools)) if constraint.layout else None
        cursor = JsonCursor(head) if constraint.is_json else None
        alterations = AlterationTracker(self._vocabulary, matcher, unbounded, cursor, begun_with, constraint)
        return ConstraintState(matcher, planner, alterations)


def _wants_drafts(settings: ReplySettings) -> bool:
    """Whether to draft. A seed turns it off by default, since batch shape affects rounding and so the samples."""
    if settings.scoring and not settings.scoring.skips_forced:
        return False
    is_reproducible = is_seeded(settings.sampling) and not is_greedy(settings.sampling)
    return not is_reproducible if settings.drafts is None else settings.drafts


def _consume_answer_start(matcher: AnyMatcher, text: str) -> None:
    """Advances the matcher past the start of the answer that the prompt already holds, or says where it fails."""
    if len(text) > MAX_BEGUN_CHARACTERS:
        message = f"A grammar can go on from {MAX_BEGUN_CHARACTERS:,} characters, and this start has {len(text):,}."
        raise GramaryeError(ErrorCode.TOO_LARGE, f"{message} Shorten it, or begin a new reply.", "begun_with")
    at_start = matcher.copy()
    offset = matcher.consume_text(text)
    if offset == len(text):
        return
    matched, rest = text[:offset], text[offset:]
    at_start.consume_text(matched)  # `matcher` may have stopped inside a character.
    line, column = matched.count("\n") + 1, offset - matched.rfind("\n")
    place = f"after {matched[-_MAX_SHOWN_CHARACTERS:]!r}" if matched else "at the start"
    is_over = at_start.is_accepting and not at_start.compute_mask().any()
    expected = "nothing more" if is_over else describe_expected(at_start.compute_next_bytes())
    note = " With token terminals, the text is read as this model's tokenizer cuts it."
    message = (
        f"The start of the reply stops matching the grammar at line {line}, column {column}: {place} the grammar "
        f"expects {expected}, not {rest[:_MAX_SHOWN_CHARACTERS]!r}.{note * isinstance(matcher, TokenTerminalMatcher)} "
        "Change the text there, or choose another grammar or none."
    )
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "begun_with", line=line, column=column)


class _TokenizedPrompt(NamedTuple):
    tokens: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    warnings: tuple[str, ...]
    pictures: PromptPictures | None


class _PromptTokenizer:
    """Turns a prompt into token ids that the model has embeddings for and that fit its context."""

    def __init__(self, loader: Loader, table: TokenTable) -> None:
        self._loader = loader
        self._table = table
        self._vocabulary = loader.vocabulary
        self._context_length = loader.capacity.context_length
        self._longest_token = max(map(len, loader.vocabulary.token_bytes))
        names = sorted(filter(None, loader.vocabulary.special_tokens.values()), key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, names)) or "(?!)")
        reader = loader if isinstance(loader, PictureReader) else None
        self._pictures = PictureTokenizer(loader, reader, table) if reader and reader.sees else None
        self._why_blind = reader.why_blind if reader else ""

    def picture_tokenizer(self) -> PictureTokenizer:
        if self._pictures is None:
            raise no_vision_error(self._why_blind)
        return self._pictures

    def tokenize(
        self,
        request: GenerationRequest,
        modify: Callable[[object, list[int]], list[int]] | None,
        on_progress: Callable[[], None],
    ) -> _TokenizedPrompt:
        settings = request.settings
        context = settings.context_within(self._context_length)
        is_plain = not (request.is_chat or request.pictures) and request.suffix is None
        may_truncate = is_plain and (settings.may_lose_start or bool(settings.context_limit))
        tokens, placed, warnings = list[int](), list[PlacedPicture](), []
        if request.pictures or (request.is_chat and self._pictures):
            tokens, placed = self._tokens_with_pictures(request, context, on_progress)
        tokens = tokens or self._prompt_tokens(request, may_truncate)
        if modify:
            self._check_token_ids(tokens)  # First, so that a bad prompt is not blamed on an extension.
            if (found := find_again(placed, modified := modify(request.prompt, tokens))) is None:
                warnings.append("An extension's tokenizer_modifier changed a picture's tokens, so it was ignored.")
            else:
                tokens, placed = modified, found
        if may_truncate and len(truncated := self._truncate(tokens, context, settings)) < len(tokens):
            warnings.append(f"The prompt lost its start, and only its last {len(truncated)} tokens were read.")
            tokens = truncated
        self._check_token_ids(tokens)
        stop_ids = set(settings.stop_token_ids)
        if out_of_range := [token_id for token_id in stop_ids if not 0 <= token_id < self._vocabulary.width]:
            message = (
                f"stop_token_ids names {out_of_range[0]}, but this model's ids end at {self._vocabulary.width - 1}."
            )
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "stop_token_ids")
        if request.suffix is not None:
            stop_ids |= {token_id for name in _INFILL_ENDS if (token_id := self._token_named(name)) is not None}
        max_tokens = self._max_tokens(len(tokens), context, settings)
        pictures = self.picture_tokenizer().for_request(placed, len(tokens), settings.user) if placed else None
        return _TokenizedPrompt(tokens, max_tokens, frozenset(stop_ids), tuple(warnings), pictures)

    def _tokens_with_pictures(
        self, request: GenerationRequest, context: int, on_progress: Callable[[], None]
    ) -> tuple[list[int], list[PlacedPicture]]:
        settings = request.settings
        if request.pictures and settings.scoring and settings.scoring.with_prompt:
            message = "A picture's tokens have no log-probabilities. Ask only for those of the reply."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "logprobs")
        if not isinstance(request.prompt, str):
            return [], []

        def on_picture(num_tokens: int) -> None:
            if num_tokens > context:  # Fail now, before paying for the remaining pictures.
                need = f"With its pictures, the prompt has at least {num_tokens} tokens"
                raise _too_long(need, context, settings.context_limit)
            on_progress()

        tokenizer = self.picture_tokenizer()
        return tokenizer.tokenize(request.prompt, request.pictures, settings.user, self._encode, on_picture)

    def tokenize_negative(self, prompt: _TokenizedPrompt, settings: ReplySettings) -> _TokenizedPrompt:
        """The prompt for classifier-free guidance. Without a negative_prompt, that is the prompt's last token."""
        text = settings.sampling.negative_prompt
        try:
            tokens = self._vocabulary.with_bos(self._encode(text)) if text else prompt.tokens[-1:]
            if settings.context_limit:
                tokens = self._truncate(tokens, min(self._context_length, settings.context_limit), settings)
            self._check_token_ids(tokens)
            limit = self._max_tokens(len(tokens), self._context_length, settings)
        except GramaryeError as error:
            raise GramaryeError(error.code, f"In negative_prompt: {error}", "negative_prompt") from error
        return prompt._replace(tokens=tokens, max_tokens=min(limit, prompt.max_tokens))

    def _truncate(self, tokens: list[int], context: int, settings: ReplySettings) -> list[int]:
        """Drops tokens from the start, keeping BOS, until there is room for the completion."""
        minimum = settings.min_reply_tokens(context)
        room = context - (minimum if settings.may_lose_start else settings.max_tokens or minimum)
        num_bos = int(tokens[:1] == [self._vocabulary.bos_id])
        return tokens[:num_bos] + tokens[num_bos - room :] if 1 < room < len(tokens) else tokens

    def _prompt_tokens(self, request: GenerationRequest, may_truncate: bool) -> list[int]:
        if isinstance(request.prompt, str):
            if request.suffix is not None:
                tokens = self._infill(request.prompt, request.suffix)
            else:
                max_characters = self._context_length * self._longest_token // 2
                tokens = self._encode(request.prompt[-max_characters:] if may_truncate else request.prompt)
            if request.settings.add_bos and not request.is_chat:
                tokens = self._vocabulary.with_bos(tokens)
            if not tokens and self._vocabulary.bos_id is not None:
                tokens = [self._vocabulary.bos_id]
        else:
            tokens = list(request.prompt)
        if not tokens:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The prompt is empty. Give it some text.", "prompt")
        return tokens

    def _infill(self, *texts: str) -> list[int]:
        for layout in _INFILL_LAYOUTS:
            fim_tokens = {
                part: token_id for part in layout if isinstance(part, str) and (token_id := self._token_named(part))
            }
            if len(fim_tokens) == len(layout) - len(texts):
                parts = ([fim_tokens[p]] if isinstance(p, str) else self._exact_tokens(texts[p]) for p in layout)
                return [token_id for part in parts for token_id in part]
        message = "This model has no tokens for filling in the middle. Leave suffix out, or load a code model."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "suffix")

    def _exact_tokens(self, text: str) -> list[int]:
        """Tokenizes without SentencePiece's leading space, which would change the indentation of code."""
        usual = self._encode(text)
        exact = self._table.encode(text.encode(), with_special=True)
        return exact if all(token_id < self._vocabulary.width for token_id in exact) else usual

    def _token_named(self, name: str) -> int | None:
        found = (self._table.token_named(spelling) for spelling in (name, name.replace("▁", " ")))
        return next((token_id for token_id in found if token_id is not None), None)

    def _encode(self, text: str) -> list[int]:
        plain, num_special = self._special_token.subn("", text)
        fewest_tokens = num_special + len(plain) // self._longest_token
        if fewest_tokens > self._context_length:  # Fail early, since tokenizing a huge text is slow.
            raise _too_long(f"The prompt has at least {fewest_tokens} tokens", self._context_length)
        return self._loader.tokenize(text)

    def _check_token_ids(self, prompt: Sequence[int]) -> None:
        num_embeddings = self._vocabulary.num_embeddings
        for token_id in prompt:
            if not 0 <= token_id < num_embeddings:
                name = self._vocabulary.special_tokens.get(token_id)
                raise GramaryeError(
                    ErrorCode.TOKEN_OUT_OF_RANGE,
                    f"The prompt holds the token id {token_id}{f' ({name})' if name else ''}, but the model has "
                    f"embeddings only for 0 to {num_embeddings - 1}. Remove that token; if the tokenizer made it, "
                    "the tokenizer and the weights come from different models.",
                    "prompt",
                )

    def _max_tokens(self, num_prompt_tokens: int, context: int, settings: ReplySettings) -> int:
        room, has = context - num_prompt_tokens, f"The prompt has {num_prompt_tokens} tokens"
        if room < (minimum := settings.min_reply_tokens(context)):
            raise _too_long(f"{has} and a reply needs at least {minimum} more", context, settings.context_limit)
        if settings.max_tokens is None:
            return room
        if settings.max_tokens > room and not settings.shrink_to_fit:
            raise _too_long(f"{has} and max_tokens is {settings.max_tokens}", context, settings.context_limit)
        return min(settings.max_tokens, room)


def _too_long(need: str, context: int, own_limit: int | None = None) -> GramaryeError:
    advice = "raise truncation_length" if context == own_limit else "raise --ctx-size if the model was trained for more"
    return GramaryeError(
        ErrorCode.CONTEXT_LENGTH_EXCEEDED,
        f"{need}, but the context holds {context} tokens. Shorten the prompt, or {advice}.",
    )
