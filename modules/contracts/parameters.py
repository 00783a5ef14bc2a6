"""One request's sampling parameters, read from any of the spellings that clients use."""

import reprlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import ValidationError, model_validator

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.parameter_forms import BAN_BIAS
from modules.contracts.parameter_groups import Cutoffs, Drawing, Guidance, Repetition, Shape, Surprise

__all__ = ["BAN_BIAS", "GROUPS", "SamplingParams", "parse_sampling"]

GROUPS = (Shape, Cutoffs, Repetition, Surprise, Guidance, Drawing)
_BAN_SPELLINGS = {"banned_tokens": "custom_token_bans", "ignore_eos": "ban_eos_token"}
# On servers that use these field names, dynamic temperature replaces the fixed one. SillyTavern still sends a fixed
# one, at the middle of the range, which must be ignored.
_REPLACING_SPELLINGS = {"min_temp", "max_temp", "dynatemp_range"}


class SamplingParams(Drawing, Guidance, Surprise, Repetition, Cutoffs, Shape):  # Pydantic lists the last base first.
    @model_validator(mode="before")
    @classmethod
    def _reconcile_spellings(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        for name, other in _BAN_SPELLINGS.items():
            if fields.get(other) and not fields.get(name):  # An empty field must not undo its alias's ban.
                fields.pop(name, None)
        low, high = fields.get("min_temp", 1), fields.get("max_temp", 1)
        if isinstance(low, int | float) and isinstance(high, int | float) and low < high:
            fields.setdefault("dynamic_temperature", True)  # tabbyAPI's clients have no switch for it.
        if fields.get("dynamic_temperature") is True and fields.keys() & _REPLACING_SPELLINGS:
            fields["temperature"] = 1
        return fields

    @model_validator(mode="after")
    def _refuse_contrastive_search(self) -> Self:
        if self.penalty_alpha > 0:
            message = "penalty_alpha asks for contrastive search, which is not supported. Set it to 0 or leave it out."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "penalty_alpha")
        return self

    def given_values(self) -> dict[str, Any]:
        """The sampling parameters that were explicitly set, under their canonical names, to override a preset with."""
        return {name: getattr(self, name) for name in SamplingParams.model_fields if name in self.model_fields_set}


def parse_sampling(fields: Mapping[str, object]) -> SamplingParams:
    """For values that a person wrote, in a file or on the page."""
    try:
        return SamplingParams.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name, reason = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
        message = f"{name} cannot be {reprlib.repr(first['input'])}. {reason[0].upper()}{reason[1:]}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, name) from error
