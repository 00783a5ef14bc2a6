"""Fields of other servers that would change the reply. Ignoring one would be a silent wrong result."""

from collections.abc import Mapping

from modules.contracts.errors import ErrorCode, GramaryeError

_CONSTRAINTS = (
    "regex_pattern guided_regex guided_choice guided_grammar structured_outputs "
    "tools functions banned_strings bad_words allowed_token_ids stop_token_ids"
)
_OTHERS = (
    "echo suffix logprobs top_logprobs presence_penalty frequency_penalty negative_prompt preset "
    "dynamic_temperature smoothing_factor top_n_sigma top_a epsilon_cutoff eta_cutoff xtc_probability "
    "adaptive_target no_repeat_ngram_size dry_multiplier penalty_alpha mirostat_mode"
)
_OFF_WHEN_EMPTY = frozenset(f"{_CONSTRAINTS} {_OTHERS}".split())
_OFF_AT_ONE = frozenset({"n", "best_of", "typical_p", "tfs", "encoder_repetition_penalty", "guidance_scale"})


def refuse_unsupported_fields(fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        is_schema = name in ("guided_json", "format") and value != ""  # Even {} constrains.
        if is_schema or (name in _OFF_WHEN_EMPTY and value) or (name in _OFF_AT_ONE and value != 1):
            message = f"{name} is not supported, and ignoring it would change the reply. Leave it out."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, name)
