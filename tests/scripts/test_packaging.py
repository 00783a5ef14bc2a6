"""The main job from an installed copy, outside the checkout."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile

import psutil
import pytest

from tests.support.server import ROOT, Server, is_running, text_of, wait_until

pytestmark = pytest.mark.packaging

SHIPPED = ("__init__.py", "py.typed", "server.py", "modules/", "loaders/", "grammars/", "extensions/")


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a fresh repository, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository") / "gramarye"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def install(target, folder, *flags):
    """Into a new environment that borrows this one's libraries, and so needs no network."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "bin/python", "-m", "pip"]
    run(*pip, "install", "--no-index", "--no-build-isolation", "--no-compile", "--no-warn-conflicts", *flags, target)
    return folder / "bin/gramarye"


@pytest.fixture(scope="module")
def installed_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("installed") / "env")


def installed_files(command):
    tree = next(command.parents[1].glob("lib/*/site-packages/gramarye"))
    files = (path for path in tree.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(tree).as_posix(): path.read_bytes() for path in files}


def test_the_wheel_holds_the_whole_tree_under_one_name(repository, wheel):
    expected = {f"gramarye/{name}" for name in run("git", "ls-files", *SHIPPED, cwd=repository).splitlines()}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_an_installed_copy_chats_under_a_grammar(tmp_path, installed_wheel, smollm_gguf):
    grammar = installed_files(installed_wheel)["grammars/yes_no.gbnf"].decode()
    with Server(tmp_path, "--model", smollm_gguf("q8_0"), command=[installed_wheel]) as server:
        assert text_of(server.chat("Is snow cold?", grammar=grammar)) in ("Yes", "No")
        assert server.http.get("/").status_code == 200


def test_installing_from_git_gives_the_same_copy(tmp_path, repository, installed_wheel):
    command = install(f"git+{repository.as_uri()}", tmp_path / "env", "--no-deps")  # The wheel's were resolved.
    assert installed_files(command) == installed_files(installed_wheel)
    (tmp_path / "a.gbnf").write_text('root ::= "a"')
    assert "'a': complete" in run(command, "grammar", "check", "a.gbnf", "--text", "a", cwd=tmp_path)


# It has no __main__ guard, and packages of its own with our packages' names.
PROGRAM = """
import sys
import modules
import gramarye
import loaders

model = gramarye.load(sys.argv[1], ctx_size=4096, parallel=1, threads=1, user_data_dir="data")
pieces = model.stream("Sing.", regex="(la ){100000}")
try:
    print(next(pieces)[0], modules.WHOSE, loaders.WHOSE, flush=True)
    pieces.reply
except KeyboardInterrupt:
    print(model.generate("What is the capital of France?", choice=["Rome", "Paris"]), flush=True)
model.generate("Sing.", regex="(la ){100000}")
"""


def test_a_program_keeps_its_model_through_ctrl_c_and_leaves_no_process(tmp_path, installed_wheel, smollm_gguf):
    for name in ("modules", "loaders"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("WHOSE = 'mine'")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [installed_wheel.with_name("python"), "program.py", smollm_gguf("q8_0")]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as program:
        try:
            assert program.stdout.readline() == "l mine mine\n"
            before = psutil.Process(program.pid).children(recursive=True)
            os.killpg(program.pid, signal.SIGINT)  # As a terminal sends it.
            assert program.stdout.readline() == "Paris\n"
            assert len(before) > 2
            assert all(is_running(process.pid) for process in before)
            processes = psutil.Process(program.pid).children(recursive=True)
        finally:
            program.kill()
    wait_until(lambda: not any(is_running(process.pid) for process in processes), 20)


TYPED_PROGRAM = """
from dataclasses import dataclass
from typing import assert_type
import gramarye

@dataclass
class Order:
    product: str

with gramarye.load("model") as model:
    assert_type(model.generate("Hi", schema=Order), Order)
    assert_type(model.generate("Hi", choice=["a"]), str)
    assert_type(model.generate("Hi", tools=[len]), gramarye.Reply)
    model.generate("Hi", max_tokens="many")  # type: ignore[call-overload]
"""


def test_a_type_checker_sees_the_installed_types(tmp_path, installed_wheel):
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    # Reading these libraries would take most of the time.
    skipped = "[mypy-pydantic.*,pydantic_core.*,PIL.*,pandas.*]\nfollow_imports = skip\nfollow_imports_for_stubs = true"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n{skipped}")
    python = installed_wheel.with_name("python")
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "program.py", cwd=tmp_path)


def test_an_editable_install_works_whatever_the_clone_is_called(tmp_path, repository):
    clone = shutil.copytree(repository, tmp_path / "my clone-2", ignore=shutil.ignore_patterns(".git", "tests", "docs"))
    python = install(clone, tmp_path / "env", "--no-deps", "--editable").with_name("python")
    program = "import gramarye; print(gramarye.__file__, bool(gramarye.check('a', regex='a')))"
    assert run(python, "-c", program, cwd=clone) == f"{clone / '__init__.py'} True\n"
