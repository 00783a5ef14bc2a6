"""Serves the application until it is told to stop."""

import asyncio
import logging
import socket
import webbrowser
from argparse import Namespace
from contextlib import AsyncExitStack

import uvicorn
from starlette.types import ASGIApp

from loaders.registry import Registry
from modules.access.origins import host_name
from modules.access.policy import AccessPolicy
from modules.access.tunnel import keep_tunnel
from modules.cli.access_setup import check_tls
from modules.cli.application import build_application
from modules.cli.gradio_import import lean_gradio_import
from modules.cli.ports import Ports, listen, local_address, url_of
from modules.contracts.errors import GramaryeError
from modules.operations.log_format import ServerFormatter
from modules.operations.request_queue import RequestQueue
from modules.store.paths import UserData

logger = logging.getLogger(__name__)


def run(flags: Namespace, registry: Registry) -> int:
    for handler in logging.getLogger().handlers:
        handler.setFormatter(ServerFormatter(flags.verbose))
    check_tls(flags)
    with listen(flags) as ports:
        asyncio.run(_serve(flags, registry, ports))
    return 0


async def _serve(flags: Namespace, registry: Registry, ports: Ports) -> None:
    async with AsyncExitStack() as stack:
        with lean_gradio_import():
            app = await build_application(stack, flags, registry, ports.address)
        _announce(ports, flags, app.policy, app.made_up_credentials)
        if flags.share:
            stack.push_async_callback(_cancel, asyncio.create_task(_share(ports, app.services.data, app.policy)))
        config = _config(ports.dispatch(app.main, app.new_api), flags)
        await _Server(config, stack, app.services.monitor.queue).serve(ports.sockets)


def _config(app: ASGIApp, flags: Namespace) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        http="h11",  # Ray's extra brings httptools, which uvicorn would take instead.
        ws="none",
        timeout_graceful_shutdown=1,
        ssl_certfile=flags.ssl_certfile,
        ssl_keyfile=flags.ssl_keyfile,
    )


class _Server(uvicorn.Server):
    """Closes the services first, so that running replies end with `model_unloaded` and not a broken connection."""

    def __init__(self, config: uvicorn.Config, services: AsyncExitStack, queue: RequestQueue) -> None:
        super().__init__(config)
        self._services = services
        self._queue = queue

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._queue.closed.set()
        await self._services.aclose()
        logging.getLogger("uvicorn.error").disabled = True  # An open page's connections never end by themselves.
        await super().shutdown(sockets)


def _announce(ports: Ports, flags: Namespace, policy: AccessPolicy, credentials: list[str]) -> None:
    """Printed and not logged, since logs get passed around."""
    urls = [url_of(listener, is_secure=bool(flags.ssl_certfile)) + policy.subpath for listener in ports.sockets]
    apis = " and ".join(f"{url}/v1" for url in urls)
    lines = [f"Gramarye is at {urls[0]} (API: {apis}). Your files: {flags.user_data_dir}"]
    print("\n".join([*lines, *(f"    {line}" for line in credentials)]), flush=True)
    if flags.auto_launch and not flags.nowebui:
        asyncio.get_running_loop().run_in_executor(None, webbrowser.open, urls[0])


async def _share(ports: Ports, data: UserData, policy: AccessPolicy) -> None:
    def announce(url: str) -> None:
        policy.sources.hosts.append(host_name(url))
        print(f"Share link: {url}{policy.subpath} (API: {url}{policy.subpath}/v1)", flush=True)

    try:
        await keep_tunnel(*local_address(ports.main), data.root, announce)
    except GramaryeError as error:
        logger.warning("%s The server goes on at its local address.", error)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
