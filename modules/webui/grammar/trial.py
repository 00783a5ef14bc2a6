"""The Trial run panel: the loaded model writes under the draft, and each token shows what the grammar did to it."""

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
from modules.webui.grammar.editor import Editor, scripted_widget
from modules.webui.markup import render

_MOST_TELLING_FIRST: tuple[Origin, ...] = ("overruled", "free", "forced")

MAX_TRIAL_TOKENS = 2048
_NUM_RIVALS = 5
# Every token is several elements. A phone that fell behind with drawing them would not feel a tap on Stop.
_REDRAW_SECONDS, _REDRAW_SECONDS_PER_TOKEN = 0.15, 0.002


# MERGED trial_text: A trial's tokens as pieces of text that can be shown, each with why it was written.


class AlternativeToken(NamedTuple):
    label: str
    chance: float  # The model's own, before the grammar.
    fate: Literal["written", "allowed", "refused"]


class Piece(NamedTuple):
    """One token, or the several that it takes to end on a whole character."""

    text: str
    origin: Origin
    role: Literal["text", "stop", "other"]
    rather: str | None  # The model's own first choice, where the grammar kept it from that.
    rivals: list[AlternativeToken]
    num_tokens: int


class TrialText:
    def __init__(self) -> None:
        self.counts: Counter[Origin] = Counter()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scores: list[TokenScore] = []
        self._text = ""

    def add(self, score: TokenScore) -> Piece | None:
        """Nothing while a character is unfinished; one that stays so is dropped, as it is from a reply."""
        if score.role == "prompt":
            return None
        self._scores.append(score)
        self._text += self._decoder.decode(score.token.piece)
        if self._decoder.getstate()[0]:
            return None
        scores, text = self._scores, self._text
        self._scores, self._text = [], ""
        self.counts.update(each.origin for each in scores if each.role != "other")
        telling = min(scores, key=lambda each: _MOST_TELLING_FIRST.index(each.origin))
        rivals = _rivals(telling)
        rather = rivals[0].label if rivals and telling.origin != "free" and rivals[0].fate != "written" else None
        return Piece(text, telling.origin, score.role, rather, rivals, len(scores))


def _rivals(score: TokenScore) -> list[AlternativeToken]:
    """The model's likeliest tokens in order, and the written one."""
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


# MERGED trial: The Trial run panel: the loaded model writes under the draft, and each token shows what the grammar did to it.  # noqa: E501


class Trial:
    def __init__(self, context: PageContext, editor: Editor) -> None:
        self._context, self._editor = context, editor
        self._prompt = gr.Textbox(
            "Is the sea salty?",
            label="Prompt",
            info="The model is not shown the grammar. It uses the samplers of the Parameters tab.",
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
        self._view = scripted_widget(empty, "grammar-trial", "grammar", "mountTrial")
        context.events.remember("workbench_prompt", self._prompt)
        context.events.remember("workbench_raw", self._is_raw)
        context.window_copies.keep("grammar-trial", [self._prompt, self._is_raw])
        inputs = [self._prompt, self._is_raw, *editor.controls, *context.parameters.inputs]
        context.events.for_users(
            run.click, self._run_trial, inputs, [self._view, self._stop], problem=problem, trigger_mode="once"
        )
        context.events.for_users(self._stop.click, self._stop_trial, outputs=[self._stop])

    async def _run_trial(self, event: UiEvent) -> AsyncGenerator[Updates, None]:
        generation_input, text, num_read, next_redraw = await self._order(event), TrialText(), 0, 0.0
        pieces: list[Piece] = []
        async with aclosing(self._context.generations.watch(_key(event), generation_input)) as changes:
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

    async def _order(self, event: UiEvent) -> GenerationInput:
        constraint, text = await self._editor.valid_constraint(event), event.text(self._prompt)
        if not text.strip():
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The prompt is empty. Write what the model should answer.")
        settings = self._context.parameters.settings(event)
        max_tokens = min(settings.max_tokens or MAX_TRIAL_TOKENS, MAX_TRIAL_TOKENS)
        settings = replace(settings, max_tokens=max_tokens, scoring=Scoring(_NUM_RIVALS, with_odds=True))
        return GenerationInput(
            text if event[self._is_raw] else Chat([{"role": "user", "content": text}]), settings, constraint
        )


def _key(event: UiEvent) -> tuple[str, ...]:
    return ("trial", event.user, event.page_id)
