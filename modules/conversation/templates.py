"""Runs a Jinja chat template as transformers does.

Templates come with models and may be hostile, so render them in a sandbox, which can stop an endless loop.
"""

import json
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, NoReturn

import jinja2
from cachetools import LRUCache, cached
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat, TemplateOrigin
from modules.contracts.pictures import MARK
from modules.conversation.chat import Message
from modules.conversation.history import MessageRules, apply_rules

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_TYPES = frozenset({dict, list, str, Namespace, LoopContext})  # Their only unsafe attributes are private ones.
_MAX_PROMPT_CHARACTERS = 20_000_000
_FALLBACK_TEMPLATE = (
    "{{ bos_token if wants_bos else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}Assistant:"
)
_TEMPLATE_NAMES = {
    "model": "The model's chat template",
    "override": "The template override",
    "request": "The template given with this chat",
}
_ADVICE = {
    "model": "Use /v1/completions, or give it a template override in the Models tab or with --chat-template-file.",
    "override": "Correct it in the Models tab, or in --chat-template-file or the model's chat_template setting.",
    "request": "Correct it, or leave it out.",
}
_END_MARK = "\ue000end\ue000"  # Shows where the last message ends, and keeps a template from trimming it.

_Render = Callable[[ChatFormat, Sequence[Message]], str]

_SENTINEL = "\ue001picture\ue001"
_PROBE_BEFORE, _PROBE_AFTER = "ProbeBefore", "ProbeAfter"
_IMAGE_PART = {"type": "image"}
_MAX_CACHED_TEMPLATES = 32


def render_chat(
    chat_format: ChatFormat,
    messages: Sequence[Message],
    variables: Mapping[str, Any] = MappingProxyType({}),
    continues: bool = False,
    rules: MessageRules | None = None,
    marks: Collection[str] = (),
) -> str:
    """With `continues`, the text ends where the last message's content does. `marks` are the pictures' markers."""
    if continues:
        messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _END_MARK}]
        variables = {**variables, "add_generation_prompt": False}
    messages = apply_rules(messages, rules) if rules else messages

    def render(chat_format: ChatFormat, messages: Sequence[Message]) -> str:
        roles = _roles_needing_parts(chat_format, partial(_render_messages, variables={}))
        return _render_messages(chat_format, _with_text_parts(messages, roles), variables)

    has_pictures = marks and chat_format.picture_placeholder
    text = (
        _render_with_pictures(chat_format, messages, marks, render) if has_pictures else render(chat_format, messages)
    )
    if continues and _END_MARK not in text:
        raise broken_template("leaves the last message out, so it cannot be continued", chat_format.origin)
    return text.rpartition(_END_MARK)[0] if continues else text


def check_override(template: str) -> None:
    """Checks only that the template compiles. Whether it runs depends on the messages and the model's tokens."""
    try:
        _compile(template)
    except jinja2.TemplateSyntaxError as error:
        raise broken_template(f"is not valid Jinja, at line {error.lineno}: {error.message}", "override") from error
    except (RecursionError, SyntaxError, MemoryError) as error:  # From Python, which compiles what Jinja writes.
        raise broken_template(f"cannot be compiled ({type(error).__name__}: {error})", "override") from error


def broken_template(what_happened: str, origin: TemplateOrigin) -> GramaryeError:
    message = f"{_TEMPLATE_NAMES[origin]} {what_happened.removesuffix('.')}. {_ADVICE[origin]}"
    return GramaryeError(ErrorCode.MODEL_INVALID, message)


def _render_messages(chat_format: ChatFormat, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables, "messages": list(messages)}
    try:
        return _render(chat_format, given)
    except GramaryeError as error:
        if given["tools"] is not None or not isinstance(error.__cause__, TypeError):
            raise
        # A tool template may loop over `tools` even when it is None.
        return _render(chat_format, given | {"tools": []})


