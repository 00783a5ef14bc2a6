"""The application inside the test process, where nothing has to be imported again."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from anyio.from_thread import start_blocking_portal

from loaders.registry import Registry
from modules.cli.application import build_application
from modules.cli.flags import parse_arguments
from modules.cli.serve import _Server, _url_of, _uvicorn_config, listen, new_event_loop
from modules.isolation.child import first_of
from tests.support.scripted_loader import SPEC
from tests.support.server import ServerClient


class InProcessServer(ServerClient):
    """`call(function, *arguments)` awaits a function on the server's event loop, where `services` may be used."""

    def __init__(self, ports, services, call):
        super().__init__(_url_of(ports.main), services.data.root)
        self.services, self.call, self.api_url = services, call, ports.api and _url_of(ports.api)


class _StoppableServer(_Server):
    """uvicorn would take up to a tenth of a second to notice `should_exit`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stop = asyncio.Event()

    async def main_loop(self):
        await first_of(super().main_loop(), self.stop.wait())


@contextmanager
def serving(folder, *flags):
    """Serves it from a thread on a free loopback port, so that official clients and browsers can reach it."""
    with (
        start_blocking_portal(backend_options={"loop_factory": new_event_loop}) as portal,
        portal.wrap_async_context_manager(_listening(folder / "data", flags)) as (ports, services),
    ):
        server = InProcessServer(ports, services, portal.call)
        with server.http:
            yield server


@asynccontextmanager
async def _listening(data, arguments):
    registry = Registry()
    registry.specs.append(SPEC)
    flags = parse_arguments(["--listen-port", "0", "--user-data-dir", str(data), *map(str, arguments)], registry)
    with listen(flags) as ports:
        async with AsyncExitStack() as services:
            application = await build_application(services, flags, registry, ports.address)
            config = _uvicorn_config(ports.dispatch(application.main, application.new_api), flags)
            server = _StoppableServer(config, services, application.services.monitor.queue)
            running = asyncio.create_task(server.serve(ports.sockets))
            try:
                yield ports, application.services
            finally:
                server.stop.set()
                await running
