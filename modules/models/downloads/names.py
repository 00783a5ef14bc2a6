"""Parses the name of a model to download: a Hugging Face id, a link to the hub, or another URL."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from modules.contracts.errors import ErrorCode, GramaryeError

PROJECTOR_FOLDER = "mmproj"

_PART = r"\w[\w.-]{0,95}"
_ID = re.compile(rf"({_PART}(?:/{_PART})?)(?::(\w[\w.+/-]*))?", re.ASCII)
_URL = re.compile(r"[a-z][a-z0-9+-]+://.", re.IGNORECASE)
_SERVER = re.compile(r"(?i:https?)://[^\s?#]+/v1/?")
_SITE = r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)"
_LINK = re.compile(r"(?P<id>[^/]+(?:/[^/]+)?)/(?:tree|blob|resolve|raw|blame|commits?)/(?P<rest>.+)")
_HF_URL = re.compile(r"hf://(?:models/)?(?P<id>[^/]+/[^/@]+)(?:@(?P<rest>.+)|/(?P<path>.*))?")
_REVISION_AND_PATH = re.compile(r"(refs/[^/]+/[^/]+|[^/]+)/?(.*)")
_NOT_MODELS = ("datasets", "spaces", "collections", "buckets", "papers", "docs", "blog", "models")
# The ids that work without an owner. Any other single word is more likely a mistyped local name.
_OWNERS = {"distilgpt2": "distilbert"} | dict.fromkeys(
    ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"), "openai-community"
)


@dataclass(frozen=True)
class HubName:
    """Which model of a Hugging Face repository is meant."""

    repo_id: str
    revision: str = "main"
    path: str = ""  # A file or folder in the repository.
    tag: str = ""  # What follows the colon: a GGUF quantization or a branch.

    @property
    def spellings(self) -> tuple[str, ...]:
        """The ids to look for in the cache. Other programs cache a model by the id as typed, perhaps with no owner."""
        short = self.repo_id.partition("/")[2]
        return (self.repo_id, short) if _with_owner(short) == self.repo_id else (self.repo_id,)


def is_server_address(name: str) -> bool:
    """Whether the name is a remote server's /v1 URL. A link to the hub never is, even with a revision named v1."""
    return bool(_SERVER.fullmatch(name.strip())) and not re.match(f"{_SITE}/", name.strip(), re.IGNORECASE)


def refuse_server_address(name: str) -> None:
    """Raises if the name is a server's URL. Call it where a model's files are needed."""
    if is_server_address(name):
        message = (
            f"{without_secrets(name)} is a server, and this needs a model's files. Name a folder, a file or an id."
        )
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "model")


def is_downloadable(name: str) -> bool:
    return parse_hub_name(name) is not None or _URL.match(name.strip()) is not None


def parse_hub_name(name: str) -> HubName | None:
    name = name.strip()
    sites = filter(None, (_SITE, re.escape(os.environ.get("HF_ENDPOINT", "").rstrip("/"))))
    if link := re.match(rf"(?:{'|'.join(sites)})/([^?#]*)", name, re.IGNORECASE):
        return _from_link(link[1].strip("/"), unquote(urlsplit(name).query))
    if url := _HF_URL.fullmatch(name):
        return _from_link(f"{url['id']}/tree/{url['rest'] or 'main/' + (url['path'] or '')}", "")
    match = _ID.fullmatch(name)
    if not match or not is_plain_path(match[2] or "x"):
        return None
    repo_id, tag = _with_owner(match[1]), match[2] or ""
    is_local = "/" not in repo_id or (not tag and repo_id.lower().endswith(".gguf"))
    return None if is_local else HubName(repo_id, tag=tag)


def is_projector_name(name: str) -> bool:
    return "mmproj" in (name := name.rpartition("/")[2].lower()) and name.endswith(".gguf")


def is_plain_path(path: str) -> bool:
    """Whether the path stays inside the folder that it is joined to, on every operating system."""
    return not re.search(r"[\\\x00]|(^|/)[A-Za-z]:", path) and all(part.strip(". ") for part in path.split("/"))


def without_secrets(text: str) -> str:
    """Removes the login and the query, which may hold a signature, from every URL in the text."""
    text = re.sub(r"://\S*@", "://", text) if is_server_address(text) else text  # An API key may hold a slash.
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^\s/]*@", "://", text))


def _from_link(location: str, query: str) -> HubName:
    revision, path = "main", ""
    if (link := _LINK.fullmatch(location)) and (rest := _REVISION_AND_PATH.fullmatch(link["rest"])):
        repository, revision, path = link["id"], unquote(rest[1]), unquote(rest[2]).strip("/")
    else:
        repository = "/".join(location.split("/")[:2])  # The rest is a tab, such as /discussions.
    if shown := re.search(r"(?:^|&)show_file_info=([^&]+)", query):
        path = shown[1]
    match = _ID.fullmatch(unquote(repository))
    if not match or location.partition("/")[0] in _NOT_MODELS or not all(map(is_plain_path, (revision, path or "x"))):
        message = f"The link to /{location} is not a model's. Paste the address of a model's page, or its id."
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)
    return HubName(_with_owner(match[1]), revision, path, match[2] or "")


def _with_owner(repo_id: str) -> str:
    return f"{_OWNERS[repo_id]}/{repo_id}" if repo_id in _OWNERS else repo_id
