"""docs/cli.md and `--help` name the same subcommands and flags."""

import contextlib
import io
import re

import pytest

from modules.cli.main import main
from tests.support.server import ROOT

FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
MANUAL = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
DOCUMENTED = set(FLAG.findall(MANUAL))


def flags_by_command(*command):
    """The flags that `--help` lists for this command and for each subcommand below it."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit, match=r"^0$"):
        main([*command, "--help"])
    text = printed.getvalue()
    # argparse indents a flag by two spaces and a subcommand by four, and puts at least two before a description.
    spellings = re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE)
    found = {" ".join(command): set(FLAG.findall(" ".join(spellings)))}
    for subcommand in re.findall(r"^ {4}(\w[\w-]*)", text, re.MULTILINE):
        found |= flags_by_command(*command, subcommand)
    return found


@pytest.fixture(scope="module")
def commands():
    return flags_by_command()


def test_every_subcommand_has_a_section(commands):
    assert "grammar check" in commands
    assert [command for command in commands if f"\n## {command}" not in MANUAL] == []


def test_every_flag_is_documented(commands):
    assert {command: flags - DOCUMENTED for command, flags in commands.items() if flags - DOCUMENTED} == {}


def test_every_documented_flag_exists(commands):
    # The start script installs packages before it prints its help, so its own flags are read from its source.
    start_script = re.findall(r'parser\.add\(\s*"(--[\w-]+)"', (ROOT / "scripts/start.py").read_text(encoding="utf-8"))
    assert DOCUMENTED.difference(start_script, *commands.values()) == set()
