"""Turns a request into a reply that is safe to run. It may be slow, so the worker keeps it off the decode thread."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from modules.contracts.constraints import CompiledConstraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import GenerationRequest, ReplySettings
from modules.contracts.loader import Loader
from modules.engine.allowed_tokens import CallOpener, Steering
from modules.engine.reasoning import Thinking
from modules.engine.reply import Reply, ReplyRules
from modules.engine.speculation import Drafter, DraftHistories
from modules.grammar.endings import describe_expected
from modules.grammar.matcher import AnyMatcher, Matcher, MatcherCache, TokenMatcher
from modules.grammar.token_table import TokenTable
from modules.plugins.worker_hooks import WorkerHooks, WorkerScripts
from modules.sampling.chain import is_greedy, is_seeded
from modules.sampling.masks import PermittedTokens, text_token_mask

MAX_BEGUN_CHARACTERS = 200_000  # Steering takes some seconds to read this many.
_MAX_SHOWN_CHARACTERS = 30

# Each family's tokens for filling in the middle, with the places of the text before (0) and after (1).
_INFILL_LAYOUTS: tuple[tuple[str | int, ...], ...] = (
    ("<|fim_prefix|>", 0, "<|fim_suffix|>", 1, "<|fim_middle|>"),
    ("<fim_prefix>", 0, "<fim_suffix>", 1, "<fim_middle>"),
    ("<｜fim▁begin｜>", 0, "<｜fim▁hole｜>", 1, "<｜fim▁end｜>"),
    ("▁<PRE>", 0, "▁<SUF>", 1, "▁<MID>"),
    ("[SUFFIX]", 1, "[PREFIX]", 0),
)
_INFILL_ENDS = ("<|endoftext|>", "<|file_sep|>", "<|fim_pad|>", "<|file_separator|>", "<file_sep>", "▁<EOT>")

_WITNESSES = (b"a", b" ", b"1", b"A", b'"', b".", b",")


# MERGED beginning: Moves a matcher past the start of an answer that the prompt already holds.


def begin_with(matcher: AnyMatcher, text: str) -> None:
    if len(text) > MAX_BEGUN_CHARACTERS:
        message = f"A grammar can go on from {MAX_BEGUN_CHARACTERS:,} characters, and this start has {len(text):,}."
        raise GramaryeError(ErrorCode.TOO_LARGE, f"{message} Shorten it, or begin a new reply.", "begun_with")
    at_start = matcher.copy()
    offset = matcher.consume_text(text)
    if offset == len(text):
        return
    matched, rest = text[:offset], text[offset:]
    at_start.consume_text(matched)  # The other matcher may stand inside a character.
    line, column = matched.count("\n") + 1, offset - matched.rfind("\n")
    place = f"after {matched[-_MAX_SHOWN_CHARACTERS:]!r}" if matched else "at the start"
    is_over = at_start.is_accepting and not at_start.compute_mask().any()
    expected = "nothing more" if is_over else describe_expected(at_start.compute_next_bytes())
    reading = " With token terminals, the text is read as this model's tokenizer cuts it."
    message = (
        f"The start of the reply stops matching the grammar at line {line}, column {column}: {place} the grammar "
        f"expects {expected}, not {rest[:_MAX_SHOWN_CHARACTERS]!r}.{reading * isinstance(matcher, TokenMatcher)} "
        "Change the text there, or choose another grammar or none."
    )
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "begun_with", line=line, column=column)


# MERGED prompts: From a request's prompt to token ids that the model can take.


class TokenizedPrompt(NamedTuple):
    tokens: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    warnings: tuple[str, ...]


class PromptReader:
    def __init__(self, loader: Loader, table: TokenTable) -> None:
        self._loader = loader
        self._table = table
        self._vocabulary = loader.vocabulary
        self._context_length = loader.capacity.context_length
        self._longest_token = max(map(len, loader.vocabulary.token_bytes))
        names = sorted(filter(None, loader.vocabulary.special_tokens.values()), key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def read(
        self, request: GenerationRequest, modify: Callable[[object, list[int]], list[int]] | None = None
    ) -> TokenizedPrompt:
        settings = request.settings
        context = min(self._context_length, settings.context_limit or self._context_length)
        is_plain = not request.is_chat and request.suffix is None
        may_cut = is_plain and (settings.may_lose_start or bool(settings.context_limit))
        tokens, warnings = self._tokens(request, may_cut), []
        if modify:
            self._check_embedded(tokens)  # The request's own fault must not count as an extension's.
            tokens = modify(request.prompt, tokens)
        if may_cut and len(cut := self._cut(tokens, context, settings)) < len(tokens):
            warnings.append(f"The prompt lost its start, and only its last {len(cut)} tokens were read.")
            tokens = cut
        self._check_embedded(tokens)
        stop_ids = set(settings.stop_token_ids)
        if strays := [token_id for token_id in stop_ids if not 0 <= token_id < self._vocabulary.width]:
            message = f"stop_token_ids names {strays[0]}, but this model's ids end at {self._vocabulary.width - 1}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "stop_token_ids")
        if request.suffix is not None:
            stop_ids |= {token_id for name in _INFILL_ENDS if (token_id := self._named(name)) is not None}
        return TokenizedPrompt(
            tokens, self._token_limit(len(tokens), context, settings), frozenset(stop_ids), tuple(warnings)
        )

    def read_negative(self, prompt: TokenizedPrompt, settings: ReplySettings) -> TokenizedPrompt:
        """With no text of its own, guidance is away from a prompt that holds only its last token."""
        text = settings.sampling.negative_prompt
        try:
            tokens = self._vocabulary.with_bos(self._tokenize(text)) if text else prompt.tokens[-1:]
            if settings.context_limit:
                tokens = self._cut(tokens, min(self._context_length, settings.context_limit), settings)
            self._check_embedded(tokens)
            limit = self._token_limit(len(tokens), self._context_length, settings)
        except GramaryeError as error:
            raise GramaryeError(error.code, f"In negative_prompt: {error}", "negative_prompt") from error
        return prompt._replace(tokens=tokens, max_tokens=min(limit, prompt.max_tokens))

    def _cut(self, tokens: list[int], context: int, settings: ReplySettings) -> list[int]:
        least = _least_room(context, settings)
        room = context - (least if settings.may_lose_start else settings.max_tokens or least)
        num_bos = int(tokens[:1] == [self._vocabulary.bos_id])
        return tokens[:num_bos] + tokens[num_bos - room :] if 1 < room < len(tokens) else tokens

    def _tokens(self, request: GenerationRequest, may_cut: bool) -> list[int]:
        if isinstance(request.prompt, str):
            if request.suffix is not None:
                tokens = self._infill(request.prompt, request.suffix)
            else:
                most = self._context_length * self._longest_token // 2
                tokens = self._tokenize(request.prompt[-most:] if may_cut else request.prompt)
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
            marks = {part: token_id for part in layout if isinstance(part, str) and (token_id := self._named(part))}
            if len(marks) == len(layout) - len(texts):
                parts = ([marks[p]] if isinstance(p, str) else self._exact_tokens(texts[p]) for p in layout)
                return [token_id for part in parts for token_id in part]
        message = "This model has no tokens for filling in the middle. Leave suffix out, or load a code model."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "suffix")

    def _exact_tokens(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts first, which would change code's indentation."""
        usual = self._tokenize(text)
        exact = self._table.encode(text.encode(), with_special=True)
        return exact if all(token_id < self._vocabulary.width for token_id in exact) else usual

    def _named(self, name: str) -> int | None:
        found = (self._table.token_named(spelling) for spelling in (name, name.replace("▁", " ")))
        return next((token_id for token_id in found if token_id is not None), None)

    def _tokenize(self, text: str) -> list[int]:
        plain, num_special = self._special_token.subn("", text)  # llama.cpp is quadratic in their number.
        fewest_tokens = num_special + len(plain) // self._longest_token
        if fewest_tokens > self._context_length:  # Refused without the cost of tokenizing it.
            raise _too_long(f"The prompt has at least {fewest_tokens} tokens", self._context_length)
        return self._loader.tokenize(text)

    def _check_embedded(self, prompt: Sequence[int]) -> None:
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

    def _token_limit(self, num_prompt_tokens: int, context: int, settings: ReplySettings) -> int:
        room, has = context - num_prompt_tokens, f"The prompt has {num_prompt_tokens} tokens"
        if room < (least := _least_room(context, settings)):
            raise _too_long(f"{has} and a reply needs at least {least} more", context)
        if settings.max_tokens is None:
            return room
        if settings.max_tokens > room and not settings.shrink_to_fit:
            raise _too_long(f"{has} and max_tokens is {settings.max_tokens}", context)
        return min(settings.max_tokens, room)


