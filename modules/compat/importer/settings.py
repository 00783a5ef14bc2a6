"""Brings settings.yaml or settings.json into the page's preferences."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter, ValidationError

from modules.compat.importer.job import ImportJob
from modules.compat.importer.user_files import ImportedPreset, bring_own_persona
from modules.contracts.errors import GramaryeError
from modules.contracts.parameter_forms import as_text
from modules.contracts.parameters import SamplingParams, parse_sampling
from modules.contracts.users import OWNER
from modules.store.cards import parse_document
from modules.store.character import UserPersona
from modules.store.chat_records import ChatSetup, Mode
from modules.store.database import Preferences
from modules.store.files import as_named_values, decode_text, parse_yaml_map, read_bytes
from modules.store.profiles import PersonaLibrary

_KIND = "Settings"
_MAX_BYTES = 4 * 2**20
_FORM = 'Write one setting on each line, such as "mode: chat".'
_RENAMED: Mapping[str, tuple[str, type]] = {
    "max_new_tokens": ("max_tokens", int),
    "truncation_length": ("context_limit", int),
    "add_bos_token": ("add_bos", bool),
    "custom_system_message": ("system_prompt", str),
    "start_with": ("start_with", str),
    "enable_thinking": ("enable_thinking", bool),
    "grammar_string": ("chat_grammar_source", str),
}
_READERS: Mapping[type, TypeAdapter[Any]] = {
    int: TypeAdapter(Annotated[int, Field(ge=0, le=2**24)]),
    bool: TypeAdapter(bool),
    str: TypeAdapter(Annotated[str, Field(coerce_numbers_to_str=True)]),
}


@dataclass(frozen=True)
class ImportedNames:
    """What the settings may name, by their names in the source."""

    presets: Mapping[str, ImportedPreset]
    characters: Mapping[str, str]
    personas: Mapping[str, str]


def bring_settings(job: ImportJob, brought: ImportedNames) -> ChatSetup:
    """Returns what the settings say of every chat."""
    named = [path for path in job.source.flag_paths("--settings") if path.is_file()]
    paths = list(dict.fromkeys([*named, *job.source.every("settings.yaml", "settings.json")]))
    for path in paths[1:]:
        job.skip(path, f"{job.source.shown(paths[0])} is used in its place.")
    values: dict[str, Any] = {}
    for path in paths[:1]:
        with job.trying(path):
            values = _SettingsReader(job, path, _read(path), brought).preferences()
            _save(job, path, values)
    their_default: Mode = "instruct" if job.source.is_new_layout else "chat-instruct"
    return ChatSetup(values.get("mode", their_default), "", values.get("persona", ""), values.get("system_prompt", ""))


@dataclass(frozen=True)
class _SettingsReader:
    """Each step takes its settings out of `rest`, so that those with no use are left over."""

    job: ImportJob
    path: Path
    rest: dict[str, object]
    brought: ImportedNames

    def preferences(self) -> dict[str, Any]:
        values = {**self._sampling(), **self._renamed(), **self._stop_strings(), **self._chat()}
        if unused := [name for name, value in self.rest.items() if value not in (None, "", [])]:
            self.job.skip(self.path, f"These settings have no counterpart here: {', '.join(unused)}.")
        return values

    def _sampling(self) -> dict[str, Any]:
        """A preset means all of them: what it leaves out is neutral."""
        named = self._take("preset", str)
        preset = self.brought.presets.get(named or ("Top-P" if self.job.source.is_new_layout else "min_p"))
        if named and not preset:
            self._refuse("preset", f"{named} is not among the presets that were imported")
        values = dict(parse_sampling(preset.values)) if preset else {}
        for name in list(self.rest):
            try:
                own = parse_sampling({name: self.rest[name]}).given_values()
            except GramaryeError as error:
                self._refuse(name, str(error).rstrip("."))
                del self.rest[name]
            else:
                values |= own
                if own:
                    del self.rest[name]
        shown = {name: _as_shown(name, value) for name, value in values.items() if value not in (None, {})}
        return shown | ({"preset": preset.name} if preset and preset.name else {})

    def _renamed(self) -> dict[str, Any]:
        taken = {ours: self._take(theirs, kind) for theirs, (ours, kind) in _RENAMED.items()}
        is_automatic = self._take("auto_max_new_tokens", bool)
        if is_automatic or (is_automatic is None and self.job.source.is_new_layout):
            taken["max_tokens"] = 0
        if str(taken["chat_grammar_source"] or "").strip():
            taken["chat_grammar"] = "Custom"
        return {name: value for name, value in taken.items() if value not in (None, "")}

    def _stop_strings(self) -> dict[str, Any]:
        given = self.rest.pop("custom_stopping_strings", None)
        try:
            strings = ast.literal_eval(f"[{given}]") if isinstance(given, str) else given or []
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            strings = None
        if not isinstance(strings, list) or not all(isinstance(text, str) for text in strings):
            self._refuse("custom_stopping_strings", "it should be texts in quotes, between commas")
            return {}
        return {"stop_strings": as_text(tuple(filter(None, strings)))} if any(strings) else {}

    def _chat(self) -> dict[str, Any]:
        mode, character = (self._take("mode", str) or "").lower(), self._take("character", str)
        mode = "chat" if mode == "cai-chat" else mode
        if mode and mode not in get_args(Mode):
            self._refuse("mode", "it should be instruct, chat or chat-instruct")
            mode = ""
        if character not in (None, "", "None", *self.brought.characters):
            self._refuse("character", f"{character} is not among the characters that were imported")
        values = {"mode": mode, "character": self.brought.characters.get(character), "persona": self._persona()}
        return {name: value for name, value in values.items() if value}

    def _persona(self) -> str | None:
        chosen, name, bio = (self._take(key, str) for key in ("user", "name1", "user_bio"))
        saved = UserPersona("You")
        if chosen in self.brought.personas:
            library = next(
                each for each in map(PersonaLibrary, self.job.source.every("users")) if chosen in each.names()
            )
            saved = library.read(chosen)
        own = UserPersona(" ".join((name or "").split()) or saved.name, bio or saved.bio)
        if own == saved:
            return self.brought.personas.get(chosen)
        with self.job.trying(self.path):
            return bring_own_persona(self.job, self.path, own)
        return None

    def _take(self, name: str, kind: type) -> Any:
        value = self.rest.pop(name, None)
        try:
            return None if value is None else _READERS[kind].validate_python(value)
        except ValidationError as error:
            self._refuse(name, error.errors()[0]["msg"].replace("Input", "it"))
            return None

    def _refuse(self, name: str, cause: str) -> None:
        self.job.skip(self.path, f"The setting {name} is left out: {cause}.")


def _read(path: Path) -> dict[str, object]:
    data = read_bytes(path, _MAX_BYTES)
    if path.suffix.lower() != ".json":
        return parse_yaml_map(decode_text(data), _FORM)
    return as_named_values(parse_document(path.name, data, "It should be one JSON object."), _FORM)


def _as_shown(name: str, value: object) -> object:
    """The page keeps the seed as text, since a browser would round a large number."""
    return value if isinstance(value, int | float) and name != "seed" else as_text(value)


def _save(job: ImportJob, path: Path, values: Mapping[str, Any]) -> None:
    preferences = Preferences(job.database, OWNER)
    with job.database.transaction(writes=not job.is_dry):
        existing = preferences.read()
        differing = [name for name in values if existing.get(name, values[name]) != values[name]]
        # One half of a grammar choice would change what the user's own half means.
        is_grammar_own = any(name.startswith("chat_grammar") for name in differing)
        new = {n: v for n, v in values.items() if n not in existing and not (is_grammar_own and n == "chat_grammar")}
        if not job.is_dry:
            preferences.write(new)
    for name in dict.fromkeys("samplers" if name in SamplingParams.model_fields else name for name in new):
        job.brought(_KIND, name)
    if differing:
        job.skip(path, f"Your own values here are kept for: {', '.join(differing)}.")
    elif values and not new:
        job.present(_KIND, path.name)
