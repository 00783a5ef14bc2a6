"""The Test panel: how far a text matches and what may follow it, and example sentences."""

import gradio as gr

from modules.contracts.constraints import CompiledConstraint, Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar import charsets, explorer
from modules.grammar.diagnostics import SourceError
from modules.grammar.earley import plain_character
from modules.grammar.wording import describe_characters, name_of_blank, visible
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, script
from modules.webui.grammar.editor import NO_AUTOCORRECT, GrammarEditor, LiveView, engine_if_ready
from modules.webui.markup import notice, render

_MAX_TEST_CHARACTERS = 100_000
_MAX_SUGGESTIONS = 60
_NUM_EXAMPLES = 6
_USUAL_CHARACTERS = "aA01 .\n"


class TesterPanel:
    def __init__(self, context: PageContext, editor: GrammarEditor) -> None:
        self._context, self._grammars = context, context.services.grammars
        self._text = gr.Textbox(
            "",
            label="Text to test",
            placeholder="Type a reply, or build one from the pieces below",
            lines=3,
            max_lines=10,
            html_attributes=NO_AUTOCORRECT,
            elem_id="grammar-text",
            elem_classes="mono",
        )
        context.events.remember("workbench_text", self._text)
        context.events.keep_window_copy("grammar-test", [self._text])
        self._text.change(None, js=f"() => {script('grammar', 'tested', '')}")
        LiveView(context, editor, "grammar-match", self._match, "How far the text matches appears here.", [self._text])
        LiveView(context, editor, "grammar-examples", self._examples, "Example sentences appear here.")

    async def _match(self, event: UiEvent, constraint: Constraint) -> str:
        if len(text := event.text(self._text)) > _MAX_TEST_CHARACTERS:
            message = f"The text has {len(text):,} characters; the limit is {_MAX_TEST_CHARACTERS:,}. Shorten it."
            raise GramaryeError(ErrorCode.TOO_LARGE, message)
        report = await self._grammars.check(constraint, [text], engine_if_ready(self._context), user=event.user)
        if not report.results:
            return notice(report.diagnostics[0].message, "warning")
        result = report.results[0]
        matched, rest = text[: result.verdict.offset], text[result.verdict.offset :]
        html = render("grammar_test", "verdict", result, matched, rest, visible(rest[:1]))
        # In these cases the match may stop at a mere difference in layout, so a list of what may follow would mislead.
        if result.difference or (result.violation and result.verdict.status == "invalid"):
            return html
        try:
            compiled = await self._grammars.compile(constraint, True, user=event.user)
            return html + await self._next_steps(compiled, matched, bool(rest), event.user)
        except SourceError as error:
            return html + notice(f"What may follow cannot be listed. {error.diagnostic.message}", "note")

    async def _next_steps(self, compiled: CompiledConstraint, matched: str, is_instead: bool, user: str) -> str:
        texts, characters, may_end = await self._grammars.run(explorer.suggestions, compiled, matched, user=user)
        return render(
            "grammar_test",
            "next_steps",
            num_kept=len(matched),
            is_instead=is_instead,
            texts=_labelled(texts[:_MAX_SUGGESTIONS]),
            num_more=len(texts[_MAX_SUGGESTIONS:]),
            characters=describe_characters(characters),
            samples=_labelled(_samples(characters)) if characters else [],
            may_end=may_end,
        )

    async def _examples(self, event: UiEvent, constraint: Constraint) -> str:
        """The seed stays until the user asks for other examples, so that an edit changes as few as possible."""
        seed = int(event.field("seed") or 0)
        sentences = await self._grammars.run(explorer.examples, constraint, _NUM_EXAMPLES, seed, user=event.user)
        return render("grammar_test", "examples", sentences)


def _samples(characters: charsets.CharSet) -> list[str]:
    """Picks characters to offer as buttons: common ones, and ASCII ones that the set lists singly."""
    signs = [chr(code) for low, high in characters if high < 0x80 and high - low < 3 for code in range(low, high + 1)]
    usual = [each for each in _USUAL_CHARACTERS if charsets.contains(characters, ord(each))]
    return list(dict.fromkeys(usual + signs)) or [plain_character(characters)]


def _labelled(texts: list[str]) -> list[tuple[str, str]]:
    return [(text, name_of_blank(text) or visible(text)) for text in texts]
