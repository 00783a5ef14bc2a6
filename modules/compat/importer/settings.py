"""Imports settings.yaml or settings.json as the web UI's preferences."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter, ValidationError

from modules.compat.importer.job import ImportJob
from modules.compat.importer.user_files import ImportedPreset, import_settings_persona
from modules.contracts.errors import GramaryeError
from modules.contracts.parameter_forms import as_text
from modules.contracts.parameters import SamplingParams, parse_sampling
from modules.contracts.users import OWNER
from modules.store.cards import parse_document
from modules.store.character import UserPersona
from modules.store.chat_records import ChatSetup, Mode
from modules.store.database import Preferences
from modules.store.files import as_mapping, decode_text, parse_yaml_map, read_bytes
from modules.store.profiles import PersonaLibrary

_KIND = "Settings"
_MAX_BYTES = 4 * 2**20
_FORMAT_HINT = 'Write one setting on each line, such as "mode: chat".'
_RENAMED: Mapping[str, tuple[str, type]] = {
    "max_new_tokens": ("max_tokens", int),
    "truncation_length": ("context_limit", int),
    "add_bos_token": ("add_bos", bool),
    "custom_system_message": ("system_prompt", str),
    "start_with": ("start_with", str),
    "enable_thinking": ("enable_thinking", bool),
    "grammar_string": ("chat_grammar_source", str),
}
_VALIDATORS: Mapping[type, TypeAdapter[Any]] = {
    int: TypeAdapter(Annotated[int, Field(ge=0, le=2**24)]),
    bool: TypeAdapter(bool),
    str: TypeAdapter(Annotated[str, Field(coerce_numbers_to_str=True)]),
}


@dataclass(frozen=True)
class ImportedNames:
    """The imported items that settings can refer to, keyed by their names in the installation."""

    presets: Mapping[str, ImportedPreset]
    characters: Mapping[str, str]
    personas: Mapping[str, str]


def import_settings(job: ImportJob, names: ImportedNames) -> ChatSetup:
    """Returns the chat setup that the settings imply, for the imported chats."""
    named = [path for path in job.source.flag_paths("--settings") if path.is_file()]
    paths = list(dict.fromkeys([*named, *job.source.existing("settings.yaml", "settings.json")]))
    for path in paths[1:]:
        job.skip(path, f"{job.source.display_path(paths[0])} is used in its place.")
    values: dict[str, Any] = {}
    for path in paths[:1]:
        with job.skipping_on_error(path):
            values = _SettingsReader(job, path, _read(path), names).preferences()
            _save(job, path, values)
    default_mode: Mode = "instruct" if job.source.is_new_layout else "chat-instruct"
    return ChatSetup(values.get("mode", default_mode), "", values.get("persona", ""), values.get("system_prompt", ""))


@dataclass(frozen=True)
class _SettingsReader:
    """Translates the settings. Each step pops those it handles from `remaining`, so the rest have no counterpart."""

    job: ImportJob
    path: Path
    remaining: dict[str, object]
    names: ImportedNames

    def preferences(self) -> dict[str, Any]:
        values = {**self._sampling(), **self._renamed(), **self._stop_strings(), **self._chat()}
        if unused := [name for name, value in self.remaining.items() if value not in (None, "", [])]:
            self.job.skip(self.path, f"These settings have no counterpart here: {', '.join(unused)}.")
        return values

    def _sampling(self) -> dict[str, Any]:
        """A preset sets every sampler, since those that it leaves out are neutral."""
        named = self._pop("preset", str)
        preset = self.names.presets.get(named or ("Top-P" if self.job.source.is_new_layout else "min_p"))
        if named and not preset:
            self._skip("preset", f"{named} is not among the presets that were imported")
        values = dict(parse_sampling(preset.values)) if preset else {}
        for name in list(self.remaining):
            try:
                own = parse_sampling({name: self.remaining[name]}).given_values()
            except GramaryeError as error:
                self._skip(name, str(error).rstrip("."))
                del self.remaining[name]
            else:
                values |= own
                if own:
                    del self.remaining[name]
        preferences = {name: _as_preference(name, value) for name, value in values.items() if value not in (None, {})}
        return preferences | ({"preset": preset.name} if preset and preset.name else {})

    def _renamed(self) -> dict[str, Any]:
        taken = {ours: self._pop(theirs, kind) for theirs, (ours, kind) in _RENAMED.items()}
        is_automatic = self._pop("auto_max_new_tokens", bool)
        if is_automatic or (is_automatic is None and self.job.source.is_new_layout):
            taken["max_tokens"] = 0
        if str(taken["chat_grammar_source"] or "").strip():
            taken["chat_grammar"] = "Custom"
        return {name: value for name, value in taken.items() if value not in (None, "")}

    def _stop_strings(self) -> dict[str, Any]:
        given = self.remaining.pop("custom_stopping_strings", None)
        try:
            strings = ast.literal_eval(f"[{given}]") if isinstance(given, str) else given or []
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            strings = None
        if not isinstance(strings, list) or not all(isinstance(text, str) for text in strings):
            self._skip("custom_stopping_strings", "it should be texts in quotes, between commas")
            return {}
        return {"stop_strings": as_text(tuple(filter(None, strings)))} if any(strings) else {}

    def _chat(self) -> dict[str, Any]:
        mode, character = (self._pop("mode", str) or "").lower(), self._pop("character", str)
        mode = "chat" if mode == "cai-chat" else mode
        if mode and mode not in get_args(Mode):
            self._skip("mode", "it should be instruct, chat or chat-instruct")
            mode = ""
        if character not in (None, "", "None", *self.names.characters):
            self._skip("character", f"{character} is not among the characters that were imported")
        values = {"mode": mode, "character": self.names.characters.get(character), "persona": self._persona()}
        return {name: value for name, value in values.items() if value}

    def _persona(self) -> str | None:
        chosen, name, bio = (self._pop(key, str) for key in ("user", "name1", "user_bio"))
        saved = UserPersona("You")
        if chosen in self.names.personas:
            library = next(
                each for each in map(PersonaLibrary, self.job.source.existing("users")) if chosen in each.names()
            )
            saved = library.read(chosen)
        own = UserPersona(" ".join((name or "").split()) or saved.name, bio or saved.bio)
        if own == saved:
            return self.names.personas.get(chosen)
        with self.job.skipping_on_error(self.path):
            return import_settings_persona(self.job, self.path, own)
        return None

    def _pop(self, name: str, kind: type) -> Any:
        value = self.remaining.pop(name, None)
        try:
            return None if value is None else _VALIDATORS[kind].validate_python(value)
        except ValidationError as error:
            self._skip(name, error.errors()[0]["msg"].replace("Input", "it"))
            return None

    def _skip(self, name: str, cause: str) -> None:
        self.job.skip(self.path, f"The setting {name} is left out: {cause}.")


def _read(path: Path) -> dict[str, object]:
    data = read_bytes(path, _MAX_BYTES)
    if path.suffix.lower() != ".json":
        return parse_yaml_map(decode_text(data).text, _FORMAT_HINT)
    return as_mapping(parse_document(path.name, data, "It should be one JSON object."), _FORMAT_HINT)


def _as_preference(name: str, value: object) -> object:
    """The web UI stores the seed as text, since JavaScript would round a large number."""
    return value if isinstance(value, int | float) and name != "seed" else as_text(value)


def _save(job: ImportJob, path: Path, values: Mapping[str, Any]) -> None:
    preferences = Preferences(job.database, OWNER)
    with job.database.transaction(writes=not job.is_dry_run):
        existing = preferences.read()
        differing = [name for name in values if existing.get(name, values[name]) != values[name]]
        # The grammar choice and its source belong together, so the choice is not imported if the user has another
        # source.
        is_grammar_own = any(name.startswith("chat_grammar") for name in differing)
        new = {n: v for n, v in values.items() if n not in existing and not (is_grammar_own and n == "chat_grammar")}
        if not job.is_dry_run:
            preferences.write(new)
    for name in dict.fromkeys("samplers" if name in SamplingParams.model_fields else name for name in new):
        job.imported(_KIND, name)
    if differing:
        job.skip(path, f"Your own values here are kept for: {', '.join(differing)}.")
    elif values and not new:
        job.present(_KIND, path.name)
