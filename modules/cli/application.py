"""Builds the server from its flags: the access policy, the services, the API and the page."""

import asyncio
import logging
import pkgutil
import re
import secrets
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from fastapi import FastAPI

from loaders.registry import Registry
from modules.api.access import AccessPolicy, OriginPolicy
from modules.api.account_editor import MAX_NAME_CHARACTERS
from modules.api.accounts import GENERATED_NAME, Accounts, Credentials, CredentialSource, new_api_key
from modules.api.app import create_api
from modules.api.defaults import parse_defaults
from modules.api.extension_routes import sync_route_permissions
from modules.cli.hosting import main_model_values, open_host
from modules.compat import facade
from modules.compat.facade_backend import ServerBackend
from modules.compat.flags import check_multi_user
from modules.compat.routes import ModelSwitchRoutes, TokenRoutes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.grammar.service import GrammarService
from modules.models.inventory import Inventory
from modules.models.jobs import ModelJobs
from modules.plugins.manager import ExtensionManager
from modules.serving.generator import Generator
from modules.serving.host import OnSwitched
from modules.serving.hosted_model import LoadRequest
from modules.serving.metrics import Monitor
from modules.serving.network import host_name, is_loopback
from modules.serving.services import Services
from modules.store.accounts import StoredLogins, read_logins, user_ids
from modules.store.files import read_text, reporting_unusable
from modules.store.paths import UserData
from modules.store.settings_files import ExtensionChoices, save_last_models

logger = logging.getLogger(__name__)

_MIN_KEY_CHARACTERS = 16
_MAX_ACCOUNTS_BYTES = 2**20
_COMMENT = re.compile(r"(?:^|(?<=[,\r\n]))[^\S\r\n]*#[^\r\n]*")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+")
_SUBPATH = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*")
_RESERVED_PATHS = ("v1", "page", "gradio_api", "assets", "static", "docs", "login", "health", "extensions")
_SECRET_FLAGS = ("api_key", "admin_key", "gradio_auth")


@dataclass(frozen=True)
class Application:
    services: Services
    policy: AccessPolicy
    generated_credentials: list[str]  # Lines to print.
    main: FastAPI
    new_api: Callable[[], FastAPI]  # Without the page, for a second port.
    page: Any  # Gradio's Blocks, or None.


async def build_application(stack: AsyncExitStack, flags: Namespace, registry: Registry, address: str) -> Application:
    """Also starts loading the models that the flags name. Closing the stack stops everything."""
    policy, generated = access_policy(flags, address)
    data = UserData(flags.user_data_dir, policy.accounts.owner)
    defaults = parse_defaults(flags.api_default, data)
    services = await build_services(stack, flags, registry, data, partial(save_last_models, data))
    services = replace(services, api_defaults=defaults)
    for folder in (services.host.planner.models_dir, services.host.planner.lora_dir, data.grammars):
        folder.mkdir(parents=True, exist_ok=True)
    await _start_extensions(services, flags, registry, policy)
    for request in _initial_loads(flags, registry):  # After the extensions, since one may provide the loader.
        services.host.load(request)
    new_api = partial(create_api, services, policy, [ModelSwitchRoutes(services).router, TokenRoutes(services).router])
    main, page = new_api(has_page=not flags.nowebui), None
    if not flags.nowebui:
        # Importing gradio takes seconds, in which the event loop can plan the loads and start a worker.
        mounted_page = await asyncio.to_thread(pkgutil.resolve_name, "modules.webui.page:mounted_page")
        page = await stack.enter_async_context(mounted_page(main, services, policy, flags.guest_quota * 2**20))
    return Application(services, policy, generated, main, new_api, page)


