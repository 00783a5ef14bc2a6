"""Turns Markdown from a model, and HTML from an extension, into HTML that is safe to show.

The result runs no script, fetches nothing from another host and cannot cover the page. gr.Markdown is not used, because
it lets a reply load remote images, which can leak the conversation.
"""

import html
import logging
import re
import secrets
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, cast
from xml.etree.ElementTree import tostring

import nh3
from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markupsafe import Markup, escape
from mdit_py_plugins.dollarmath import dollarmath_plugin
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.sandbox import Sandbox, SandboxError
from modules.webui.markup import render

logger = logging.getLogger(__name__)

_MAX_FORMULA_CHARACTERS = 4000
_MACRO_DEFINITION = re.compile(r"\\(?:(?:re)?new|def|let|Declare)")  # Macros can expand without bound.
_BRACKETED = re.compile(r"\\\((.{1,1000}?)\\\)|\\\[(.{1,4000}?)\\\]", re.DOTALL)
# Only layout attributes pass. \href, \style and \class would let a reply link, restyle or cover the page.
_MATHML_ATTRIBUTE = re.compile(
    r"display(style)?|mathvariant|stretchy|fence|form|accent(under)?|linethickness|movablelimits|largeop|scriptlevel"
    r"|notation|(column|row)(align|lines|spacing)|[lr]space|m(in|ax)size|width"
)
_MAX_MARKDOWN_CHARACTERS = 200_000  # A longer text is shown as it is.
_MAX_HIGHLIGHTED_CHARACTERS = 20_000
_MAX_HTML_CHARACTERS = 20_000_000  # Pictures and audio may be embedded.
_ALLOWED_STYLES = "color background-color opacity font-weight font-style text-decoration text-align border-radius"
_ALLOWED_SRC = re.compile(r"data:(image/(png|jpeg|gif|webp)|audio/[\w.-]+);base64,[\w+/=]*|/?extensions/[\w./?=&-]+")
_LITERAL_RULES = ("fence", "code_block", "code_inline", "math_inline", "math_inline_double", "math_block")
# The sanitizer escapes < in text and " in attributes, so only a real element can match.
_PLACEHOLDER = re.compile(r'<samp title="([0-9a-f]{32})"></samp>')


def render_markdown(text: str) -> Markup:
    """HTML tags stay text, images become links, and LaTeX becomes MathML."""
    if len(text) > _MAX_MARKDOWN_CHARACTERS:
        return render("parts", "verbatim", text)
    return Markup(_markdown_parser().render(text))


async def sanitize_in_sandbox(sandbox: Sandbox, source: str, is_verbatim: bool) -> str:
    """Cleans an extension's HTML in a sandbox, since unclosed tags cost the parser quadratic time and memory."""
    try:
        return await sandbox.run(_sanitized_message, source, is_verbatim)
    except SandboxError as error:
        raise _cannot_show(f"Cleaning it {error}") from error


def sanitized(source: str) -> Markup:
    return Markup(_cleaner().clean(source))


def sanitized_markdown(source: str) -> Markup:
    """Renders escaped Markdown that has an extension's tags in it. Code and formulas go in after the cleaning."""
    if len(source) > _MAX_MARKDOWN_CHARACTERS:
        return sanitized(f"<pre>{source}</pre>")
    rendered: dict[str, str] = {}
    cleaned = _cleaner().clean(_html_parser().render(re.sub(r"(?m)^&gt;", ">", source), {"rendered": rendered}))
    return Markup(_PLACEHOLDER.sub(lambda match: rendered.get(match[1], ""), cleaned))


def _sanitized_message(source: str, is_verbatim: bool) -> str:
    clean = sanitized if is_verbatim else sanitized_markdown
    if len(source) > _MAX_HTML_CHARACTERS or len(cleaned := clean(source)) > _MAX_HTML_CHARACTERS:
        raise _cannot_show(f"It has more than {_MAX_HTML_CHARACTERS:,} characters")
    return str(render("chat_tools", "extension_html", cleaned, is_verbatim))


def _cannot_show(cause: str) -> GramaryeError:
    return GramaryeError(ErrorCode.TOO_LARGE, f"An extension's HTML for this message cannot be shown. {cause}.")


@cache
def _markdown_parser() -> MarkdownIt:
    return _new_parser()


@cache
def _html_parser() -> MarkdownIt:
    parser = _new_parser()
    parser.options["html"] = True
    rules = cast(RendererHTML, parser.renderer).rules
    for name in _LITERAL_RULES:
        rules[name] = cast(Any, partial(_placeholder, rules[name]))
    return parser


