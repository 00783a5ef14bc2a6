"""Extensions for tests: written into a data folder, and run in this process."""

import textwrap
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from loaders.registry import Registry
from modules.cli.application import build_application
from modules.cli.flags import parse_arguments


def write_extension(data, name, script, **other_files):
    folder = data / "extensions" / name
    folder.mkdir(parents=True, exist_ok=True)
    for stem, text in {"script": script, **other_files}.items():
        (folder / f"{stem}.py").write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


@contextmanager
def switched_on(server, name, **params):
    """For a server in this process. The extension's params are put back afterwards."""
    extensions = server.services.extensions
    try:
        server.call(extensions.switch, name, True)
        if params:
            server.call(extensions.configure, name, params)
        assert extensions.named(name).problem == ""
        yield
    finally:
        if (extension := extensions.named(name)).status == "on":
            server.call(extensions.save_params, extension, extension.defaults)
        server.call(extensions.switch, name, False)


@asynccontextmanager
async def application_in(data, *flags):
    async with AsyncExitStack() as stack:
        registry = Registry()
        parsed = parse_arguments(["--user-data-dir", str(data), *map(str, flags)], registry)
        yield await build_application(stack, parsed, registry, "127.0.0.1")


@asynccontextmanager
async def extensions_in(data, *names):
    async with application_in(data, "--nowebui", *(("--extensions", *names) if names else ())) as application:
        yield application.services.extensions
