"""Finds extensions without running them, and imports an extension's script in the server or in a worker."""

import ast
import importlib
import os
import re
import sys
import textwrap
from dataclasses import dataclass, field
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from modules.compat import facade
from modules.contracts.extension_code import ExtensionCode
from modules.contracts.extensions import HOOK_API
from modules.plugins.hooks import HookError

_ENTRY_POINT_GROUP = "gramarye.extensions"
BUNDLED_EXTENSIONS = Path(__file__).resolve().parents[2] / "extensions"
_NAME = re.compile(r"\w[\w-]{0,99}", re.ASCII)  # The name becomes part of a module's name and of a URL.
_MAX_DESCRIBED_BYTES = 2**19  # Every scan parses every script, even of an extension that is off.
_MAX_DESCRIPTION_CHARACTERS = 1000
NAME_RULE = "A name has up to 100 letters (A to Z), digits, _ and -, and does not begin with -."
# This file marks an installed extension until it is first switched on. It is under .git, so no repository can add or
# remove it.
NEW_MARK = ".git/gramarye-not-switched-on"


@dataclass(frozen=True)
class ExtensionSource:
    """An extension as it was found, before it is imported."""

    code: ExtensionCode
    origin: str  # Where it was found, for the page to show.
    description: str = ""
    file_times: tuple[tuple[str, int], ...] = ()  # Makes the source differ when a file changes.
    is_new: bool = field(default=False, compare=False)  # It has the NEW_MARK.


def discover(user_folder: Path) -> dict[str, ExtensionSource]:
    """Of extensions with the same name, the user's hides an installed package, which hides a bundled one."""
    found = [*_in_folder(BUNDLED_EXTENSIONS, "Bundled"), *_installed(), *_in_folder(user_folder, "In your data folder")]
    return {source.code.name: source for source in found if is_valid_name(source.code.name)}


def is_valid_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def skipped_folders(user_folder: Path) -> dict[str, str]:
    """Maps each entry of the user's folder that looks like an extension, but is not one, to the reason."""
    paths = (path for path in sorted(user_folder.glob("*")) if not path.name.startswith((".", "__")))
    return {path.name: reason for path in paths if (reason := _why_skipped(path))}


def import_script(code: ExtensionCode) -> ModuleType:
    """Never uses a cached module, so that a corrected script needs no restart. `code.params` override the script's."""
    # A request in the worker may still refer to a removed extension of the same name.
    if code.folder and os.path.exists(code.folder / NEW_MARK):
        raise HookError("It has been installed anew, and not switched on since.")
    facade.install()
    importlib.invalidate_caches()
    package = f"extensions.{code.name}" if code.folder else code.module
    for name in [name for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")]:
        del sys.modules[name]
    if code.folder:
        _add_package(package, code.folder)
    module = importlib.import_module(code.module)
    facade.check_imports(module)
    if (needed := getattr(module, "HOOK_API", HOOK_API)) not in range(1, HOOK_API + 1):
        raise HookError(f"It needs version {needed} of the hooks, and this release has {HOOK_API}. Update Gramarye.")
    params_of(module).update(code.params)
    return module


def params_of(module: ModuleType) -> dict[str, Any]:
    params = vars(module).setdefault("params", {})
    return params if isinstance(params, dict) else {}


def _in_folder(parent: Path, origin: str) -> list[ExtensionSource]:
    sources = []
    for folder in sorted(parent.glob("*")):
        if not os.path.isfile(script := folder / "script.py"):
            continue
        code = ExtensionCode(folder.name, f"extensions.{folder.name}.script", folder)
        watched = [*sorted(folder.glob("*.py")), folder / ".git/logs/HEAD"]  # git's log changes on every update.
        file_times = tuple((path.name, path.stat().st_mtime_ns) for path in watched if os.path.isfile(path))
        is_new = os.path.exists(folder / NEW_MARK)
        sources.append(ExtensionSource(code, origin, _description(script), file_times, is_new))
    return sources


def _why_skipped(path: Path) -> str:
    if not os.path.exists(path):
        return "It is a link that leads nowhere. Correct or remove it."
    if not path.is_dir():
        advice = {".py": "Move it into a folder of its own, as script.py.", ".zip": "Unpack it."}.get(path.suffix)
        return f"It is not a folder. {advice}" if advice else ""
    if not os.access(path, os.R_OK | os.X_OK):
        return "The server may not read it. Correct its permissions."
    if not os.path.isfile(path / "script.py"):
        inner = next((each for each in sorted(path.glob("*")) if os.path.isfile(each / "script.py")), None)
        return f"Its script.py is one level too deep. Move {inner.name} out of it." if inner else "It has no script.py."
    return "" if is_valid_name(path.name) else f"{NAME_RULE} Rename it."


def _installed() -> list[ExtensionSource]:
    return [
        ExtensionSource(
            ExtensionCode(entry.name, entry.value),
            f"From the package {entry.dist.name}" if entry.dist else "From a package",
            str(entry.dist.metadata.json.get("summary", "")) if entry.dist else "",
        )
        for entry in metadata.entry_points(group=_ENTRY_POINT_GROUP)
    ]


def _description(script: Path) -> str:
    try:
        source = script.read_bytes() if script.stat().st_size <= _MAX_DESCRIBED_BYTES else b""
        docstring = ast.get_docstring(ast.parse(source)) or ""
    # The parser raises MemoryError for deep nesting.
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return ""  # The error is reported when the extension is switched on.
    first = docstring.partition("\n\n")[0].encode(errors="replace").decode()
    return textwrap.shorten(first, _MAX_DESCRIPTION_CHARACTERS, placeholder="…")


def _add_package(name: str, folder: Path) -> None:
    """Scripts import their siblings as extensions.NAME.sibling, wherever the folder is."""
    parent, init_file = importlib.import_module("extensions"), folder / "__init__.py"
    spec = (init_file.is_file() and spec_from_file_location(name, init_file)) or ModuleSpec(name, None)
    spec.submodule_search_locations = [str(folder)]
    package = sys.modules[name] = module_from_spec(spec)
    setattr(parent, name.partition(".")[2], package)
    if init_file.is_file() and spec.loader:
        spec.loader.exec_module(package)
