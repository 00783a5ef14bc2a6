"""Installs, updates and removes the extensions in the data folder, with git. It runs none of their code."""

import asyncio
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, NoReturn

from filelock import FileLock, Timeout

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.child import first_of
from modules.plugins.discovery import NAME_RULE, NEW_MARK, discover, is_valid_name, skipped_folders
from modules.plugins.git import GitError, parse_remote, run_git, without_login

RIGHTS_WARNING = (
    "An extension runs with the server’s rights: it can read every chat and key, and change any file that the server "
    "can. Install only code that you trust."
)
MAX_REPOSITORY_BYTES = 2**30
_SIZE_POLL_SECONDS = 1
_MAX_NAMED_FILES = 5


class GitOrigin(NamedTuple):
    url: str  # Without credentials.
    revision: str


class ExtensionInstaller:
    """Changes are atomic, and a file lock keeps them one at a time, even between the server and the command line."""

    def __init__(self, folder: Path, set_enabled: Callable[[str, bool], None]) -> None:
        self._folder = folder
        self._scratch = folder / ".scratch"
        self._set_enabled = set_enabled

    async def install(self, url: str, name: str = "") -> str:
        """Returns the extension's name, which is by default the repository's. It is left off."""
        url, branch = parse_remote(url)
        name = name.strip() or _default_name(url)
        async with self._changing(f"{without_login(url)} was not installed", "Check the URL, and try again."):
            await asyncio.to_thread(self._require_free, name)
            clone = self._scratch / name
            options = ["--progress", "--no-local", "--single-branch", "--origin=origin"]
            command = ("clone", *options, *([f"--branch={branch}"] if branch else ()), "--", url, name)
            await first_of(run_git(self._scratch, *command, url=url), _fail_when_too_large(clone))
            await asyncio.to_thread(_require_small, clone)
            await _require_script(clone, "HEAD")
            (clone / ".git").chmod(0o700)  # .git holds the URL's credentials, for updates.
            (clone / NEW_MARK).touch()
            self._set_enabled(name, False)  # An earlier extension of this name may have been on.
            clone.rename(self._folder / name)
        return name

    async def update(self, name: str) -> str:
        """Returns a message for the user. Refuses an update that would overwrite the user's edits or files."""
        folder = await asyncio.to_thread(self.folder_of, name)
        if not (folder / ".git").is_dir():
            _refuse(f"{name} was not installed with git. To update it, replace its files in {folder}.")
        async with self._changing(f"{name} was not updated", f"It is unchanged, in {folder}."):
            if not (branch := await run_git(folder, "branch", "--show-current")):
                raise GitError("it is at a tag or a commit. To follow a branch, remove it and install that branch")
            fetching = run_git(folder, "fetch", "--progress", "--no-recurse-submodules", url=await _url_of(folder))
            await first_of(fetching, _fail_when_too_large(folder / ".git"))
            old, new = (await run_git(folder, "rev-parse", "HEAD", "@{upstream}")).split()
            has_own_commits = await _has_own_commits(folder)
            if old == new or (has_own_commits and not await run_git(folder, "rev-list", "-1", new, f"^{old}")):
                return f"{name} is up to date."
            if has_own_commits:
                raise GitError("it has commits of your own, so merge the new version with git")
            await _require_script(folder, new)
            moving = asyncio.create_task(_check_out(folder, branch, old, new))
            try:
                await asyncio.shield(moving)  # Ctrl+C must not leave half of the files changed.
            finally:
                await moving
        return f"{name} was updated from {old[:7]} to {new[:7]}."

    async def remove(self, name: str) -> str:
        """Returns a message for the user. The extension's settings and its files in extension-data are kept."""
        folder = await asyncio.to_thread(self.folder_of, name)
        async with self._changing(f"{name} was not removed", f"It is still in {folder}."):
            self._set_enabled(name, False)
            if folder.is_symlink():
                folder.unlink()
                return f"The link to {name} was removed. The folder that it led to is unchanged."
            if await _is_as_cloned(folder):
                folder.rename(self._scratch / name)
                return f"{name} was removed."
            (removed := self._folder / ".removed").mkdir(exist_ok=True)
            kept = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-"), dir=removed)) / name
            folder.rename(kept)
            return f"{name} was removed. It had files or edits that git cannot bring back, so it is kept in {kept}."

    async def origin(self, folder: Path | None) -> GitOrigin | None:
        """None for an extension that git cannot update."""
        if not (folder and folder.parent == self._folder and os.path.isdir(folder / ".git")):
            return None
        try:
            return GitOrigin(without_login(await _url_of(folder)), (await run_git(folder, "rev-parse", "HEAD"))[:7])
        except (GitError, GramaryeError):
            return None

    def folder_of(self, name: str) -> Path:
        """Raises for an extension that is not in the data folder. A folder that discovery skips is accepted."""
        source = discover(self._folder).get(name)
        folder = self._folder / name
        if (source and source.code.folder == folder) or name in skipped_folders(self._folder):
            return folder
        if source and source.code.folder:
            _refuse(f"{name} is bundled with Gramarye, and is updated with it. It can only be switched off.")
        if source:
            _refuse(f"{name} comes from a package. Update or remove that with pip.")
        raise GramaryeError(ErrorCode.NOT_FOUND, f"There is no extension named {without_login(name)[:100]}.")

    def _require_free(self, name: str) -> None:
        if not is_valid_name(name):
            _refuse(f"Give the extension another name. {NAME_RULE}")
        if name.lower() in map(str.lower, [*discover(self._folder), *os.listdir(self._folder)]):
            _refuse(f"There is already an extension or a folder named {name}. Give the new one another name.")

    @asynccontextmanager
    async def _changing(self, failure: str, advice: str) -> AsyncIterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / ".lock", timeout=0):
                await asyncio.to_thread(_delete, self._scratch)  # A killed process may have left it behind.
                self._scratch.mkdir()
                try:
                    yield
                finally:
                    await asyncio.to_thread(_delete, self._scratch)
        except Timeout:
            message = f"{failure}, since another extension is being changed. Try again when that is done."
            raise GramaryeError(ErrorCode.OVERLOADED, message) from None
        except GitError as error:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{failure}: {error}. {advice}") from None
        except OSError as error:
            message = f"{failure}: {error.strerror}. Make room in {self._folder}, or correct its permissions."
            raise GramaryeError(ErrorCode.GENERATION_FAILED, message) from error


