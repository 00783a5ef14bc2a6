"""Turns a request into a reply that is safe to run. It may be slow, so the worker keeps it off the decode thread."""

import re
from collections.abc import Sequence

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import GenerationRequest, ReplySettings
from modules.contracts.loader import Loader
from modules.engine.reply import Reply, ReplyRules
from modules.engine.steering import Steering
from modules.engine.thinking import Thinking
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import MatcherCache
from modules.grammar.token_table import TokenTable
from modules.sampling.permissions import Permissions, text_token_mask


class Admission:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._vocabulary = loader.vocabulary
        self._context_length = loader.capacity.context_length
        self._table = TokenTable(loader.vocabulary, loader.tokenize)
        self.matchers = MatcherCache(self._table)
        self._line_breaks = [i for i, piece in enumerate(loader.vocabulary.token_bytes) if piece in (b"\n", b"\n\n")]
        self._text_tokens = text_token_mask(loader.vocabulary)
        self._longest_token = max(map(len, loader.vocabulary.token_bytes))
        names = sorted(filter(None, loader.vocabulary.special_tokens.values()), key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def admit(self, request: GenerationRequest) -> Reply:
        prompt = self._prompt_tokens(request)
        self._check_embedded(prompt)
        settings = request.settings
        max_tokens = self._token_limit(len(prompt), settings)
        permissions = Permissions(settings.sampling, self._text_tokens, self._vocabulary.stop_ids)
        matcher, column = self.matchers.start(request.constraint) if request.constraint else (None, None)
        steering = None
        if settings.finish_in_budget and column and isinstance(matcher, Matcher):
            steering = Steering(self._table, matcher, column, permissions, max_tokens)
        thinking = None
        if request.reasoning:
            thinking = Thinking(request.reasoning, self._table, self._line_breaks, settings.reasoning_budget)
            if steering:  # The answer gets a quarter of the tokens, or what its shortest form needs.
                thinking.end_within(max_tokens - max(max_tokens // 4, len(steering.ending or ())))
        return Reply(
            prompt, settings, ReplyRules(self._vocabulary, permissions, max_tokens, matcher, steering, thinking)
        )

    def _prompt_tokens(self, request: GenerationRequest) -> list[int]:
        bos_id = self._vocabulary.bos_id
        if isinstance(request.prompt, str):
            tokens = self._tokenize(request.prompt)
            tokens = self._vocabulary.with_bos(tokens) if request.add_bos else tokens
            if not tokens and bos_id is not None:
                tokens = [bos_id]
        else:
            tokens = list(request.prompt)
        if not tokens:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The prompt is empty. Give it some text.", "prompt")
        return tokens

    def _tokenize(self, text: str) -> list[int]:
        plain, num_special = self._special_token.subn("", text)  # llama.cpp is quadratic in their number.
        fewest_tokens = num_special + len(plain) // self._longest_token
        if fewest_tokens > self._context_length:  # Refused without the cost of tokenizing it.
            raise self._too_long(f"The prompt has at least {fewest_tokens} tokens")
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

    def _token_limit(self, num_prompt_tokens: int, settings: ReplySettings) -> int:
        room = self._context_length - num_prompt_tokens
        if room < 1:
            raise self._too_long(f"The prompt has {num_prompt_tokens} tokens and a reply needs at least one more")
        if settings.max_tokens is None:
            return room
        if settings.max_tokens > room and not settings.shrink_to_fit:
            raise self._too_long(f"The prompt has {num_prompt_tokens} tokens and max_tokens is {settings.max_tokens}")
        return min(settings.max_tokens, room)

    def _too_long(self, need: str) -> GramaryeError:
        return GramaryeError(
            ErrorCode.CONTEXT_LENGTH_EXCEEDED,
            f"{need}, but the context holds {self._context_length} tokens. "
            "Shorten the request, or raise --ctx-size if the model was trained for more.",
        )
