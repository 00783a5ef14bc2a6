"""What keeps the start quick: the libraries that are not imported."""

import subprocess
import sys

import pytest

from tests.support.server import ROOT

HEAVY = {"torch", "transformers", "gradio", "fastapi", "huggingface_hub", "pydantic", "numpy", "jsonschema", "lark"}


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["grammar", "check", "grammars/review.json", "--text", "{", "--examples", "1"]]
)
@pytest.mark.slow
def test_a_quick_command_imports_no_heavy_library(arguments):
    imported = imported_by("server.py", *arguments)
    assert ("argparse" in imported, imported & HEAVY) == (True, set())


@pytest.mark.parametrize(
    ("kind", "source", "needed"),
    [("gbnf", 'root ::= "a"', "lark"), ("lark", 'start: "a"', "lark"), ("json_schema", "{}", "jsonschema")],
)
def test_a_sandbox_imports_only_what_the_notation_needs(kind, source, needed):
    program = f"""
import modules.isolation.channel
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import compile_constraint
compile_constraint(Constraint(ConstraintKind({kind!r}), {source!r}))
"""
    assert imported_by("-c", program) & {*HEAVY, "asyncio"} == {needed}


def test_the_library_imports_only_the_standard_library():
    program = "import sys; sys.path.append('scripts/editable'); import gramarye"
    imported = imported_by("-S", "-c", program)
    assert imported - sys.stdlib_module_names - {"imported package", "org"} == {"gramarye"}
    assert "asyncio" not in imported


@pytest.mark.slow
def test_the_server_imports_no_ray():
    assert "ray" not in imported_by("-c", "import modules.cli.serve")