def _default_name(url: str) -> str:
    last = re.split(r"[/\\:]", url.rstrip("/\\").removesuffix(".git").rstrip("/\\"))[-1]
    return re.sub(r"[^\w-]+", "_", last, flags=re.ASCII).strip("_-")


async def _url_of(folder: Path) -> str:
    return await run_git(folder, "ls-remote", "--get-url")


async def _require_script(folder: Path, revision: str) -> None:
    if not await run_git(folder, "for-each-ref", "--count=1"):
        raise GitError("the repository is empty, or has no default branch")
    if not (await run_git(folder, "ls-tree", revision, "script.py")).startswith("100"):  # A file, and not a link.
        raise GitError("the repository has no script.py at its top, so it is not an extension")


async def _has_own_commits(folder: Path) -> bool:
    """Commits that came from the repository do not count, even if its history has been rewritten since."""
    try:
        fork_point = await run_git(folder, "merge-base", "--fork-point", "@{upstream}")
    except GitError:  # There is no fork point, or its reflog entry has expired.
        fork_point = "@{upstream}"
    return bool(await run_git(folder, "rev-list", "-1", "HEAD", f"^{fork_point}"))


async def _own_files(folder: Path) -> list[PurePosixPath]:
    """The files that are edited, added or ignored, apart from Python's caches."""
    status = await run_git(folder, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignored")
    paths = (PurePosixPath(entry[3:]) for entry in status.split("\0") if entry)
    return [path for path in paths if "__pycache__" not in path.parts]


async def _is_as_cloned(folder: Path) -> bool:
    if not (folder / ".git").is_dir():
        return False
    try:
        hides_edits = re.search("^[^H]", await run_git(folder, "ls-files", "-v"), re.MULTILINE)  # --assume-unchanged
        own_commit = await run_git(folder, "rev-list", "-1", "--all", "--not", "--remotes")
        # git does not report what has been put into a submodule's folder.
        submodules = re.findall(r"(?:^|\0)160000 [^\t]+\t([^\0]+)", await run_git(folder, "ls-files", "--stage", "-z"))
        fills_submodule = any(any((folder / path).glob("*")) for path in submodules)
        return not (hides_edits or own_commit or fills_submodule or await _own_files(folder))
    except (GitError, GramaryeError):
        return False


async def _check_out(folder: Path, branch: str, old: str, new: str) -> None:
    listed = await run_git(folder, "diff-tree", "-r", "-z", "--name-only", old, new)
    changed = {PurePosixPath(name) for name in listed.split("\0") if name}
    if clashes := _clashes(await _own_files(folder), changed):
        names = ", ".join(clashes[:_MAX_NAMED_FILES]) + " and more" * (len(clashes) > _MAX_NAMED_FILES)
        raise GitError(f"the new version would overwrite your own {names}. Move yours away or undo your edits first")
    added = [folder / path for path in changed if not os.path.lexists(folder / path)]
    try:
        await run_git(folder, "checkout", "--progress", "--no-overwrite-ignore", "-B", branch, new)
    except GitError:
        await _put_back(folder, old, changed, added)
        raise
    for path in changed:  # Python would reuse a stale .pyc if the source has the same size and mtime second.
        for cache in (folder / path.parent / "__pycache__").glob("*.pyc"):
            cache.unlink()


def _clashes(own: Collection[PurePosixPath], changed: set[PurePosixPath]) -> list[str]:
    """A file also clashes with a folder of its name."""
    needed = changed | {parent for path in changed for parent in path.parents}
    return sorted(str(path) for path in own if path in needed or changed.intersection(path.parents))


async def _put_back(folder: Path, old: str, changed: Collection[PurePosixPath], added: Collection[Path]) -> None:
    """Undoes a checkout that failed midway, as on a full disk. None of these files held the user's edits."""
    for path in added:
        if os.path.isfile(path) or os.path.islink(path):
            path.unlink()
    await run_git(folder, "update-ref", "HEAD", old)  # git moves HEAD even if it could not write a file.
    if damaged := [str(path) for path in await _own_files(folder) if path in changed]:
        await run_git(folder, "restore", "--source=HEAD", "--staged", "--worktree", "--", *damaged)


async def _fail_when_too_large(folder: Path) -> NoReturn:
    while True:
        await asyncio.sleep(_SIZE_POLL_SECONDS)
        await asyncio.to_thread(_require_small, folder)


def _require_small(folder: Path) -> None:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # git renames its temporary files.
                size += os.lstat(Path(parent, name)).st_size
    if size > MAX_REPOSITORY_BYTES:
        raise GitError(f"the repository is larger than the limit of {MAX_REPOSITORY_BYTES >> 20:,} MiB")


def _delete(folder: Path) -> None:
    if os.name == "nt":  # git's objects are read-only, and Windows does not delete such files.
        for path in folder.rglob("*"):
            path.chmod(stat.S_IWRITE)
    if folder.exists():
        shutil.rmtree(folder)


def _refuse(message: str) -> NoReturn:
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
