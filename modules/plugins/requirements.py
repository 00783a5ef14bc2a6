"""Reads an extension's requirements.txt, and says which packages are missing. Nothing here installs one."""

import codecs
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from modules.plugins.git import without_login

_MAX_BYTES = 2**18
_MAX_LINES = 300
_MAX_LINE_CHARACTERS = 300
_COMMENT = re.compile(r"(^|\s)#.*")


class RequirementLine(NamedTuple):
    text: str
    state: str  # Such as "installed" or "missing".

    @property
    def is_met(self) -> bool:
        return self.state in ("installed", "not needed here")


def read_requirements(folder: Path | None) -> list[RequirementLine]:
    if folder is None or not os.path.isfile(path := folder / "requirements.txt"):
        return []
    if not path.resolve().is_relative_to(folder.resolve()):
        return [RequirementLine(path.name, "a link to a file elsewhere, which is not shown")]
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        return [RequirementLine(path.name, f"cannot be read ({error.strerror})")]
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell writes it.
    text = re.sub(r"\\\r?\n", " ", data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace"))
    lines = [line for each in text.splitlines() if (line := _COMMENT.sub("", each).partition(" --hash")[0].strip())]
    is_cut = len(lines) > _MAX_LINES or len(data) > _MAX_BYTES
    return [*map(_checked, lines[:_MAX_LINES]), *[RequirementLine("…", f"the rest is in {path.name}")] * is_cut]


def install_command(folder: Path) -> str:
    words = [sys.executable, "-m", "pip", "install", "-r", str(folder / "requirements.txt")]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _checked(line: str) -> RequirementLine:
    if len(line) > _MAX_LINE_CHARACTERS:
        return RequirementLine(f"{without_login(line[: _MAX_BYTES >> 6])[:_MAX_LINE_CHARACTERS]}…", "not checked")
    return RequirementLine(without_login(line), _state(line))


def _state(line: str) -> str:
    try:
        wanted = Requirement(line)
        if wanted.marker and not wanted.marker.evaluate():
            return "not needed here"
        version = metadata.version(wanted.name)
        return "installed" if wanted.specifier.contains(version, prereleases=True) else f"would replace {version}"
    except metadata.PackageNotFoundError:
        return "missing"
    except (InvalidRequirement, ValueError, KeyError):  # The line is a pip option or a URL, or has a bad marker.
        return "not checked"
