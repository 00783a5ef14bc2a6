"""Builds the application and serves it until it is told to stop."""

import asyncio
import logging
import pkgutil
import socket
import webbrowser
from argparse import Namespace
from contextlib import AsyncExitStack, aclosing
from functools import partial

import uvicorn

from loaders.registry import Registry
from modules.access.origins import is_loopback
from modules.api.routes import create_api
from modules.api.services import Services
from modules.catalog.host import HostSettings, ModelHost
from modules.catalog.hosted import LoadRequest
from modules.cli.model_flags import aliases, own_values, planner_for
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.responder import Responder
from modules.engine.supervisor import Supervision
from modules.grammar.service import GrammarService
from modules.store.grammar_files import GrammarLibrary
from modules.store.last_model import remember_model
from modules.store.paths import BUNDLED_GRAMMARS, UserData
from modules.store.presets import PresetLibrary

logger = logging.getLogger(__name__)


def run(flags: Namespace, registry: Registry) -> int:
    address = flags.listen_host or ("0.0.0.0" if flags.listen else "127.0.0.1")
    with _bind(address, flags.listen_port) as listener:
        asyncio.run(_serve(flags, registry, listener))
    return 0


def _bind(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        message = f"Cannot listen on {address}:{port} ({error.strerror}). Choose another with --listen-port."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error


async def _serve(flags: Namespace, registry: Registry, listener: socket.socket) -> None:
    data = UserData(flags.user_data_dir)
    planner, loads = planner_for(flags, registry), _first_loads(flags, registry)
    for folder in (planner.models_dir, planner.lora_dir, data.grammars):
        folder.mkdir(parents=True, exist_ok=True)
    supervision = Supervision(flags.stall_timeout, flags.verbose, idle_seconds=flags.idle_timeout * 60)
    settings = HostSettings(supervision, flags.drain_timeout, aliases(flags), flags.embedding_model)
    async with AsyncExitStack() as services:
        host = await services.enter_async_context(aclosing(ModelHost(planner, settings, partial(remember_model, data))))
        grammars = await services.enter_async_context(aclosing(GrammarService()))
        responder = await services.enter_async_context(aclosing(Responder(grammars)))
        app = create_api(
            Services(host, responder, grammars, data), loopback_only=is_loopback(listener.getsockname()[0])
        )
        if not flags.nowebui:  # Importing gradio takes seconds.
            mount_page = pkgutil.resolve_name("modules.webui.page:mount_page")
            mount_page(
                app, host, responder, GrammarLibrary(BUNDLED_GRAMMARS, data.grammars), PresetLibrary(data.presets)
            )
        for request in loads:
            host.load(request)
        _announce(listener, flags)
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=1)
        await _Server(config, services).serve([listener])


def _first_loads(flags: Namespace, registry: Registry) -> list[LoadRequest]:
    first = LoadRequest(flags.model, own_values(flags, registry), should_save=flags.save_settings)
    further = dict.fromkeys(name for name in (flags.embedding_model, *flags.also_load) if name and name != flags.model)
    return [first] * bool(flags.model) + [LoadRequest(name, keep_others=True) for name in further]


class _Server(uvicorn.Server):
    """Closes the services first, so that running replies end with `model_unloaded` and not a broken connection."""

    def __init__(self, config: uvicorn.Config, services: AsyncExitStack) -> None:
        super().__init__(config)
        self._services = services

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._services.aclose()
        logging.getLogger("uvicorn.error").disabled = True  # An open page's connections never end by themselves.
        await super().shutdown(sockets)


def _announce(listener: socket.socket, flags: Namespace) -> None:
    address, port = listener.getsockname()[:2]
    if not is_loopback(address):
        logger.warning("Listening on %s with no login: anyone who can reach it can chat and load models.", address)
    shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}"
    print(f"Gramarye is at {url} (API: {url}/v1). Your files: {flags.user_data_dir}", flush=True)
    if flags.auto_launch and not flags.nowebui:
        asyncio.get_running_loop().run_in_executor(None, webbrowser.open, url)
