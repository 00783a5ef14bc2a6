"""Renders chat templates. They come with models and may be hostile: call this in a sandbox, which stops loops."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat

Message = Mapping[str, str]

MAX_PROMPT_CHARACTERS = 20_000_000
FALLBACK_WARNING = "This model has no chat template, so a plain transcript is used. An instruct model chats better."
FALLBACK_STOPS = ("\nUser:",)
_FALLBACK_TEMPLATE = (
    "{{ bos_token if wants_bos else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}Assistant:"
)


def render_chat(chat_format: ChatFormat, messages: Sequence[Message], enable_thinking: bool | None = None) -> str:
    variables = {**chat_format.special_tokens, "wants_bos": chat_format.wants_bos, "tools": None, "documents": None}
    if enable_thinking is not None:  # Templates ask whether it is defined.
        variables["enable_thinking"] = enable_thinking
    try:
        template = _compile(chat_format.template or _FALLBACK_TEMPLATE)
        pieces, length = [], 0
        for piece in template.generate(variables, messages=list(messages), add_generation_prompt=True):
            pieces.append(piece)
            length += len(piece)
            if length > MAX_PROMPT_CHARACTERS:
                raise broken_template(f"wrote more than the limit of {MAX_PROMPT_CHARACTERS:,} characters")
    except GramaryeError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise broken_template(f"failed with {type(error).__name__}: {error}") from error
    return "".join(pieces)


def broken_template(what_happened: str) -> GramaryeError:
    advice = "Replace the template in the model's files, or use /v1/completions."
    return GramaryeError(ErrorCode.MODEL_INVALID, f"The model's chat template {what_happened}. {advice}")


class _GenerationTag(Extension):
    """Marks a reply's span for training tools; here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance attribute.

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it may not read the attribute {attribute}")  # Jinja's default is an empty string.


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, globals={"raise_exception": _refuse_messages, "strftime_now": _now})


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would escape HTML.


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse_messages(reason: str) -> NoReturn:
    message = f"The model's chat template refuses these messages: {reason}"
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "messages")