def _new_parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"breaks": True}).use(_formula_plugin)  # This preset escapes HTML.
    for name, rule in (
        ("fence", _render_code),
        ("code_block", _render_code),
        ("link_open", _render_link),
        ("image", _image_as_link),
    ):
        parser.add_render_rule(name, rule)
    return parser


def _formula_plugin(parser: MarkdownIt) -> None:
    """Parses $...$, $$...$$, \\(...\\) and \\[...\\] as formulas. Prices such as "$5 or $10" stay text."""
    dollarmath_plugin(parser, allow_labels=False, allow_space=False, allow_digits=False, double_inline=True)
    parser.inline.ruler.before("escape", "bracketed_formula", _read_bracketed)
    for name in ("math_inline", "math_inline_double", "math_block"):
        parser.add_render_rule(name, _render_formula)


def _read_bracketed(state: StateInline, is_silent: bool) -> bool:
    if not (match := _BRACKETED.match(state.src, state.pos, state.posMax)):
        return False
    if not is_silent:
        state.push("math_inline" if match[1] else "math_inline_double", "math", 0).content = match[1] or match[2]
    state.pos = match.end()
    return True


def _render_formula(_: RendererHTML, tokens: Sequence[Token], index: int, *__: Any) -> str:
    latex, display = tokens[index].content, "inline" if tokens[index].type == "math_inline" else "block"
    is_safe = len(latex) <= _MAX_FORMULA_CHARACTERS and not _MACRO_DEFINITION.search(latex)
    return (is_safe and _as_mathml(latex, display)) or f"<code>{html.escape(latex)}</code>"


@lru_cache(maxsize=1024)
def _as_mathml(latex: str, display: str) -> str:
    """Empty if the LaTeX is invalid. The library's own serializer is not used, since it lets tags in \\text through."""
    try:
        root = convert_to_element(latex, display=display)
        for element in root.iter():
            element.text = element.text and html.unescape(element.text)
            element.attrib = {name: value for name, value in element.items() if _MATHML_ATTRIBUTE.fullmatch(name)}
        return tostring(root, encoding="unicode", short_empty_elements=False)
    except Exception as error:  # latex2mathml's errors have no common base.
        logger.debug("A formula is shown as text: %r", error)
        return ""


def _render_code(_: RendererHTML, tokens: Sequence[Token], index: int, *__: Any) -> str:
    language = next(iter(tokens[index].info.lower().split()), "")[:30]
    code = tokens[index].content.removesuffix("\n")
    is_highlighted = language in _languages() and len(code) <= _MAX_HIGHLIGHTED_CHARACTERS
    return str(render("parts", "code", language, _highlighted(language, code) if is_highlighted else escape(code)))


@cache
def _languages() -> frozenset[str]:
    return frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases) - {"raw"}


@lru_cache(maxsize=64)  # A growing reply is rendered again and again.
def _highlighted(language: str, code: str) -> Markup:
    lexer = get_lexer_by_name(language, stripnl=False)
    return Markup(highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="hl-")).removesuffix("\n"))


def _render_link(_: RendererHTML, tokens: Sequence[Token], index: int, *__: Any) -> str:
    return f'<a href="{escape(tokens[index].attrs["href"])}" target="_blank" rel="noopener noreferrer">'


def _image_as_link(_: RendererHTML, tokens: Sequence[Token], index: int, *__: Any) -> str:
    address, label = escape(tokens[index].attrs["src"]), escape(tokens[index].content)
    return f'<a href="{address}" target="_blank" rel="noopener noreferrer">[image{label and ": "}{label}]</a>'


@cache
def _cleaner() -> nh3.Cleaner:
    attributes = {"*": {"title", "style"}, "audio": {"src", "controls"}, "details": {"open"}}
    return nh3.Cleaner(
        tags=(nh3.ALLOWED_TAGS | {"audio"}) - {"article", "map", "area"},
        attributes=nh3.ALLOWED_ATTRIBUTES | attributes,
        attribute_filter=_checked_attribute,
        set_tag_attribute_values={"a": {"target": "_blank"}},
        url_schemes={"http", "https", "mailto", "data"},
        filter_style_properties=set(_ALLOWED_STYLES.split()),
    )


def _checked_attribute(_tag: str, name: str, value: str) -> str | None:
    if name == "src":
        return value if _ALLOWED_SRC.fullmatch(value) and ".." not in value else None
    return None if name == "href" and not re.match(r"https?:|mailto:|/?extensions/", value) else value


def _placeholder(render_rule: Callable[..., str], tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """Renders code or a formula and leaves a placeholder for it, since the sanitizer would strip its markup."""
    tokens[index].content = html.unescape(tokens[index].content)  # The rule escapes it again.
    key = secrets.token_hex(16)
    env["rendered"][key] = render_rule(tokens, index, options, env)
    return f'<samp title="{key}"></samp>'
