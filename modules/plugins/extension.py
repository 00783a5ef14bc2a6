"""One extension as the server knows it: its state, what it registers, and its settings as the fields of a form."""

import asyncio
import copy
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Literal, NamedTuple

from starlette.routing import compile_path

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.extension_code import ExtensionCode
from modules.contracts.extensions import Route, Setting
from modules.contracts.loader import LoaderSpec
from modules.contracts.users import Permission
from modules.grammar.readers.detection import detect_kind
from modules.plugins.discovery import ExtensionSource, params_of
from modules.plugins.hooks import HookError, expect, plain_items

_MAX_SETTING_CHARACTERS = 100_000
_NOT_SETTINGS = ("display_name", "is_tab")
_SECRET_ENDINGS = ("api_key", "apikey", "password", "secret", "access_token")

_FieldKind = Literal["switch", "whole", "number", "text", "json"]
_FIELD_KINDS: Mapping[type, _FieldKind] = {bool: "switch", int: "whole", float: "number", str: "text"}


@dataclass(frozen=True)
class Registrations:
    """What an extension adds to the server while it is on."""

    css: str = ""
    script: str = ""
    routes: tuple[Route, ...] = ()
    grammars: dict[str, Constraint] = field(default_factory=dict)
    loaders: tuple[LoaderSpec, ...] = ()


@dataclass(eq=False)
class Extension:
    source: ExtensionSource
    status: Literal["off", "on", "failed"] = "off"
    problem: str = ""  # Why it failed.
    num_worker_losses: int = 0  # Consecutive requests whose worker died while it ran this extension's hooks.
    warning: str = ""  # The latest warning from outside a request.
    module: ModuleType | None = None  # Kept while it is off, because the components of its ui() refer to it.
    imported: ExtensionSource | None = None  # The source that `module` came from.
    version: int = 0
    defaults: dict[str, Any] = field(default_factory=dict)
    registrations: Registrations = field(default_factory=Registrations)
    resource: Any = None  # What its lifespan yielded.
    stop_lifespan: asyncio.Event = field(default_factory=asyncio.Event)
    lifespan_task: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.source.code.name

    @property
    def title(self) -> str:
        return str(self.params.get("display_name") or self.name.replace("_", " ").capitalize())

    @property
    def params(self) -> dict[str, Any]:
        return params_of(self.module) if self.module else {}

    def hook(self, name: str) -> Callable[..., Any] | None:
        found = getattr(self.module, name, None)
        return found if callable(found) else None

    def code(self) -> ExtensionCode:
        """What a worker needs to import the extension, with its current params."""
        source = self.imported or self.source
        return replace(source.code, version=self.version, params=copy.deepcopy(plain_items(self.params)))


def _checked_routes(_: Extension, given: Any) -> tuple[Route, ...]:
    routes = tuple(expect(route, Route) for route in given)
    for route in routes:
        if route.permission not in (Permission.USER, Permission.OWNER):
            raise HookError(f"The route {route.path} must be for Permission.USER or Permission.OWNER.")
        if not route.path.startswith("/"):
            raise HookError(f"The route {route.path} must begin with a slash.")
        compile_path(route.path)
    return routes


def _checked_grammars(_: Extension, given: Mapping[str, Any]) -> dict[str, Constraint]:
    return {
        str(name): each if isinstance(each, Constraint) else Constraint(detect_kind(expect(each, str)), each)
        for name, each in given.items()
    }


def _checked_loaders(extension: Extension, given: Any) -> tuple[LoaderSpec, ...]:
    specs = tuple(replace(expect(spec, LoaderSpec), extension=extension.code()) for spec in given)
    if any(spec.weight_bytes for spec in specs):  # The processes that inspect models import no extension.
        raise HookError("An extension's loader cannot have weight_bytes. Register it under gramarye.loaders instead.")
    return specs


# For each hook: its field in Registrations, and the function that checks its result.
REGISTRATION_HOOKS: Mapping[str, tuple[str, Callable[[Extension, Any], Any]]] = {
    "custom_css": ("css", lambda _, given: expect(given or "", str)),
    "custom_js": ("script", lambda _, given: expect(given or "", str)),
    "routes": ("routes", _checked_routes),
    "grammars": ("grammars", _checked_grammars),
    "loaders": ("loaders", _checked_loaders),
}


class SettingField(NamedTuple):
    """One of an extension's params, as a field of its form."""

    key: str
    kind: _FieldKind
    value: Any
    setting: Setting

    @property
    def text(self) -> str:
        if self.setting.is_secret:
            return ""
        return json.dumps(self.value, indent=2, ensure_ascii=False) if self.kind == "json" else str(self.value)


def fields_of(extension: Extension) -> list[SettingField]:
    declared = getattr(extension.module, "SETTINGS", None)
    fields = []
    for key, value in plain_items(extension.params).items():
        setting = declared.get(key) if isinstance(declared, dict) else None
        kind = _FIELD_KINDS.get(type(extension.defaults.get(key, value)), "json")
        if not isinstance(setting, Setting):
            is_secret = kind == "text" and key.lower().endswith(_SECRET_ENDINGS)
            setting = Setting(key.replace("_", " ").capitalize(), is_secret=is_secret)
            kind = "number" if kind == "whole" else kind  # A default of 0 may mean 0.0, so fractions are allowed.
        if key not in _NOT_SETTINGS:
            is_multiline = setting.is_multiline or kind == "json" or "\n" in str(value)
            fields.append(SettingField(key, kind, value, replace(setting, is_multiline=is_multiline)))
    return fields


def checked_values(extension: Extension, given: Mapping[str, object]) -> dict[str, Any]:
    """Converts and checks a submitted form. A value has its field's type, or is the text that was typed for it."""
    fields = {field.key: field for field in fields_of(extension)}
    if unknown := given.keys() - fields.keys():
        message = f"{extension.name} has no setting named {min(unknown)[:100]}. Reload the page."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    return {key: _checked_value(fields[key], value) for key, value in given.items()}


def _checked_value(field: SettingField, value: Any) -> Any:
    if len(str(value)) > _MAX_SETTING_CHARACTERS:
        raise _invalid(field, f"at most {_MAX_SETTING_CHARACTERS:,} characters long")
    if field.kind in ("whole", "number"):
        return _checked_number(field, value)
    if field.kind == "json":
        return _checked_json(field, value)
    if not isinstance(value, bool if field.kind == "switch" else str):
        raise _invalid(field, "on or off" if field.kind == "switch" else "text")
    if field.setting.choices and value not in field.setting.choices:
        raise _invalid(field, f"one of {', '.join(field.setting.choices)}")
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _checked_number(field: SettingField, value: Any) -> float:
    low, high = field.setting.limits or (-math.inf, math.inf)
    span = f" from {low:g} to {high:g}" if field.setting.limits else ""
    invalid = _invalid(field, f"a {'whole ' * (field.kind == 'whole')}number{span}")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid from error
    if not (math.isfinite(number) and low <= number <= high) or (field.kind == "whole" and not number.is_integer()):
        raise invalid
    is_whole = number.is_integer() and (field.kind == "whole" or isinstance(field.value, int))
    return int(number) if is_whole else number


def _checked_json(field: SettingField, value: Any) -> Any:
    try:
        read = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise _invalid(field, f"JSON ({error})") from error
    kind = dict if isinstance(field.value, dict) else list
    if not plain_items({"": read}) or (field.value is not None and not isinstance(read, kind)):
        raise _invalid(field, f"a JSON {'object' if kind is dict else 'list'}")
    return read


def _invalid(field: SettingField, requirement: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, f"“{field.setting.label}” must be {requirement}.", field.key)
