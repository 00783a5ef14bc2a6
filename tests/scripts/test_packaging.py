"""The main job from an installed copy, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.server import ROOT, Server, text_of

SHIPPED = ("server.py", "modules/", "loaders/", "grammars/", "extensions/")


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


def install(target, folder):
    """Into a new environment that borrows this one's libraries, and so needs no network."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(folder / "bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation", target)
    return folder / "bin/gramarye"


def test_the_wheel_holds_the_whole_tree_under_one_name(repository, wheel):
    expected = {f"gramarye/{name}" for name in run("git", "ls-files", *SHIPPED, cwd=repository).splitlines()}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_chats_under_a_grammar(tmp_path, repository, wheel, smollm_gguf, source):
    command = install(wheel if source == "wheel" else f"git+{repository.as_uri()}", tmp_path / "env")
    grammar = next(tmp_path.glob("env/lib/*/site-packages/gramarye/grammars/yes_no.gbnf")).read_text()
    with Server(tmp_path, "--model", smollm_gguf("q8_0"), command=[command]) as server:
        assert text_of(server.chat("Is snow cold?", grammar=grammar)) in ("Yes", "No")
        assert server.http.get("/").status_code == 200
