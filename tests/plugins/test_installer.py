"""Installing, updating and removing extensions, from git repositories on this machine."""

import asyncio
import base64
import shutil
import socket
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from filelock import FileLock

from modules.contracts.errors import GramaryeError
from modules.plugins import git as git_module
from modules.plugins import installer as installer_module
from modules.plugins.discovery import discover, import_script, skipped_folders
from modules.plugins.git import parse_remote, without_login
from modules.plugins.hooks import HookError
from modules.plugins.installer import ExtensionInstaller
from modules.plugins.requirements import read_requirements
from tests.support.commands import run_command
from tests.support.extensions import commit, extensions_in, git, write_extension

pytestmark = pytest.mark.anyio

SCRIPT = "from .parts.word import WORD\nopen(__file__ + '.ran', 'w').close()\n"
FILES = {"script.py": SCRIPT, "parts/word.py": "WORD = 'one'", "notes.txt": "Theirs", ".gitignore": "*.ran\n*.db\n"}


@pytest.fixture
def repository(tmp_path):
    return commit(tmp_path / "my.notes.git", FILES)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data" / "extensions"


@pytest.fixture
def installer(folder):
    return ExtensionInstaller(folder, lambda *_: None)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not {".git", ".lock"} & set(path.parts))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def served_with_login(folder, login):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["authorization"] == f"Basic {base64.b64encode(login.encode()).decode()}":
                return super().do_GET()
            self.send_response(401)
            self.send_header("www-authenticate", 'Basic realm="git"')
            return self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_nothing_runs_before_the_switch_though_a_removed_namesake_was_on(folder, repository, installer):
    write_extension(folder.parent, "my_notes", "")
    async with extensions_in(folder.parent) as extensions:
        await extensions.switch("my_notes", True)
        code_for_workers = extensions.named("my_notes").code()
        shutil.rmtree(folder / "my_notes")
        assert await extensions.installer.install(str(repository)) == "my_notes"
        with pytest.raises(HookError, match="not switched on"):
            import_script(code_for_workers)
        await extensions.rescan()
        assert (extensions.running, extensions.named("my_notes").status) == ([], "off")
    async with extensions_in(folder.parent) as extensions:
        await extensions.update("my_notes")
        assert (extensions.named("my_notes").status, contents(folder / "my_notes").keys()) == ("off", FILES.keys())
        await extensions.switch("my_notes", True)
        assert extensions.named("my_notes").module.WORD == "one"
    await installer.install(str(repository), "flagged")
    async with extensions_in(folder.parent, "flagged") as extensions:
        assert [each.name for each in extensions.running] == ["flagged", "my_notes"]


