"""Turns a request into a reply that is safe to run. It may be slow, so the worker keeps it off the decode thread."""

from dataclasses import replace

import torch

from modules.contracts.constraints import CompiledConstraint
from modules.contracts.generation import GenerationRequest, ReplySettings
from modules.contracts.loader import Loader
from modules.drafting.drafter import Drafter
from modules.drafting.habits import HabitStore
from modules.engine.beginning import begin_with
from modules.engine.call_opener import CallOpener
from modules.engine.prompts import PromptReader
from modules.engine.reply import Reply, ReplyRules
from modules.engine.steering import Steering
from modules.engine.thinking import Thinking
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher, MatcherCache
from modules.grammar.token_table import TokenTable
from modules.plugins.worker_hooks import WorkerHooks
from modules.plugins.worker_scripts import WorkerScripts
from modules.sampling.chain import is_greedy, is_seeded
from modules.sampling.permissions import Permissions, text_token_mask

_WITNESSES = (b"a", b" ", b"1", b"A", b'"', b".", b",")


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
        self._habits = HabitStore(self._table) if can_draft else None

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
        permissions = Permissions(settings.sampling, text_tokens, vocabulary.stop_ids)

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
