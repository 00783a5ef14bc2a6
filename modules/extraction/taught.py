"""The recipe saved with an adapter that was trained for a job, and how a later job applies it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.limits import is_widened
from modules.extraction.recipe import Recipe, TaughtFormat, default_prompt, named_columns
from modules.extraction.tables.table import column_key, format_names
from modules.grammar.readers.json_text import read_json
from modules.models.inspection.adapters import carried_recipe


class TaughtRecipe(BaseModel):
    """All that a job needs to prompt the model exactly as in training."""

    format: Literal[1] = 1
    model: str  # The base model.
    prompt: str
    system: str
    constraint: Constraint
    answers: TaughtFormat

    def applied_to(self, recipe: Recipe, columns: Sequence[str]) -> Recipe:
        """Fills in what the recipe leaves out. Raises if it asks for something that the adapter was not taught."""
        taught, given = self.constraint, recipe.constraint
        is_wider = recipe.gives_json and given.kind is taught.kind and _is_wider(taught.source, given.source)
        if given.source != taught.source and not is_wider:
            raise _differs("another schema or grammar", "Use that one, teach again, or use another model.")
        if recipe.examples or recipe.quote:
            raise _differs("its examples and quoted fields", "Leave yours out, or teach again with them.")
        if recipe.system and recipe.system != self.system:
            raise _differs("another system message" if self.system else "no system message", "Leave out --system.")
        if recipe.prompt and _wording(recipe.prompt) != _wording(self.prompt):
            advice = "Leave out --prompt, or change only the columns' names in it."
            raise _differs(f"the prompt {self.prompt[:300]!r}", advice)
        constraint = replace(taught, source=given.source)
        prompt = recipe.prompt or self._prompt_for(columns)
        return replace(recipe, prompt=prompt, system=self.system, constraint=constraint, taught=self.answers)

    def _prompt_for(self, columns: Sequence[str]) -> str:
        """The training prompt, adapted to an input whose text column may have another name."""
        named = list(dict.fromkeys(named_columns(self.prompt)))
        missing = [name for name in named if column_key(name) not in map(column_key, columns)]
        if not missing:
            return self.prompt
        if len(named) > 1:
            advice = f"The input has no {format_names(missing)}. Give that prompt with your columns' names in it."
            raise _differs(f"the prompt {self.prompt[:300]!r}", advice)
        return self.prompt.replace(f"{{{missing[0]}}}", default_prompt(columns))


def find_taught(paths: Sequence[Path]) -> TaughtRecipe | None:
    """The recipe saved with one of these adapters or models, if any. Raises if several have one."""
    found = {path: text for path in paths if (text := carried_recipe(path))}
    if len(found) > 1:
        message = f"{format_names([path.name for path in found])} were each taught a job. Use one at a time."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "lora")
    for path, text in found.items():
        try:
            return TaughtRecipe.model_validate_json(text)
        except ValidationError:
            message = f"The recipe in {path} is damaged, or is from a later version of Gramarye. Teach it again."
            raise GramaryeError(ErrorCode.MODEL_INVALID, message, "lora") from None
    return None


def _is_wider(taught: str, given: str) -> bool:
    return is_widened(read_json(taught), read_json(given))


def _wording(prompt: str) -> str:
    """The prompt without its columns' names."""
    for name in named_columns(prompt):
        prompt = prompt.replace(f"{{{name}}}", "{}")
    return prompt.strip()


def _differs(what: str, advice: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, f"The adapter was taught with {what}. {advice}", "lora")