async def test_an_update_keeps_edits_and_data_and_runs_the_new_code_in_its_place(folder, repository, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    async with extensions_in(folder.parent) as extensions:
        own = folder / await extensions.installer.install(repository.as_uri())
        await extensions.switch("my_notes", True)
        await extensions.switch("template", True)
        (own / "notes.txt").write_text("Mine")
        (own / "memory.db").write_text("Kept")
        assert await extensions.update("my_notes") == "my_notes is up to date."
        commit(repository, {"parts/word.py": "WORD = 'two'"}, "--amend")  # The makers rewrite their history.
        assert "was updated" in await extensions.update("my_notes")
        assert [each.name for each in extensions.running] == ["my_notes", "template"]
        assert extensions.named("my_notes").module.WORD == "two"

        with pytest.raises(GramaryeError, match="template is bundled"):
            await extensions.remove("template")
        assert "it is kept in" in await extensions.remove("my_notes")
        assert ([each.name for each in extensions.running], "my_notes" in extensions.known) == (["template"], False)
    [kept] = folder.glob(".removed/*/my_notes")
    assert [(kept / name).read_text() for name in ("notes.txt", "memory.db")] == ["Mine", "Kept"]


@pytest.mark.parametrize(
    ("theirs", "mine", "words"),
    [
        ({"notes.txt": "New"}, "notes.txt", "overwrite your own notes.txt"),
        ({"memory.db": "Empty"}, "memory.db", "overwrite your own memory.db"),
        ({"store": "A file now"}, "store/memory.db", "overwrite your own store/memory.db"),
        ({"script.py": None}, "other", "no script.py"),
        ({"notes.txt": "New"}, None, "commits of your own"),
        ({"notes.txt": "New", "z.txt": "Last", "a.txt": "", ".gitattributes": "z* filter=full"}, "other", "filter"),
    ],
)
@pytest.mark.slow
async def test_a_refused_or_broken_update_changes_nothing(folder, repository, installer, theirs, mine, words):
    own = folder / await installer.install(str(repository))
    with (own / ".git/config").open("a") as config:  # It breaks a checkout off at z.txt, as a full disk would.
        config.write('[filter "full"]\nrequired = true\nsmudge = false\n')
    if mine:
        (own / mine).parent.mkdir(exist_ok=True)
        (own / mine).write_text("Mine")
    else:
        commit(own, {"mine.txt": "Mine"})
    commit(repository, {"parts/word.py": "WORD = 'two'", **theirs})
    before = contents(folder), git(own, "status", "--short"), await installer.origin(own)
    with pytest.raises(GramaryeError, match=f"my_notes was not updated: .*{words}"):
        await installer.update("my_notes")
    assert (contents(folder), git(own, "status", "--short"), await installer.origin(own)) == before


async def test_a_failed_install_leaves_nothing(folder, repository, installer, tmp_path, monkeypatch):
    git(tmp_path, "init", "empty")
    refusals = {
        "not a git URL": ["", "--bare", "ext::true", "fd::3", "ssh://-v/x", "-v@localhost:b", "/a\nb"],
        "Give one such as": ["https://a:b/c@localhost/e", "https://a:b@c@localhost/e", "ssh://a:b@localhost/e"],
        "write / as %2F": ["https://localhost:1/c@localhost/e", "https://localhost:1/c#d@localhost/e"],
        "OWNER/REPOSITORY": ["team/notes"],
        "does not appear to be a git repository|does not exist": [tmp_path / "absent"],
        "is empty": [tmp_path / "empty"],
        "no script.py": [commit(tmp_path / "deep", {"inner/script.py": ""})],
        "already an extension": [commit(tmp_path / "Chat_Tools", {"script.py": ""})],
    }
    for words, urls in refusals.items():
        for url in urls:
            with pytest.raises(GramaryeError, match=words):
                await installer.install(str(url))
    with pytest.raises(GramaryeError, match="another name"):
        await installer.install(str(repository), "../outside")
    with FileLock(folder / ".lock"), pytest.raises(GramaryeError, match="another extension is being changed"):
        await installer.install(str(repository))
    monkeypatch.setattr(installer_module, "MAX_REPOSITORY_BYTES", 10)
    with pytest.raises(GramaryeError, match="larger than the limit"):
        await installer.install(str(repository))
    assert {path.name for path in folder.iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("pasted", "branch"),
    [
        (" git clone https://example.com/team/notes\n", ""),
        ("git+https://example.com/team/notes", ""),
        ("example.com/team/notes?tab=readme-ov-file#install", ""),
        ("https://example.com/team/notes/tree/main/ ", "main"),
        ("https://example.com/team/notes/-/tree/fix/a%2Bb?ref_type=heads", "fix/a+b"),
        ("https://example.com/team/notes/blob/v1.2/script.py#L3", "v1.2"),
        ("https://example.com/team/notes/src/branch/dev", "dev"),
    ],
)
def test_a_pasted_page_stands_for_its_repository_and_branch(pasted, branch):
    assert parse_remote(pasted) == ("https://example.com/team/notes", branch)


def test_only_a_login_is_hidden_and_never_the_host():
    for url in ("git+https://example.com/x.git@v1", "https://example.com:8443/x@other.example/y"):
        hidden = {without_login(url.replace("://", f"://{login}@")) for login in ("key", "ann:a@b", "ann:a/b")}
        assert hidden | {without_login(url)} == {url}


async def test_a_branchs_page_installs_that_branch(folder, installer, tmp_path, monkeypatch):
    (tmp_path / "team").mkdir()
    git(repository := commit(tmp_path / "team" / "notes", FILES), "tag", "v1")
    git(repository, "branch", "dev")
    commit(repository, {"notes.txt": "Not on dev"})
    (tmp_path / "gitconfig").write_text(f'[url "{tmp_path.as_uri()}/"]\ninsteadOf = http://localhost/\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    assert await installer.install("http://localhost/team/notes/tree/dev") == "notes"
    assert (await installer.update("notes"), contents(folder)["notes/notes.txt"]) == ("notes is up to date.", b"Theirs")
    with pytest.raises(GramaryeError, match="not a folder in one"):
        await installer.install("http://localhost/team/notes/tree/dev/parts", "parts")
    with pytest.raises(GramaryeError, match="it is at a tag"):
        await installer.update(await installer.install("http://localhost/team/notes/tree/v1", "fixed"))


async def test_removing_keeps_what_was_put_into_a_submodule(folder, repository, installer):
    git(repository, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},voices")
    git(repository, "commit", "-m", "Add a submodule")
    (folder / await installer.install(str(repository)) / "voices" / "mine.wav").write_text("Mine")
    await installer.remove("my_notes")
    assert [path.read_text() for path in folder.glob(".removed/*/my_notes/voices/*")] == ["Mine"]


def test_no_script_that_is_off_can_break_the_list(folder):
    scripts = {"deep": "-" * 10_000 + "1", "huge": '"Huge"\n' + "1\n" * 2**19, "odd": r'"Odd \ud800"'}
    for name, script in scripts.items():
        (write_extension(folder.parent, name, "") / "script.py").write_text(script)
    found = discover(folder)
    assert [found[name].description for name in scripts] == ["", "", "Odd ?"]


async def test_a_silent_server_is_given_up(folder, installer, monkeypatch):
    monkeypatch.setattr(git_module, "MAX_SILENT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(GramaryeError, match="nothing arrived"):
        await installer.install(f"git://127.0.0.1:{silent.getsockname()[1]}/notes")
    assert {path.name for path in folder.iterdir()} <= {".lock"}


async def test_the_users_git_settings_cannot_run_a_repositorys_script(installer, repository, tmp_path, monkeypatch):
    commit(repository, {"hooks/post-checkout": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
    (repository / "hooks/post-checkout").chmod(0o755)
    git(repository, "commit", "-am", "Make it run")
    (tmp_path / "gitconfig").write_text("[core]\nhooksPath = hooks\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    await installer.install(str(repository))
    commit(repository, {"notes.txt": "New"})
    assert "was updated" in await installer.update("my_notes")
    assert not (tmp_path / "ran").exists()


def test_the_command_warns_first_and_never_shows_a_login(folder, repository, tmp_path, monkeypatch):
    monkeypatch.setattr("modules.cli.extension.treat_sigterm_as_ctrl_c", lambda: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    commit(repository, {"requirements.txt": "no-such-package\n"})
    git(repository, "update-server-info")
    said = []

    def run(*arguments):
        result = run_command(tmp_path, "extension", *arguments, "--user-data-dir", folder.parent)
        said.append(result.stdout + result.stderr)
        return result.returncode, said[-1]

    with served_with_login(tmp_path, "ann:canary/1") as host:
        for login in ("", "canary@", "ann:canary-2@"):
            status, text = run("install", f"http://{login}{host}/my.notes.git/.git")
            assert (status, "needs a login" in text) == (1, True)
        status, text = run("install", f"http://ann:canary%2F1@{host}/my.notes.git/.git", "--name", "notes")
        assert (status, text.startswith("An extension runs with the server’s rights")) == (0, True)
        assert "no-such-package (missing)" in text
        commit(repository, {"notes.txt": "New"})
        git(repository, "update-server-info")
        assert "notes was updated" in run("update", "notes")[1]
    assert "notes was not updated" in run("update", "notes")[1]
    write_extension(folder.parent, "my.ext", "")
    listed = run("list")[1]
    assert f" off  From http://{host}/my.notes.git/.git at " in listed
    assert "my.ext is skipped. A name has" in listed
    assert [run("remove", name)[0] for name in ("notes", "notes", "template", "..")] == [0, 1, 1, 1]
    assert contents(folder).keys() == {"my.ext/script.py"}
    assert "canary" not in "".join(said)


async def test_what_is_skipped_is_named_with_its_reason(folder):
    write_extension(folder.parent, "my.ext", "")
    write_extension(folder.parent, "unzipped/notes", "")
    for name in ("empty", "__pycache__", ".hidden"):
        (folder / name).mkdir()
    for name in ("loose.py", "README.md"):
        (folder / name).touch()
    (folder / "moved").symlink_to(folder / "nowhere")
    wanted = {"empty": "no script.py", "loose.py": "not a folder", "moved": "leads nowhere", "my.ext": "Rename it"}
    wanted["unzipped"] = "Move notes out"
    skipped = await asyncio.to_thread(skipped_folders, folder)
    assert {name: wanted[name] in reason for name, reason in skipped.items()} == dict.fromkeys(wanted, True)
    async with extensions_in(folder.parent, "my.ext") as extensions:
        assert extensions.named("my.ext").problem == skipped["my.ext"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_are_compared_with_what_is_installed(tmp_path, encoding):
    lines = ["NumPy>=1 \\\r\n --hash=sha256:0", "# A note", "pytest<1  # Old", "absent[x]", "absent; os_name=='none'"]
    (tmp_path / "requirements.txt").write_text("\r\n".join([*lines, "git+https://ann:canary@host/x"]), encoding)
    assert read_requirements(tmp_path) == [
        ("NumPy>=1", "installed"),
        ("pytest<1", f"would replace {pytest.__version__}"),
        ("absent[x]", "missing"),
        ("absent; os_name=='none'", "not needed here"),
        ("git+https://host/x", "not checked"),
    ]
