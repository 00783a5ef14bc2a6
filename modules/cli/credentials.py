"""From the flags to the access policy. Whatever credential an exposed server lacks is made up."""

import logging
import re
import secrets
import ssl
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from modules.api.access import AccessPolicy, AllowedOrigins
from modules.api.accounts import Accounts, Credentials
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.serving.network import host_name, is_loopback
from modules.store.accounts import signing_key, user_ids
from modules.store.files import read_text, reporting_unusable
from modules.store.paths import UserData

logger = logging.getLogger(__name__)

MIN_KEY_CHARACTERS = 16
MAX_NAME_CHARACTERS = 100
_MAX_ACCOUNTS_BYTES = 2**20
_COMMENT = re.compile(r"(?:^|(?<=[,\r\n]))[^\S\r\n]*#[^\r\n]*")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+")
_SUBPATH = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*")
_OWN_PATHS = ("v1", "page", "gradio_api", "assets", "static", "docs", "login", "health", "extensions")


def access_policy(flags: Namespace, address: str) -> tuple[AccessPolicy, list[str]]:
    """Also the lines that tell the credentials which were made up."""
    hosts = [host_name(host) or _refuse(f"{host} is not a host's name.") for host in _listed(flags.allowed_hosts)]
    sources = AllowedOrigins(
        not is_loopback(address), hosts, [_origin(origin) for origin in _listed(flags.allowed_origins)]
    )
    is_exposed = flags.listen or flags.share or sources.is_listening or not all(map(is_loopback, hosts))
    is_exposed = is_exposed or not all(is_loopback(host_name(origin)) for origin in sources.origins)
    sources.own_authorities = [host.split("://")[-1].partition("/")[0] for host in _listed(flags.allowed_hosts)]
    credentials = _given_credentials(flags)
    lines: list[str] = []
    if flags.no_auth and (credentials or flags.multi_user):
        _refuse("--no-auth makes everyone the owner, so it cannot go with accounts, keys or --multi-user.")
    if credentials.passwords:
        credentials = _with_user_ids(credentials, UserData(flags.user_data_dir))
    if credentials or (is_exposed and not flags.no_auth):
        credentials, lines = _completed(credentials, wants_password=not flags.nowebui)
    elif is_exposed:
        logger.warning("There is no login: whoever reaches this server can read all chats and run code as you.")
    if flags.multi_user:
        logger.warning("--multi-user does nothing. Give each person an account with --gradio-auth to keep them apart.")
    if credentials and sources.is_listening and not hosts:
        hosts.append("*")  # A rebound name gets no cookie and has no key.
    sources.refuses_proxies = not (credentials or is_exposed)
    key = signing_key(UserData(flags.user_data_dir)) if credentials.passwords else b""
    return AccessPolicy(Accounts(credentials, key), sources, _subpath(flags.subpath)), lines


def check_tls(flags: Namespace) -> None:
    if not (flags.ssl_certfile or flags.ssl_keyfile):
        return
    if not flags.ssl_certfile:
        _refuse("--ssl-keyfile needs --ssl-certfile.")
    if flags.share:
        _refuse("A share link brings its own HTTPS, and cannot reach a server that has a certificate. Leave one out.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(flags.ssl_certfile, flags.ssl_keyfile, password="")
    except OSError as error:
        _refuse(f"The certificate cannot be used ({error}). Give PEM files that belong together, with no passphrase.")


def _given_credentials(flags: Namespace) -> Credentials:
    for key in [*flags.api_key, *[flags.admin_key] * (flags.admin_key is not None)]:
        if not re.fullmatch(r"[!-~]+", key):
            _refuse("A key must be ASCII with no spaces, and not empty, or no client could send it.")
        if len(key) < MIN_KEY_CHARACTERS:
            logger.warning("A key of fewer than %d characters can be guessed. Use a longer one.", MIN_KEY_CHARACTERS)
    passwords: dict[str, str] = {}
    if flags.gradio_auth is not None:
        _add_accounts(passwords, "\n".join(flags.gradio_auth), "--gradio-auth")
    if path := flags.gradio_auth_path:
        with reporting_unusable(str(path)):
            _add_accounts(passwords, read_text(Path(path).expanduser(), _MAX_ACCOUNTS_BYTES), str(path))
    return Credentials(passwords, flags.api_key, flags.admin_key or next(iter(flags.api_key), None))


def _add_accounts(passwords: dict[str, str], text: str, where: str) -> None:
    """No message quotes an entry, which may be a password. A # inside an entry is part of it."""
    entries = [entry.strip() for entry in re.split(r"[,\r\n]", _COMMENT.sub("", text)) if entry.strip()]
    for number, entry in enumerate(entries or [""], 1):
        name, _, password = (part.strip() for part in entry.partition(":"))
        if not (0 < len(name) <= MAX_NAME_CHARACTERS and password):
            _refuse(f"Account {number} in {where} is not NAME:PASSWORD. Neither may be empty or hold a comma.")
        if name.startswith((";", "//")):
            _refuse(f"Account {number} in {where} looks like a comment. Begin a comment with #.")
        if passwords.setdefault(name, password) != password:
            _refuse(f"Account {number} in {where} has the name of an earlier one. Remove one of them.")


def _with_user_ids(credentials: Credentials, data: UserData) -> Credentials:
    ids = user_ids(data, list(credentials.passwords))
    for name, user in ids.items():
        if user == OWNER and name not in credentials.passwords:
            message = "The first owner's chats and files are kept for %s, who has no account now. To rename, edit %s."
            logger.warning(message, name, data.account_names)
    return replace(credentials, user_ids=ids)


def _completed(given: Credentials, wants_password: bool) -> tuple[Credentials, list[str]]:
    """Or the page would be a way around the keys."""
    lines = []
    if wants_password and not given.passwords:
        given = replace(given, passwords={"owner": secrets.token_urlsafe(12)})
        lines += ["User name: owner", f"Password: {given.passwords['owner']}"]
    if not given.api_keys:
        given = replace(given, api_keys=[f"gk-{secrets.token_hex(20)}"])
        lines.append(f"API key: {given.api_keys[0]}")
    if not given.admin_key:
        given = replace(given, admin_key=f"ga-{secrets.token_hex(20)}")
        lines.append(f"Admin key: {given.admin_key}")
    return given, lines


def _listed(values: Iterable[str]) -> list[str]:
    return [item.strip().lower() for value in values for item in value.split(",") if item.strip()]


def _origin(written: str) -> str:
    if not _ORIGIN.fullmatch(origin := written.rstrip("/")):
        _refuse(f"{written} is not an origin. Write it as in https://example.com or http://localhost:8000.")
    return origin


def _subpath(written: str) -> str:
    subpath = f"/{written.strip('/')}".rstrip("/")
    if not _SUBPATH.fullmatch(subpath) or subpath[1:].partition("/")[0] in _OWN_PATHS:
        _refuse(f"--subpath takes letters, digits and - _ . /, and cannot begin with {', '.join(_OWN_PATHS)}.")
    return subpath


def _refuse(message: str) -> NoReturn:
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
