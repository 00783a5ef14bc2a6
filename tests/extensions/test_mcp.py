"""MCP servers from mcp.json, against a small real one and against ones that are broken."""

import asyncio
import json
import socket
import sys
from contextlib import aclosing, asynccontextmanager

import psutil
import pytest
import uvicorn

from extensions.chat_tools import mcp_servers
from extensions.chat_tools.mcp_servers import McpServers, read_servers
from modules.contracts.chat_tools import ChatTool, MissingTools, ToolError, ToolResult
from modules.contracts.users import OWNER, Identity, Permission
from tests.support import mcp_server

pytestmark = pytest.mark.anyio

SMALL = {"command": sys.executable, "args": [mcp_server.__file__], "env": {"GREETING": "Hail"}}


@pytest.fixture
async def servers(tmp_path):
    async with aclosing(McpServers(tmp_path / "mcp.json", Permission.OWNER)) as servers:
        yield servers


def write(folder, **entries):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": entries}))


async def listed(servers, is_ready):
    async with asyncio.timeout(120):
        while True:
            found = await servers.tools()
            tools = {tool.name: tool for tool in found if isinstance(tool, ChatTool)}
            reasons = " ".join(item.reason for item in found if isinstance(item, MissingTools))
            if is_ready(tools, reasons):
                return tools, reasons
            await asyncio.sleep(0.05)


async def call(tool, **arguments):
    return await tool.run(arguments, Identity(OWNER))


@pytest.mark.slow
async def test_a_command_serves_beside_broken_ones_is_restarted_and_ends_with_us(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(mcp_servers, "RETRY_SECONDS", 0)
    write(
        tmp_path,
        absent={"command": str(tmp_path / "absent")},
        quitter={"command": sys.executable, "args": ["-c", ""]},
        **{"my box": SMALL},
    )
    tools, reasons = await listed(servers, lambda tools, reasons: tools and "starting" not in reasons)
    assert ("absent failed" in reasons, "quitter failed" in reasons) == (True, True)
    greet = tools["my_box_greet"]
    assert (greet.description, greet.needs_approval, greet.permission) == ("Greets somebody.", True, Permission.OWNER)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call(tools["my_box_hang"]), 0.1)
    assert await call(greet, name="Åsa") == "Hail, Åsa!"
    assert await call(tools["my_box_picture"]) == ToolResult("", [b"x"])
    with pytest.raises(ToolError, match="Name somebody"):
        await call(greet, name="")
    with pytest.raises(ToolError, match="my box has gone away"):
        await call(tools["my_box_die"])
    write(tmp_path, **{"my box": SMALL})
    tools, _ = await listed(servers, lambda tools, _: tools)
    process_id = int(await call(tools["my_box_process_id"]))
    await servers.aclose()
    assert not psutil.pid_exists(process_id)


async def test_a_command_that_never_answers_is_named_and_killed(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(mcp_servers, "MAX_START_SECONDS", 0.5)
    monkeypatch.setattr(mcp_servers, "RETRY_SECONDS", 1000)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    write(tmp_path, mute={"command": sys.executable, "args": ["-c", "import time; time.sleep(100)", str(tmp_path)]})
    await listed(servers, lambda _, reasons: "mute did not answer within 0.5 seconds" in reasons)
    assert not [child for child in psutil.Process().children() if str(tmp_path) in child.cmdline()]


@asynccontextmanager
async def over_http(listener, seen_headers):
    app = mcp_server.build().streamable_http_app()

    async def recording(scope, receive, send):
        seen_headers.update(scope.get("headers", ()))
        await app(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(recording, log_config=None, timeout_graceful_shutdown=0))
    serving = asyncio.create_task(server.serve([listener]))
    yield
    server.should_exit = True
    await serving


async def test_an_address_gets_its_headers_and_is_named_when_it_is_down(servers, tmp_path):
    seen_headers = {}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        write(tmp_path, web={"type": "http", "url": url, "headers": {"Authorization": "Bearer sesame"}})
        async with over_http(listener, seen_headers):
            tools, _ = await listed(servers, lambda tools, _: tools)
            assert await call(tools["web_greet"], name="Bo") == "Hello, Bo!"
    assert seen_headers[b"authorization"] == b"Bearer sesame"
    with pytest.raises(ToolError, match="web has gone away"):
        await call(tools["web_greet"], name="Bo")
    tools, reasons = await listed(servers, lambda *_: True)
    assert (tools, "The MCP server web" in reasons) == ({}, True)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{", "line 1 column 2"),
        ("[]", 'no object "mcpServers"'),
        ("[" * 100_000, "cannot be used"),
        (" " * 2**21, "1 MiB"),
        ('{"mcpServers": {"a": {}}}', 'either a "command" or a "url"'),
        ('{"mcpServers": {"a": {"command": "x", "env": {"KEY": ["sesame"]}}}}', "a.env.KEY in mcp.json is faulty"),
    ],
    ids=range(6),
)
def test_a_faulty_file_is_explained_without_its_keys(tmp_path, text, problem):
    assert read_servers(tmp_path / "mcp.json") == ({}, [])
    (tmp_path / "mcp.json").write_text(text)
    entries, [found] = read_servers(tmp_path / "mcp.json")
    assert (entries, problem in found, "sesame" in found) == ({}, True, False)
