"""The Trial run panel: the model generates under the draft, and each token shows what the grammar did to it."""

import codecs
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Literal, NamedTuple

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Origin, Scoring, TokenScore
from modules.conversation.chat import Chat
from modules.grammar.wording import visible
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.generation import GenerationInput
from modules.webui.grammar.editor import GrammarEditor
from modules.webui.markup import render

# A piece that is made of several tokens is shown with the first origin in this list that any of them has.
_ORIGIN_PRIORITY: tuple[Origin, ...] = ("overruled", "free", "forced")
_MAX_TRIAL_TOKENS = 2048
_NUM_ALTERNATIVES = 5
# Redraws slow down as the text grows. Each token is several HTML elements, and a phone that fell behind with rendering
# them would not react to Stop.
_REDRAW_SECONDS, _REDRAW_SECONDS_PER_TOKEN = 0.15, 0.002


class TrialPanel:
    def __init__(self, context: PageContext, editor: GrammarEditor) -> None:
        self._context, self._editor = context, editor
        self._prompt = gr.Textbox(
            "Is the sea salty?",
            label="Prompt",
            info="The model is shown a schema's fields, but never a grammar. The Parameters tab applies.",
            lines=2,
            max_lines=8,
            elem_id="grammar-prompt",
        )
        with gr.Row(elem_classes="grammar-line"):
            self._is_raw = gr.Checkbox(False, label="Raw text, with no chat template", elem_id="grammar-raw")
            self._stop = gr.Button("Stop", visible=False, elem_id="grammar-stop")
            run = gr.Button("Run", variant="primary", elem_id="grammar-run")
        problem = widget(elem_id="grammar-trial-problem")
        empty = render("grammar_trial", "trial", [], {}, None)
        self._view = widget(empty, mount=("grammar", "mountTrial"), elem_id="grammar-trial")
        context.events.remember("workbench_prompt", self._prompt)
        context.events.remember("workbench_raw", self._is_raw)
        context.events.keep_window_copy("grammar-trial", [self._prompt, self._is_raw])
        inputs = [self._prompt, self._is_raw, *editor.controls, *context.parameters.inputs]
        context.events.for_users(
            run.click, self._run_trial, inputs, [self._view, self._stop], problem=problem, trigger_mode="once"
        )
        context.events.for_users(self._stop.click, self._stop_trial, outputs=[self._stop])

    async def _run_trial(self, event: UiEvent) -> AsyncGenerator[Updates, None]:
        generation_input, text, num_read, next_redraw = await self._generation_input(event), TrialText(), 0, 0.0
        pieces: list[TrialPiece] = []
        async with aclosing(self._context.generations.stream(_key(event), generation_input)) as changes:
            async for generation in changes:
                if num_read and not generation.is_done and time.monotonic() < next_redraw:
                    continue
                pieces += filter(None, map(text.add, generation.result.scores[num_read:]))
                num_read = len(generation.result.scores)
                next_redraw = time.monotonic() + _REDRAW_SECONDS + _REDRAW_SECONDS_PER_TOKEN * num_read
                rewritten = generation.result.text if generation.result.is_rewritten else None
                yield {
                    self._view: render("grammar_trial", "trial", pieces, text.counts, generation.facts, rewritten),
                    self._stop: gr.update(visible=not generation.is_done),
                }

    async def _stop_trial(self, event: UiEvent) -> Updates:
        await self._context.generations.stop(_key(event))
        return {self._stop: gr.update(visible=False)}

    async def _generation_input(self, event: UiEvent) -> GenerationInput:
        constraint, text = await self._editor.valid_constraint(event), event.text(self._prompt)
        if not text.strip():
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The prompt is empty. Write what the model should answer.")
        settings = self._context.parameters.settings(event)
        max_tokens = min(settings.max_tokens or _MAX_TRIAL_TOKENS, _MAX_TRIAL_TOKENS)
        settings = replace(settings, max_tokens=max_tokens, scoring=Scoring(_NUM_ALTERNATIVES, with_odds=True))
        return GenerationInput(
            text if event[self._is_raw] else Chat([{"role": "user", "content": text}]), settings, constraint
        )


class AlternativeToken(NamedTuple):
    label: str
    probability: float  # The probability before the token mask is applied.
    status: Literal["written", "allowed", "refused"]


class TrialPiece(NamedTuple):
    """One token, or a run of tokens that together end on a whole UTF-8 character."""

    text: str
    origin: Origin
    role: Literal["text", "stop", "other"]
    preferred: str | None  # The model's top token, if the grammar masked it.
    alternatives: list[AlternativeToken]
    num_tokens: int


class TrialText:
    """Groups a trial's tokens into pieces that can be shown, and counts them by origin."""

    def __init__(self) -> None:
        self.counts: Counter[Origin] = Counter()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scores: list[TokenScore] = []
        self._text = ""

    def add(self, score: TokenScore) -> TrialPiece | None:
        """Returns None while a character is incomplete. If it is never completed it is dropped, as in a reply."""
        if score.role == "prompt":
            return None
        self._scores.append(score)
        self._text += self._decoder.decode(score.token.piece)
        if self._decoder.getstate()[0]:
            return None
        scores, text = self._scores, self._text
        self._scores, self._text = [], ""
        self.counts.update(each.origin for each in scores if each.role != "other")
        main_score = min(scores, key=lambda each: _ORIGIN_PRIORITY.index(each.origin))
        alternatives = _alternatives(main_score)
        preferred = (
            alternatives[0].label
            if alternatives and main_score.origin != "free" and alternatives[0].status != "written"
            else None
        )
        return TrialPiece(text, main_score.origin, score.role, preferred, alternatives, len(scores))


def _alternatives(score: TokenScore) -> list[AlternativeToken]:
    """The model's top tokens, most likely first, and the token that was sampled."""
    wanted = {candidate.token_id for candidate in (*score.top, score.token)}
    return [
        AlternativeToken(
            visible(odds.piece.decode(errors="backslashreplace")),
            odds.before,
            "written" if odds.token_id == score.token.token_id else "allowed" if odds.fits else "refused",
        )
        for odds in sorted(score.odds, key=lambda odds: -odds.before)
        if odds.token_id in wanted
    ]


def _key(event: UiEvent) -> tuple[str, ...]:
    return ("trial", event.user, event.page_id)
