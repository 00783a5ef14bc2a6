"""Runs git so that it never prompts, never hangs, runs no repository's code, and shows no URL's credentials."""

import asyncio
import contextlib
import os
import re
import signal
from pathlib import Path
from typing import NamedTuple, cast
from urllib.parse import unquote

from modules.contracts.errors import ErrorCode, GramaryeError

MAX_SILENT_SECONDS = 45
_MAX_SECONDS = 600
_MAX_URL_CHARACTERS = 2000
_KEPT_ERROR_BYTES = 8192
_MAX_CAUSE_CHARACTERS = 400
_MIN_SECRET_CHARACTERS = 4  # Hiding anything shorter would garble the message.

_HOST = r"(?:\w[\w.-]*|\[[0-9a-fA-F:.]+\])"
_SSH_USER = r"(?:\w[\w.-]*@)?"  # ssh takes no password in a URL, and would print one as part of the name.
_SCHEME_AND_LOGIN = rf"(?:https?://(?:[^\s/@?#]+@)?|ssh://{_SSH_USER}|git://)"
_URL = re.compile(rf"{_SCHEME_AND_LOGIN}{_HOST}(?::\d{{1,5}})?/[^\s?#@]+|file:///.+")
_SSH_SHORTHAND = re.compile(rf"{_SSH_USER}{_HOST}:(?![:-]|//)[^\s@]+")
# Matches a URL's credentials, even if the password has a slash. An @ in the path, as in notes.git@v1, is no match.
_LOGIN = re.compile(r"(?<=://)(?:[^\s/]*|[^\s/:\[]*:(?!\d{1,5}/)[^\s@]*)@")
_PASTED_START = re.compile(r"(?:git clone +)?(?:git\+(?=\w+://))?")
_BARE_HOST = re.compile(r"(?:[a-z\d-]+\.)+[a-z]{2,}/[^/]+/.", re.IGNORECASE)
_WITH_QUERY = re.compile(r"(https?://[^?#]+)[?#][^@]*")
# The web page of a branch, or of a top-level file in it, on GitHub, GitLab, Forgejo or Hugging Face.
_BRANCH_PAGE = re.compile(
    r"(?P<url>https?://[^/]+(?:/[^/]+){2,}?)(?:/-)?/(?:tree|blob|src/(?:branch|tag))/(?P<branch>.+?)"
    r"(?:/[^/]+\.(?:py|md|txt))?/?(?<!\.git)"
)
_PROGRESS = re.compile(r"Cloning into|From |(remote: )?(Total \d|\w+ (objects|deltas|files):)")
_NO_BRANCH = re.compile(r"Remote branch .* not found")
_NEEDS_LOGIN = re.compile(r"could not read (Username|Password)|Authentication failed")

# With a relative core.hooksPath in the user's own settings, a checkout would run a script of the repository.
_OPTIONS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "credential.interactive=false", "gc.auto=0")
_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_LITERAL_PATHSPECS": "1",
    "LC_ALL": "C",
}
_UNSET = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "DISPLAY")


class GitError(Exception):
    """The message is git's own reason, without credentials."""


class Remote(NamedTuple):
    url: str
    branch: str = ""  # Or a tag. Empty for the default branch.


def parse_remote(pasted: str) -> Remote:
    """Also accepts the URL of a repository's web page. No error quotes the URL, since it may hold a password."""
    url = _PASTED_START.sub("", pasted.strip(), count=1) if len(pasted) <= _MAX_URL_CHARACTERS else ""
    url = f"https://{url}" if _BARE_HOST.match(url) else url
    url = queried[1] if (queried := _WITH_QUERY.fullmatch(url)) else url
    is_address = _URL.fullmatch(url) or _SSH_SHORTHAND.fullmatch(url) or os.path.isabs(url)
    if not (is_address and url.isprintable()):
        message = (
            "That is not a git URL. Give one such as https://github.com/OWNER/REPOSITORY or "
            "git@example.com:team/notes.git, or a repository's full path."
        )
        advice = " In a password, write / as %2F, @ as %40, ? as %3F and # as %23." * ("@" in url and url[:4] == "http")
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message + advice, "url")
    page = _BRANCH_PAGE.fullmatch(url)
    return Remote(page["url"], unquote(page["branch"])) if page and "%00" not in url else Remote(url)


def without_login(text: str, url: str = "") -> str:
    """Removes the credentials from every URL in the text, and those of `url` wherever a server has echoed them."""
    text = _LOGIN.sub("", text)
    if url.startswith("http") and (login := _LOGIN.search(url)):
        secrets = {spelling for part in login[0][:-1].split(":", 1) for spelling in (part, unquote(part))}
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "…") if len(secret) >= _MIN_SECRET_CHARACTERS else text
    return text


async def run_git(folder: Path, *arguments: str, url: str = "") -> str:
    """Returns the output. `url` is the address that the command contacts. Cancelling kills git and its helpers."""
    variables = {name: value for name, value in os.environ.items() if name not in _UNSET} | _VARIABLES
    variables["GIT_CEILING_DIRECTORIES"] = str(folder.resolve().parent)  # The data folder may be in a repository.
    options = [word for option in _OPTIONS for word in ("-c", option)]
    try:
        process = await asyncio.create_subprocess_exec(
            *("git", "-C", str(folder), *options, *arguments),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=variables,
            start_new_session=True,  # With no controlling terminal, ssh cannot prompt either.
        )
    except FileNotFoundError:
        raise GramaryeError(ErrorCode.UNSUPPORTED, "git was not found. Install it on the server.") from None
    output = asyncio.create_task(cast(asyncio.StreamReader, process.stdout).read())
    try:
        async with asyncio.timeout(_MAX_SECONDS) as limit:
            errors = await _read_until_stalled(cast(asyncio.StreamReader, process.stderr))
            if await process.wait():
                raise GitError(_cause(errors.decode(errors="replace"), url))
            return os.fsdecode(await output).removesuffix("\n")
    except TimeoutError:
        if limit.expired():
            raise GitError(f"git had not finished after {_MAX_SECONDS // 60} minutes") from None
        raise GitError(f"nothing arrived for {MAX_SILENT_SECONDS} seconds") from None
    finally:
        output.cancel()
        await _kill(process)


async def _read_until_stalled(stream: asyncio.StreamReader) -> bytes:
    """git reports a transfer's progress on this stream, so silence means that it has stalled."""
    kept = b""
    while chunk := await asyncio.wait_for(stream.read(65536), MAX_SILENT_SECONDS):
        kept = (kept + chunk)[-_KEPT_ERROR_BYTES:]
    return kept


async def _kill(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            if os.name == "posix":
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()
        await process.wait()


def _cause(errors: str, url: str) -> str:
    if _NEEDS_LOGIN.search(errors):
        return "the repository does not exist, or needs a login that git does not have"
    if _NO_BRANCH.search(errors):
        return "the repository has no such branch. An extension is a whole repository, and not a folder in one"
    lines = [line for line in errors.splitlines() if line.strip() and not _PROGRESS.match(line)]
    said = " ".join(re.sub(r"^(fatal|error): ", "", line.strip()) for line in lines)
    printable = "".join(filter(str.isprintable, without_login(said, url)))
    return printable[:_MAX_CAUSE_CHARACTERS].rstrip(". ") or "git gave no reason"
