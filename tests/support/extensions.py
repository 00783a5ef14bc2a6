"""Extensions for tests: written into a data folder, and run in this process or in the shared server."""

import textwrap
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from loaders.registry import Registry
from modules.cli.application import build_application
from modules.cli.flags import parse_arguments

_TEST_ROUTES = '''
"""Lets tests switch extensions with no browser, and has a ui() that was built at start."""

import gc

import gradio as gr

from modules.contracts.extensions import Route
from modules.plugins.manager import ExtensionManager

params = {"note": ""}


def ui():
    note, echo = gr.Textbox(label="Switchboard note"), gr.Markdown(lambda: "Nothing yet")
    note.submit(lambda text: params.update(note=text) or f"Noted {text}", note, echo)


def routes():
    [extensions] = [each for each in gc.get_objects() if type(each) is ExtensionManager]

    async def switch(request):
        name, body = request.path_params["name"], await request.json()
        if not body["is_on"] and (extension := extensions.named(name)).status == "on":
            await extensions.save_params(extension, extension.defaults)
        await extensions.switch(name, body["is_on"])
        if body["params"]:
            await extensions.configure(name, body["params"])
        return extensions.named(name).problem

    return [Route("/{name}", switch, ("POST",))]
'''


def write_extension(data, name, script, **other_files):
    folder = data / "extensions" / name
    folder.mkdir(parents=True, exist_ok=True)
    for stem, text in {"script": script, **other_files}.items():
        (folder / f"{stem}.py").write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


def write_switchboard(data):
    write_extension(data, "switchboard", _TEST_ROUTES)


@contextmanager
def switched_on(server, name, **params):
    """For `extension_server`. Its params are put back afterwards."""
    try:
        assert server.http.post(f"/extensions/switchboard/{name}", json={"is_on": True, "params": params}).json() == ""
        yield
    finally:
        server.http.post(f"/extensions/switchboard/{name}", json={"is_on": False, "params": {}}).raise_for_status()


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
