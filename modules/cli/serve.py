"""The command without a subcommand: binds the ports and serves the application until it is told to stop."""

import asyncio
import gc
import logging
import selectors
import socket
import ssl
import sys
import time
import webbrowser
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from loaders.registry import Registry
from modules.api.access import AccessPolicy
from modules.cli.application import build_application
from modules.cli.flags import cluster_settings
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.settings import merge_settings
from modules.models.starters import DEFAULT_MODEL, advice, suggestions
from modules.serving.network import host_name, keep_tunnel
from modules.serving.request_context import ServerFormatter
from modules.serving.request_queue import RequestQueue
from modules.store.paths import UserData

_DEFAULT_API_PORT = 5000
_TIMER_SLACK_SECONDS = 0.02

logger = logging.getLogger(__name__)


def run(flags: Namespace, registry: Registry) -> int:
    for handler in logging.getLogger().handlers:
        handler.setFormatter(ServerFormatter(flags.verbose))
    check_tls(flags)
    with listen(flags) as ports, asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve(flags, registry, ports))
    return 0


def new_event_loop() -> asyncio.AbstractEventLoop:
    """An event loop that rounds timers up to a common tick, so that polling seldom takes a core from the model.

    Gradio's idle queue polls 1,000 times a second, except on Windows, and has no setting for it.
    """
    return asyncio.new_event_loop() if sys.platform == "win32" else asyncio.SelectorEventLoop(_CoalescingSelector())


class _CoalescingSelector(selectors.DefaultSelector):
    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        """Rounds the timeout up to the next tick. I/O still ends the wait at once, and a timeout of 0 is kept.

        The ticks are fixed, so that a timer's delay does not reveal when other work ended, such as a password's hash.
        """
        return super().select(timeout and timeout + -(time.monotonic() + timeout) % _TIMER_SLACK_SECONDS)


def check_tls(flags: Namespace) -> None:
    if not (flags.ssl_certfile or flags.ssl_keyfile):
        return
    if not flags.ssl_certfile:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "--ssl-keyfile needs --ssl-certfile.")
    if flags.share:
        message = "A share link brings its own HTTPS, and cannot reach a server that has a certificate. Leave one out."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(flags.ssl_certfile, flags.ssl_keyfile, password="")
    except OSError as error:
        message = f"The certificate cannot be used ({error}). Give PEM files that belong together, with no passphrase."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error


@dataclass(frozen=True)
class Ports:
    """The listening sockets: the main one and, with --api, a second one for the API alone."""

    main: socket.socket
    api: socket.socket | None

    @property
    def address(self) -> str:
        return str(self.main.getsockname()[0])

    @property
    def sockets(self) -> list[socket.socket]:
        return [self.main, self.api] if self.api else [self.main]

    def dispatch(self, main_app: ASGIApp, new_api: Callable[[], ASGIApp]) -> ASGIApp:
        """One application for all the sockets, so that one server starts and stops them together."""
        if self.api is None:
            return main_app
        api_port, api_app = self.api.getsockname()[1], new_api()

        async def by_port(scope: Scope, receive: Receive, send: Send) -> None:
            is_api = scope["type"] == "http" and scope["server"][1] == api_port
            await (api_app if is_api else main_app)(scope, receive, send)

        return by_port


@contextmanager
def listen(flags: Namespace) -> Iterator[Ports]:
    address, api_port = flags.listen_host or ("0.0.0.0" if flags.listen else "127.0.0.1"), second_port(flags)
    with ExitStack() as sockets:
        main = sockets.enter_context(_bind(address, flags.listen_port, "--listen-port"))
        yield Ports(main, None if api_port is None else sockets.enter_context(_bind(address, api_port, "--api-port")))


def second_port(flags: Namespace) -> int | None:
    """The API's own port, if any. None if it equals the main port, which serves the API too."""
    port: int | None = _DEFAULT_API_PORT if flags.api and flags.api_port is None else flags.api_port
    return None if port and port == flags.listen_port else port


def _bind(address: str, port: int, flag: str) -> socket.socket:
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        message = f"Cannot listen on {address}:{port} ({error.strerror}). Choose another with {flag}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
    # asyncio does not set this on a socket that it is given, and a body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _serve(flags: Namespace, registry: Registry, ports: Ports) -> None:
    async with AsyncExitStack() as stack:
        app = await build_application(stack, flags, registry, ports.address)
        gc.freeze()  # Otherwise each full collection would scan all imported objects, and pause every reply.
        _announce(ports, flags, app.policy, app.generated_credentials)
        if flags.model in (None, DEFAULT_MODEL) and not flags.also_load and not cluster_settings(flags):
            device = merge_settings(app.services.host.planner.flag_values).get("device", "auto")
            if text := advice(suggestions(registry, device), has_model=bool(flags.model or flags.embedding_model)):
                print(text, flush=True)
        if flags.share:
            stack.push_async_callback(_cancel, asyncio.create_task(_share(ports, app.services.data, app.policy)))
        config = _uvicorn_config(ports.dispatch(app.main, app.new_api), flags)
        await _Server(config, stack, app.services.monitor.queue).serve(ports.sockets)


def _uvicorn_config(app: ASGIApp, flags: Namespace) -> uvicorn.Config:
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
        # An open page's connections never end by themselves, and uvicorn would log an error for cancelling them.
        logging.getLogger("uvicorn.error").disabled = True
        await super().shutdown(sockets)


def _announce(ports: Ports, flags: Namespace, policy: AccessPolicy, credentials: list[str]) -> None:
    """The credentials are printed and not logged, because people share their logs."""
    urls = [_url_of(listener, is_secure=bool(flags.ssl_certfile)) + policy.subpath for listener in ports.sockets]
    apis = " and ".join(f"{url}/v1" for url in urls)
    lines = [f"Gramarye is at {urls[0]} (API: {apis}). Your files: {flags.user_data_dir}"]
    print("\n".join([*lines, *(f"    {line}" for line in credentials)]), flush=True)
    if flags.auto_launch and not flags.nowebui:
        asyncio.get_running_loop().run_in_executor(None, webbrowser.open, urls[0])


async def _share(ports: Ports, data: UserData, policy: AccessPolicy) -> None:
    def announce(url: str) -> None:
        policy.origin_policy.hosts.append(host_name(url))
        print(f"Share link: {url}{policy.subpath} (API: {url}{policy.subpath}/v1)", flush=True)

    try:
        await keep_tunnel(*_local_address(ports.main), data.root, announce)
    except GramaryeError as error:
        logger.warning("%s The server goes on at its local address.", error)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _url_of(listener: socket.socket, is_secure: bool = False) -> str:
    host, port = _local_address(listener)
    return f"{'https' if is_secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _local_address(listener: socket.socket) -> tuple[str, int]:
    """Where a program on this machine can connect to the listener."""
    address, port = listener.getsockname()[:2]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port
