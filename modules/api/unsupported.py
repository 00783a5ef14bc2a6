"""Fields of other servers that would change the reply. Ignoring one would be a silent wrong result."""

from collections.abc import Mapping

from modules.contracts.errors import ErrorCode, GramaryeError

_ADVICE = {
    "functions": "Send them as tools.",
    "banned_strings": "Use banned_tokens, or a grammar.",
    "custom_stopping_strings": "Send them as a list in stop.",
    "bad_words": "Use banned_tokens, or a grammar.",
    "allowed_token_ids": "Use a grammar with token terminals.",
    "response_prefix": "End the messages with that text from the assistant, and set continue_.",
}
_OFF_WHEN_EMPTY = frozenset(
    {
        *_ADVICE,
        "images",
        "image_data",
        "audio",
        "structural_tag",
        "use_beam_search",
        "include_stop_str_in_output",
        "truncate_prompt_tokens",
        "token_healing",
    }
)


def refuse_unsupported_fields(fields: Mapping[str, object], has_tools: bool) -> None:
    refused = {
        "tools": not has_tools and bool(fields.get("tools")),
        "format": fields.get("format", "") != "",  # Even {} constrains.
        "web_search_options": "web_search_options" in fields,
        "modalities": fields.get("modalities", ["text"]) not in ([], ["text"]),
        "best_of": fields.get("best_of", 1) not in (1, fields.get("n")),
        "num_beams": fields.get("num_beams", 1) not in (0, 1),
    }
    for name, value in fields.items():
        if refused.get(name) or (name in _OFF_WHEN_EMPTY and value):
            raise unsupported(name, _ADVICE.get(name, "Leave it out."), name)


def unsupported(what: str, advice: str, param: str) -> GramaryeError:
    message = f"{what} is not supported, and ignoring it would change the reply. {advice}"
    return GramaryeError(ErrorCode.UNSUPPORTED, message, param)