def _render(chat_format: ChatFormat, given: Mapping[str, Any]) -> str:
    # A copy, since a template may change its lists and the chat may be rendered again.
    variables = pickle.loads(pickle.dumps({**given, **chat_format.special_tokens}))
    origin = chat_format.origin
    try:
        template = _compile(chat_format.template or _FALLBACK_TEMPLATE)
        pieces, length = [], 0
        for piece in template.generate(variables, wants_bos=chat_format.wants_bos):
            pieces.append(piece)
            length += len(piece)
            if length > _MAX_PROMPT_CHARACTERS:
                raise broken_template(f"wrote more than the limit of {_MAX_PROMPT_CHARACTERS:,} characters", origin)
    except _RefusalError as refusal:
        message = f"{_TEMPLATE_NAMES[origin]} refuses these messages: {refusal}"
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "messages") from refusal
    except GramaryeError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise broken_template(f"failed with {type(error).__name__}: {error}", origin) from error
    return "".join(pieces)


class _RefusalError(Exception):
    """The template called raise_exception."""


class _GenerationTag(Extension):
    """Marks a reply's span for training tools; here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance attribute.

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(SandboxedEnvironment):
    """A template spends most of its time reading attributes, so the usual kinds of object skip the general checks."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return not attr.startswith("_") if type(obj) in _PLAIN_TYPES else super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it may not read the attribute {attribute}")  # Jinja's default is an empty string.


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _refuse_messages, "strftime_now": _now}
    return environment.from_string(_add_breaks(environment.parse(source)), globals=functions)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and refuses the generator that `map` returns."""
    return json.dumps(list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **options)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse_messages(reason: str) -> NoReturn:
    raise _RefusalError(reason)


@cached(LRUCache(_MAX_CACHED_TEMPLATES), key=lambda chat_format, _: chat_format.template)
def _roles_needing_parts(chat_format: ChatFormat, render: _Render) -> frozenset[str]:
    """The roles whose text the template shows only if the content is a list of parts."""

    roles: set[str] = set()

    def text_with(role: str, content: object) -> str:
        message: Message = {"role": role, "content": content}
        question: Message = {"role": "user", "content": _PROBE_BEFORE}
        chat = {"user": [message], "system": [message, question]}.get(role, [question, message])
        return _try_render(render, chat_format, _with_text_parts(chat, roles))

    for role in ("user", "system", "assistant", "tool") if "text" in (chat_format.template or "") else ():
        # In quotes, the text is only part of a dump of the whole list.
        if _PROBE_AFTER not in text_with(role, _PROBE_AFTER) and re.search(
            f"(?<![\"']){_PROBE_AFTER}", text_with(role, [_text_part(_PROBE_AFTER)])
        ):
            roles.add(role)
    return frozenset(roles)


def _with_text_parts(messages: Sequence[Message], roles: Collection[str]) -> list[Message]:
    return [
        {**m, "content": [_text_part(m["content"])]} if m["role"] in roles and isinstance(m["content"], str) else m
        for m in messages
    ]


def _render_with_pictures(
    chat_format: ChatFormat, messages: Sequence[Message], marks: Collection[str], render: _Render
) -> str:
    """The text has each picture's mark where the template would have put its placeholder.

    A template writes the same placeholder for every picture, and a user's text may spell it too. So the template is run
    with a sentinel in place of its placeholder, and each sentinel then becomes its picture's mark.

    Many templates take pictures only from the user, and a transcript's takes none. In those cases the mark goes into
    the message's text, wrapped as the model's own template would wrap it.
    """
    probe, roles = (
        _with_sentinel(chat_format, chat_format.template),
        {m["role"] for m in messages if _marks_in(m, marks)},
    )
    before, after = _text_around_placeholder(chat_format, render)

    def inline(message: Message) -> Message:
        if not _marks_in(message, marks):
            return message
        wrapped = MARK.sub(lambda m: before + m[0] + after if m[0] in marks else m[0], message["content"])
        return {**message, "content": wrapped}

    for native in filter(None, dict.fromkeys([frozenset(roles), frozenset(roles & {"user"})])):
        given, expected, texts = [], [], []
        for message in messages:
            if message["role"] not in native or not (found := _marks_in(message, marks)):
                given.append(inline(message))
                continue
            pieces = list(filter(None, MARK.split(message["content"])))
            given.append({**message, "content": [_IMAGE_PART if p in marks else _text_part(p) for p in pieces]})
            expected += found
            texts += [piece.strip() for piece in pieces if piece not in marks]
        first, *rest = (text := _try_render(render, probe, given)).split(_SENTINEL)
        if len(rest) == len(expected) and all(each in text for each in texts):
            return first + "".join(mark + following for mark, following in zip(expected, rest, strict=True))
    return render(chat_format, list(map(inline, messages)))


def _marks_in(message: Message, marks: Collection[str]) -> list[str]:
    content = message["content"]
    return [mark for mark in MARK.findall(content) if mark in marks] if isinstance(content, str) else []


def _with_sentinel(chat_format: ChatFormat, template: str | None) -> ChatFormat:
    placeholder = chat_format.picture_placeholder
    tokens = {name: text.replace(placeholder, _SENTINEL) for name, text in chat_format.special_tokens.items()}
    return replace(chat_format, template=template and template.replace(placeholder, _SENTINEL), special_tokens=tokens)


def _text_around_placeholder(chat_format: ChatFormat, render: _Render) -> tuple[str, str]:
    """What the model's own template writes before and after its placeholder."""
    message = {"role": "user", "content": [_text_part(_PROBE_BEFORE), _IMAGE_PART, _text_part(_PROBE_AFTER)]}
    text = _try_render(render, _with_sentinel(chat_format, chat_format.picture_template), [message])
    before, sentinel, after = text.partition(_PROBE_BEFORE)[2].partition(_PROBE_AFTER)[0].partition(_SENTINEL)
    return (before, after) if sentinel else ("", "")


