"""What a run asks of each row. It is saved with the results, so that the form is free to change."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from modules.contracts.constraints import Constraint
from modules.contracts.generation import ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.job_file import CannotResumeError
from modules.extraction.recipe import Recipe
from modules.store.atomic import write_atomically
from modules.tables.table import ReadOptions

SETUP_FILE = "setup.json"


@dataclass(frozen=True)
class Setup:
    prompt: str
    system: str
    constraint: Constraint
    max_tokens: int
    options: ReadOptions | None  # None for a job of format 1, which did not record them.
    is_trial: bool = False
    model: str = ""  # With `notes`, filled in when the run begins.
    notes: tuple[str, ...] = ()  # On how the input was read.

    def recipe(self, user: str) -> Recipe:
        settings = ReplySettings(SamplingParams(do_sample=False), self.max_tokens, shrink_to_fit=True, user=user)
        return Recipe(self.model, self.prompt, self.constraint, settings, self.system)


def read_setup(folder: Path) -> Setup | None:
    if not (path := folder / SETUP_FILE).exists():
        return None
    try:
        return TypeAdapter(Setup).validate_json(path.read_bytes())
    except ValidationError:
        raise CannotResumeError(f"{SETUP_FILE} is damaged, or is from a later version of Gramarye.") from None


def write_setup(folder: Path, setup: Setup) -> None:
    write_atomically(folder / SETUP_FILE, TypeAdapter(Setup).dump_json(setup, indent=1))
