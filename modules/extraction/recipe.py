"""What is asked of each row, and the digests by which a later run knows that it asks the same."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePath

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import ReplySettings
from modules.contracts.loader import LoadSettings
from modules.tables.table import Row


@dataclass(frozen=True)
class Recipe:
    model: str
    prompt: str
    constraint: Constraint
    settings: ReplySettings
    system: str = ""
    adapters: tuple[str, ...] = ()  # Those that the job names itself.
    loading: LoadSettings | None = None  # With the model's saved settings in them. None if they are not known.

    @property
    def gives_json(self) -> bool:
        return self.constraint.kind is ConstraintKind.JSON_SCHEMA

    @property
    def prompt_digest(self) -> str:
        return digest([self.system, self.prompt])

    def fingerprint(self) -> dict[str, str]:
        """Keyed by the words that an error uses. Saved on disk, so a key's meaning must never change.

        The constraint must have compiled.
        """
        sampling = self.settings.sampling.model_dump(mode="json", exclude_defaults=True)
        source = self.constraint.source.replace("\r\n", "\n")
        digests = {
            "model": digest([_short_name(self.model), *(PurePath(name).name for name in self.adapters)]),
            "prompt": self.prompt_digest,
            "schema or grammar": digest(json.dumps(json.loads(source)) if self.gives_json else source),
            "sampling": digest([sampling, self.settings.max_tokens, self.settings.finish_in_budget]),
        }
        if self.loading:
            digests["list of adapters"] = digest([_short_name(str(path)) for path in self.loading.loras])
            digests["chat template"] = digest(self.loading.chat_template)
        return digests


def digest(part: object) -> str:
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()


def _short_name(model: str) -> str:
    """With its owner or folder, since many are called "final"; but no more, so that a job can move to another disk."""
    return "/".join((Path(model).resolve() if os.path.exists(model) else PurePath(model)).parts[-2:])


class InputDigest:
    """Of the values and not the bytes, so that saving a file again is no change."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.num_rows = 0

    def add(self, row: Row) -> Row:
        self._hash.update(json.dumps(row.values).encode())
        self.num_rows += 1
        return row

    def __str__(self) -> str:
        return self._hash.hexdigest()
