"""Builds the services, the API and the page from the flags."""

import asyncio
import pkgutil
from argparse import Namespace
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI

from loaders.registry import Registry
from modules.api.access import AccessPolicy
from modules.api.app import create_api
from modules.api.extension_routes import keep_declared
from modules.cli.credentials import access_policy
from modules.cli.hosting import open_host, own_values
from modules.compat import facade
from modules.compat.facade_backend import ServerBackend
from modules.compat.routes import ModelSwitchRoutes, TokenRoutes
from modules.grammar.service import GrammarService
from modules.models.inventory import Inventory
from modules.models.jobs import ModelJobs
from modules.plugins.manager import ExtensionManager
from modules.serving.generator import Generator
from modules.serving.hosted_model import LoadRequest
from modules.serving.metrics import Monitor
from modules.serving.services import Services
from modules.store.paths import UserData
from modules.store.settings_files import ExtensionChoices, save_last_models

_SECRET_FLAGS = ("api_key", "admin_key", "gradio_auth")


# MERGED extension_setup: Starts the extensions, and connects them to what they register with.


async def start_extensions(services: Services, flags: Namespace, registry: Registry, policy: AccessPolicy) -> None:
    extensions = services.extensions
    shown = {name: value for name, value in vars(flags).items() if name not in _SECRET_FLAGS}
    facade.connect(ServerBackend(services.generator, services.host), shown)
    keep_declared(extensions, policy.routes)
    extensions.watchers.append(
        lambda: registry.set_extension_specs([spec for each in extensions.running for spec in each.offers.loaders])
    )
    await extensions.start(flags.extensions)


# MERGED application: Builds the services, the API and the page from the flags.


@dataclass(frozen=True)
class Application:
    services: Services
    policy: AccessPolicy
    made_up_credentials: list[str]
    main: FastAPI
    new_api: Callable[[], FastAPI]  # Without the page, for a second port.
    page: Any  # Gradio's Blocks, or None.


async def build_application(stack: AsyncExitStack, flags: Namespace, registry: Registry, address: str) -> Application:
    """Also begins to load the flags' models. Closing the stack stops it all."""
    policy, made_up = access_policy(flags, address)
    services = await _build_services(stack, flags, registry, policy.accounts.owner)
    await start_extensions(services, flags, registry, policy)
    for request in _first_loads(flags, registry):  # Only now, since an extension may bring the loader.
        services.host.load(request)
    new_api = partial(create_api, services, policy, [ModelSwitchRoutes(services).router, TokenRoutes(services).router])
    main, page = new_api(has_page=not flags.nowebui), None
    if not flags.nowebui:
        # Importing gradio takes seconds, in which the event loop can plan the loads and start a worker.
        mounted_page = await asyncio.to_thread(pkgutil.resolve_name, "modules.webui.page:mounted_page")
        page = await stack.enter_async_context(mounted_page(main, services, policy, flags.guest_quota * 2**20))
    return Application(services, policy, made_up, main, new_api, page)


async def _build_services(stack: AsyncExitStack, flags: Namespace, registry: Registry, owner: str) -> Services:
    monitor = Monitor(flags.max_queue, flags.max_user_queue, owner, logs_text=flags.verbose)
    data = UserData(flags.user_data_dir, owner)
    host = await open_host(stack, flags, registry, partial(save_last_models, data))
    planner = host.planner
    for folder in (planner.models_dir, planner.lora_dir, data.grammars):
        folder.mkdir(parents=True, exist_ok=True)
    grammars = await stack.enter_async_context(aclosing(GrammarService()))
    extensions = ExtensionManager(data.extensions, data.root, ExtensionChoices(data.extension_choices), host, owner)
    stack.push_async_callback(extensions.aclose)
    generator = await stack.enter_async_context(aclosing(Generator(grammars, monitor, extensions)))
    jobs = await stack.enter_async_context(aclosing(ModelJobs(planner)))
    inventory = await stack.enter_async_context(aclosing(Inventory(planner)))
    return Services(host, generator, grammars, data, monitor, jobs, inventory, extensions)


def _first_loads(flags: Namespace, registry: Registry) -> list[LoadRequest]:
    first = LoadRequest(flags.model, own_values(flags, registry), should_save=flags.save_settings)
    further = dict.fromkeys(name for name in (flags.embedding_model, *flags.also_load) if name and name != flags.model)
    return [first] * bool(flags.model) + [LoadRequest(name, keep_others=True) for name in further]