async def build_services(
    stack: AsyncExitStack, flags: Namespace, registry: Registry, data: UserData, on_switched: OnSwitched
) -> Services:
    owner = data.owner
    monitor = Monitor(flags.max_queue, flags.max_user_queue, owner, logs_text=flags.verbose)
    host = await open_host(stack, flags, registry, on_switched)
    planner = host.planner
    grammars = await stack.enter_async_context(aclosing(GrammarService()))
    choices = ExtensionChoices(data.extension_choices)
    extensions = ExtensionManager(data.extensions, data.root, planner.models_dir, choices, host, owner)
    stack.push_async_callback(extensions.aclose)
    generator = await stack.enter_async_context(aclosing(Generator(grammars, monitor, extensions)))
    jobs = await stack.enter_async_context(aclosing(ModelJobs(planner)))
    inventory = await stack.enter_async_context(aclosing(Inventory(planner)))
    return Services(host, generator, grammars, data, monitor, jobs, inventory, extensions)


async def _start_extensions(services: Services, flags: Namespace, registry: Registry, policy: AccessPolicy) -> None:
    extensions = services.extensions
    shown = {name: value for name, value in vars(flags).items() if name not in _SECRET_FLAGS}
    facade.connect(ServerBackend(services.generator, services.host), shown)
    sync_route_permissions(extensions, policy.routes)
    extensions.listeners.append(
        lambda: registry.set_extension_specs(
            [spec for each in extensions.running for spec in each.registrations.loaders]
        )
    )
    await extensions.start(flags.extensions)


def _initial_loads(flags: Namespace, registry: Registry) -> list[LoadRequest]:
    first = LoadRequest(flags.model, main_model_values(flags, registry), should_save=flags.save_settings)
    further = dict.fromkeys(name for name in (flags.embedding_model, *flags.also_load) if name and name != flags.model)
    return [first] * bool(flags.model) + [LoadRequest(name, keep_others=True) for name in further]


def access_policy(flags: Namespace, address: str) -> tuple[AccessPolicy, list[str]]:
    """Generates the credentials that an exposed server lacks. Also returns the lines that show them to the user."""
    given_hosts = _comma_separated(flags.allowed_hosts)
    hosts = [host_name(host) or _refuse(f"{host} is not a host's name.") for host in given_hosts]
    origins = [_origin(origin) for origin in _comma_separated(flags.allowed_origins)]
    authorities = [host.split("://")[-1].partition("/")[0] for host in given_hosts]
    origin_policy = OriginPolicy(not is_loopback(address), hosts, origins, authorities)
    is_exposed = flags.listen or flags.share or origin_policy.is_listening or not all(map(is_loopback, hosts))
    is_exposed = is_exposed or not all(is_loopback(host_name(origin)) for origin in origins)
    credentials = _credentials_from(flags)
    lines: list[str] = []
    if flags.no_auth and credentials:
        _refuse("--no-auth makes everyone the owner, so it cannot go with accounts or keys.")
    check_multi_user(flags)
    data = UserData(flags.user_data_dir)
    stored, names = (StoredLogins.empty(), {}) if flags.no_auth else read_logins(data)
    if credentials.passwords:
        credentials = _with_user_ids(credentials, stored, data)
    if credentials or stored.password_hashes or (is_exposed and not flags.no_auth):
        credentials, lines = _with_missing_credentials(credentials, stored, wants_password=not flags.nowebui)
    elif is_exposed or (flags.no_auth and data.logins.exists()):
        logger.warning("There is no login: whoever reaches this server can read all chats and run code as you.")
    if credentials and origin_policy.is_listening and not hosts:
        hosts.append("*")  # DNS rebinding gains nothing: another site's page has neither the cookie nor a key.
    origin_policy.refuses_proxies = not (credentials or is_exposed)
    accounts = Accounts(credentials, data, is_disabled=flags.no_auth)
    accounts.set_stored(stored, names)
    return AccessPolicy(accounts, origin_policy, _subpath(flags.subpath)), lines


