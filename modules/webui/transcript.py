"""A chat's turns and their HTML. The server keeps the text; the page only displays it."""

from dataclasses import dataclass, field
from html import escape

from markdown_it import MarkdownIt

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Finished
from modules.conversation.chat import Message


@dataclass
class Turn:
    message: str
    is_constrained: bool = False
    reasoning: str = ""
    reply: str = ""
    finished: Finished | None = None
    error: GramaryeError | None = None
    was_stopped: bool = False
    seconds: float = 0
    num_messages_left_out: int = 0


@dataclass
class Transcript:
    turns: list[Turn] = field(default_factory=list)

    def messages_with(self, message: str) -> list[Message]:
        """What the model sees. A turn that failed stays on the page, but is not part of the conversation."""
        messages: list[Message] = []
        for turn in self.turns:
            if turn.reply and not turn.error:
                messages += [{"role": "user", "content": turn.message}, {"role": "assistant", "content": turn.reply}]
        return [*messages, {"role": "user", "content": message}]

    def render(self) -> list[dict[str, object]]:
        pairs = ((("user", _verbatim(turn.message)), ("assistant", _reply_html(turn))) for turn in self.turns)
        # As a typed part, since Gradio re-indents a plain string.
        return [{"role": role, "content": {"type": "text", "text": html}} for pair in pairs for role, html in pair]


def notice(text: str, kind: str) -> str:
    """`kind` is "problem" or "warning"."""
    return f'<div class="notice {kind}">{escape(text)}</div>'


def _verbatim(text: str, css_class: str = "") -> str:
    return f'<div class="verbatim {css_class}">{escape(text)}</div>'


def _reply_html(turn: Turn) -> str:
    if turn.is_constrained:  # Markdown would eat the asterisks and spaces that the grammar asked for.
        html = _verbatim(turn.reply, "reply constrained")
    else:
        markdown = MarkdownIt("js-default", {"breaks": True}).disable("image")  # This preset escapes HTML.
        html = f'<div class="reply">{markdown.render(turn.reply)}</div>'
    if thoughts := turn.reasoning.strip():
        is_open = "" if turn.reply or turn.finished else " open"
        html = f'<details class="reasoning"{is_open}><summary>Reasoning</summary>{_verbatim(thoughts)}</details>{html}'
    if turn.error:
        return html + notice(turn.error.message, "problem") + f'<div class="reply-facts">{turn.error.code}</div>'
    warnings = "".join(notice(warning, "warning") for warning in (turn.finished.warnings if turn.finished else ()))
    return f'{html}{warnings}<div class="reply-facts">{" · ".join(_facts(turn))}</div>'


def _facts(turn: Turn) -> list[str]:
    if turn.was_stopped:
        return ["Stopped", "may be incomplete"] if turn.is_constrained else ["Stopped"]
    if turn.finished is None:
        return ["Writing…"]
    status = turn.finished.constraint_status
    facts = [f'<span class="{status}">Grammar {status}</span>'] if status else []
    if turn.finished.reason == "length":
        facts.append("reached the token limit")
    if turn.finished.was_steered:
        facts.append("steered to an ending to fit max_tokens")
    if turn.num_messages_left_out:
        facts.append(f"the {turn.num_messages_left_out} oldest messages no longer fit the context")
    count = turn.finished.usage.num_completion_tokens
    return [*facts, f"{count} token{'' if count == 1 else 's'}", f"{turn.seconds:.1f} s"]