def _least_room(context: int, settings: ReplySettings) -> int:
    least = max(1, min(settings.min_room, context // 2))
    return least if settings.max_tokens is None else min(least if settings.shrink_to_fit else 1, settings.max_tokens)


def _too_long(need: str, context: int) -> GramaryeError:
    return GramaryeError(
        ErrorCode.CONTEXT_LENGTH_EXCEEDED,
        f"{need}, but the context holds {context} tokens. "
        "Shorten the request, or raise --ctx-size if the model was trained for more, or context_limit if that is set.",
    )


# MERGED admission: Turns a request into a reply that is safe to run. It may be slow, so the worker keeps it off the decode thread.  # noqa: E501


class Admission:
    def __init__(self, loader: Loader, model_name: str = "", logits_device: torch.device | str = "cpu") -> None:
        self._logits_device = torch.device(logits_device)
        self._scripts = WorkerScripts(loader, model_name)
        self._vocabulary = loader.vocabulary
        self._table = TokenTable(loader.vocabulary, loader.tokenize)
        self._prompts = PromptReader(loader, self._table)
        self.matchers = MatcherCache(self._table)
        self._line_breaks = [i for i, piece in enumerate(loader.vocabulary.token_bytes) if piece in (b"\n", b"\n\n")]
        self._text_tokens = text_token_mask(loader.vocabulary)
        self._witnesses = list(map(self._table.token_spelled, _WITNESSES))
        can_draft = loader.capacity.rewinds_anywhere or loader.capacity.rewinds_last_pass
        self._habits = DraftHistories(self._table) if can_draft else None

    def admit(self, request: GenerationRequest) -> Reply:
        hooks = WorkerHooks(self._scripts, request) if request.extensions else None
        settings, prompt = request.settings, self._prompts.read(request, hooks.modify_prompt if hooks else None)
        if begun_with := settings.begun_with if request.constraint else "":
            request = replace(request, reasoning=None, calls=None)  # Both come before an answer, or in its place.
        negative = self._prompts.read_negative(prompt, settings) if settings.sampling.guidance_scale != 1 else None
        max_tokens = (negative or prompt).max_tokens
        vocabulary = replace(self._vocabulary, stop_ids=self._vocabulary.stop_ids | prompt.stop_ids)
        text_tokens = self._text_tokens.copy()
        text_tokens[list(prompt.stop_ids)] = False
        permissions = PermittedTokens(settings.sampling, text_tokens, vocabulary.stop_ids)

        def start(constraint: CompiledConstraint) -> tuple[AnyMatcher, Steering | None]:
            matcher, column = self.matchers.start(constraint)
            if begun_with:
                begin_with(matcher, begun_with)
            if settings.finish_in_budget and column and isinstance(matcher, Matcher):
                return matcher, Steering(self._table, matcher, column, permissions, max_tokens, begun_with)
            return matcher, None

        matcher, steering = start(request.constraint) if request.constraint else (None, None)
        opener = CallOpener(calls, self._table, *start(calls.constraint)) if (calls := request.calls) else None
        thinking = None
        if request.reasoning:
            thinking = Thinking(request.reasoning, self._table, self._line_breaks, settings.reasoning_budget)
            if owed := opener.steering if opener and opener.is_required else steering:
                # The answer gets a quarter of the tokens, or what its shortest form needs.
                shortest = len(owed.ending or ()) + len(opener.tokens if opener else ())
                thinking.end_within(max_tokens - max(max_tokens // 4, shortest))
        rules = ReplyRules(
            vocabulary,
            permissions,
            max_tokens,
            matcher,
            steering,
            thinking,
            opener,
            prompt.warnings,
            begun_with,
            self._witnesses,
        )
        if hooks:
            hooks.start(prompt.tokens, self._logits_device)
        drafter = None
        if self._habits and _wants_drafts(settings) and not negative:
            drafter = Drafter(self._table, self._habits.of(request), prompt.tokens)
        return Reply(prompt.tokens, settings, rules, negative.tokens if negative else None, hooks, drafter)


def _wants_drafts(settings: ReplySettings) -> bool:
    if settings.scoring:
        return False
    is_repeatable = is_seeded(settings.sampling) and not is_greedy(settings.sampling)
    return not is_repeatable if settings.drafts is None else settings.drafts