def _credentials_from(flags: Namespace) -> Credentials:
    for key in [*flags.api_key, *[flags.admin_key] * (flags.admin_key is not None)]:
        if not re.fullmatch(r"[!-~]+", key):
            _refuse("A key must be ASCII with no spaces, and not empty, or no client could send it.")
        if len(key) < _MIN_KEY_CHARACTERS:
            logger.warning("A key of fewer than %d characters can be guessed. Use a longer one.", _MIN_KEY_CHARACTERS)
    passwords: dict[str, str] = {}
    if flags.gradio_auth is not None:
        _add_accounts(passwords, "\n".join(flags.gradio_auth), "--gradio-auth")
    sources = dict.fromkeys(passwords, CredentialSource.FLAG)
    if path := flags.gradio_auth_path:
        with reporting_unusable(str(path)):
            _add_accounts(passwords, read_text(Path(path).expanduser(), _MAX_ACCOUNTS_BYTES), str(path))
    sources = dict.fromkeys(passwords, CredentialSource.FILE) | sources
    return Credentials(passwords, flags.api_key, flags.admin_key or next(iter(flags.api_key), None), sources=sources)


def _add_accounts(passwords: dict[str, str], text: str, where: str) -> None:
    """No error message quotes an entry, because it may be a password. A # inside an entry is part of it."""
    entries = [entry.strip() for entry in re.split(r"[,\r\n]", _COMMENT.sub("", text)) if entry.strip()]
    for number, entry in enumerate(entries or [""], 1):
        name, _, password = (part.strip() for part in entry.partition(":"))
        if not (0 < len(name) <= MAX_NAME_CHARACTERS and password):
            _refuse(f"Account {number} in {where} is not NAME:PASSWORD. Neither may be empty or hold a comma.")
        if name.startswith((";", "//")):
            _refuse(f"Account {number} in {where} looks like a comment. Begin a comment with #.")
        if passwords.setdefault(name, password) != password:
            _refuse(f"Account {number} in {where} has the name of an earlier one. Remove one of them.")


def _with_user_ids(credentials: Credentials, stored: StoredLogins, data: UserData) -> Credentials:
    ids = user_ids(data, list(credentials.passwords))
    owner = next(iter(credentials.passwords))
    for name, user in ids.items():
        if user in stored.password_hashes and name in credentials.passwords:
            logger.warning("The password that was given for %s counts in place of the one set in the page.", name)
        elif user == OWNER and user in stored.password_hashes:
            logger.warning("%s is a guest for now, since the first account given is the owner: %s.", name, owner)
        elif user == OWNER and name not in credentials.passwords:
            message = "The first owner's chats and files are kept for %s, who has no account now. To rename, edit %s."
            logger.warning(message, name, data.account_names)
    return replace(credentials, user_ids=ids)


def _with_missing_credentials(
    given: Credentials, stored: StoredLogins, wants_password: bool
) -> tuple[Credentials, list[str]]:
    """Both the page and the API need credentials, or one would be a way around the other."""
    lines = []
    if wants_password and not (given.passwords or OWNER in stored.password_hashes):
        name, password = GENERATED_NAME, secrets.token_urlsafe(12)
        given = replace(given, passwords={name: password}, sources={name: CredentialSource.GENERATED})
        lines += [f"User name: {name}", f"Password: {password}"]
    if not (given.api_keys or stored.keys):
        key = new_api_key()
        given = replace(given, api_keys=[key], generated_keys=[key])
        lines.append(f"API key: {key}")
    if not given.admin_key:
        key = f"ga-{secrets.token_hex(20)}"
        given = replace(given, admin_key=key, generated_keys=[*given.generated_keys, key])
        lines.append(f"Admin key: {key}")
    return given, lines


def _comma_separated(values: Iterable[str]) -> list[str]:
    return [item.strip().lower() for value in values for item in value.split(",") if item.strip()]


def _origin(written: str) -> str:
    if not _ORIGIN.fullmatch(origin := written.rstrip("/")):
        _refuse(f"{written} is not an origin. Write it as in https://example.com or http://localhost:8000.")
    return origin


def _subpath(written: str) -> str:
    subpath = f"/{written.strip('/')}".rstrip("/")
    if not _SUBPATH.fullmatch(subpath) or subpath[1:].partition("/")[0] in _RESERVED_PATHS:
        _refuse(f"--subpath takes letters, digits and - _ . /, and cannot begin with {', '.join(_RESERVED_PATHS)}.")
    return subpath


def _refuse(message: str) -> NoReturn:
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