def _try_render(render: _Render, chat_format: ChatFormat, messages: Sequence[Message]) -> str:
    try:
        return render(chat_format, messages)
    except GramaryeError:  # This was only a probe. A broken template fails again on the real chat.
        return ""


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _add_breaks(template: nodes.Template) -> nodes.Template:
    """Ends a template's loops once they can have no further effect.

    Many templates search the whole chat for each message. They set a flag where a program would break, since not every
    Jinja has `break`, and so take quadratic time.
    """
    for loop in list(template.find_all(nodes.For)):
        match loop:
            case nodes.For(target=nodes.Name(name=variable), body=[nodes.If() as branch], else_=[], test=None):
                _add_break(branch, {variable, "loop"})
    return template


def _add_break(branch: nodes.If, changing_names: set[str]) -> None:
    """`branch` is the loop's whole body."""
    has_alternative = branch.elif_ or branch.else_
    only_sets_flags = branch.body and all(_sets_flag(statement, changing_names) for statement in branch.body)
    stop = nodes.Break(lineno=branch.lineno)
    # An iteration that does nothing leaves the flag unchanged, so all later ones do nothing too.
    if _is_flag(branch.test, changing_names):
        if not branch.body:
            branch.body.append(stop)
        elif not has_alternative:
            branch.else_.append(stop)
    elif only_sets_flags and not (has_alternative or branch.find(nodes.Call)):
        branch.body.append(stop)  # Later iterations could only set the same values again.


def _is_flag(test: nodes.Node, changing_names: set[str]) -> bool:
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=name)):
            return name not in changing_names
    return False


def _sets_flag(statement: nodes.Node, changing_names: set[str]) -> bool:
    match statement:
        case nodes.Assign(target=nodes.NSRef(name=name), node=nodes.Const()):
            return name not in changing_names
    return False
