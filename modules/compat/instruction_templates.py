"""Converts text-generation-webui's old instruction templates (`turn_template`) to Jinja.

The store imports this module, so it must import nothing from the layers above the store.
"""

import json
from collections.abc import Mapping
from string import Template

from modules.store.files import UnusableFileError

_DEFAULT_TURN = "<|user|>\n<|user-message|>\n<|bot|>\n<|bot-message|>\n"
_JINJA = Template("""\
{% set system = messages | selectattr('role', 'equalto', 'system') | map(attribute='content') | join('\\n') %}
{{ $system -}}
{% for message in messages if message.role != 'system' %}
{% if message.role == 'assistant' %}
{{ $before_reply ~ message.content ~ $after_reply -}}
{% else %}
{{ $before_question ~ message.content ~ $after_question -}}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
{{ $generation_prompt -}}
{% endif %}
""")


def is_turn_template(fields: Mapping[str, object]) -> bool:
    return "turn_template" in fields or {"user", "bot"} <= fields.keys()


def as_jinja(fields: Mapping[str, object]) -> str:
    user, bot, turn, context, default_system = (
        _text(fields, name) for name in ("user", "bot", "turn_template", "context", "system_message")
    )
    turn = turn.replace("\\n", "\n") or _DEFAULT_TURN  # YAML's single quotes leave the escape as it is.
    before_question, _, rest = turn.partition("<|user-message|>")
    between, found, after_reply = rest.partition("<|bot-message|>")
    if not found:
        raise UnusableFileError("its turn_template needs <|user-message|> and then <|bot-message|>. Correct it.")
    after_question, mark, before_reply = between.partition("<|bot|>")
    parts = {
        "before_question": before_question,
        "after_question": after_question,
        "before_reply": mark + before_reply,
        "after_reply": after_reply,
    }
    parts = {name: part.replace("<|user|>", user).replace("<|bot|>", bot) for name, part in parts.items()}
    # A model generates the space as part of its first token.
    parts["generation_prompt"] = parts["before_reply"].rstrip(" ")
    return _JINJA.substitute(
        {name: _quoted(part) for name, part in parts.items()}, system=_system_expression(context, default_system)
    )


def _system_expression(context: str, default: str) -> str:
    """Returns the Jinja expression that renders the system message."""
    before, found, after = context.partition("<|system-message|>")
    if found:
        return f"{_quoted(before)} ~ (system or {_quoted(default)}) ~ {_quoted(after)}"
    return f"{_quoted(context)} ~ (system ~ '\\n\\n' if system else '')"


def _text(fields: Mapping[str, object], name: str) -> str:
    if not isinstance(value := fields.get(name) or "", str):
        raise UnusableFileError(f"its {name} is not a text. Put it in quotes.")
    return value


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
