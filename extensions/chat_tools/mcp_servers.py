"""Reads mcp.json and keeps a connection to each server in it. Each runs in a task, so none can hold up a reply."""

import asyncio
import importlib
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from pydantic import TypeAdapter, ValidationError

from modules.contracts.chat_tools import ChatTool, MissingTools, ToolError, ToolResult
from modules.contracts.users import Identity, Permission

if TYPE_CHECKING:
    from extensions.chat_tools.mcp_session import McpSession

MAX_START_SECONDS = 60.0  # npx and uvx may first download the server.
_TOOL_LIST_WAIT_SECONDS = 3.0  # How long after a server's start a request for the tools waits for it.
RETRY_SECONDS = 5.0
_MAX_FILE_BYTES = 2**20
_MAX_SERVERS = 50


@dataclass(frozen=True)
class McpServerEntry:
    """A command to run, or the address of a server that speaks streamable HTTP."""

    command: str = ""
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    disabled: bool = False


class McpServers:
    def __init__(self, path: Path, permission: Permission) -> None:
        self._path = path
        self._permission = permission
        self._connections: dict[str, _McpConnection] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # Also of connections that are closing.
        self._is_closed = False

    async def sync_with_file(self) -> list[str]:
        """Starts what is new or has failed, and ends what is no longer listed. Returns the file's errors."""
        entries, problems = await asyncio.to_thread(read_servers, self._path)
        for name, connection in list(self._connections.items()):
            if entries.get(name) != connection.entry:
                self._connections.pop(name).close()
        for name, entry in () if self._is_closed else entries.items():
            old = self._connections.get(name)
            if old is None or time.monotonic() - old.failed_at >= RETRY_SECONDS:
                new = self._connections[name] = _McpConnection(
                    name, entry, self._permission, old.problem if old else ""
                )
                self._tasks.add(new.task)
                new.task.add_done_callback(self._tasks.discard)
        return problems

    async def tools(self) -> list[ChatTool | MissingTools]:
        problems, connections = await self.sync_with_file(), list(self._connections.values())
        for connection in connections:
            if not connection.problem:
                with anyio.move_on_after(connection.started_at + _TOOL_LIST_WAIT_SECONDS - time.monotonic()):
                    await connection.is_settled.wait()
        return [*(item for connection in connections for item in connection.tools()), *map(MissingTools, problems)]

    async def aclose(self) -> None:
        self._is_closed = True
        for connection in self._connections.values():
            connection.close()
        await asyncio.gather(*self._tasks)


class _McpConnection:
    def __init__(self, name: str, entry: McpServerEntry, permission: Permission, last_problem: str = "") -> None:
        self.entry = entry
        self.problem = last_problem
        self.failed_at = math.inf
        self.is_settled = asyncio.Event()  # It has listed its tools, or failed.
        self.started_at = time.monotonic()
        self._name = name
        self._permission = permission
        self._tools: list[ChatTool] | None = None
        self._session: McpSession | None = None
        self._scope = anyio.CancelScope()  # mcp shields its clean-up from this, but not from Task.cancel.
        self.task = asyncio.create_task(self._run())

    def tools(self) -> list[ChatTool | MissingTools]:
        if self._tools is not None:
            return list(self._tools)
        return [MissingTools(self.problem or f"The MCP server {self._name} is starting.", self._permission)]

    def close(self) -> None:
        self._scope.cancel()

    async def _run(self) -> None:
        try:
            with self._scope:
                await self._serve()
        except Exception as error:
            self._fail(f"failed: {_cause(error)}")
        if self._scope.cancelled_caught and not self.is_settled.is_set():
            self._fail(f"did not answer within {MAX_START_SECONDS:g} seconds")

    async def _serve(self) -> None:
        module = await asyncio.to_thread(importlib.import_module, "extensions.chat_tools.mcp_session")
        self._scope.deadline = anyio.current_time() + MAX_START_SECONDS
        async with module.connected(self.entry) as session:
            self._tools = [self._as_chat_tool(tool) for tool in await session.tools()]
            self._session, self._scope.deadline, self.problem = session, math.inf, ""
            self.is_settled.set()
            await anyio.sleep_forever()

    def _as_chat_tool(self, tool: Any) -> ChatTool:
        name = re.sub(r"[^\w.:-]", "_", f"{self._name}_{tool.name}", flags=re.ASCII)[:128]
        run = partial(self._call, tool.name)
        return ChatTool(name, tool.description or "", tool.input_schema, run, permission=self._permission)

    async def _call(self, name: str, arguments: Mapping[str, Any], _: Identity) -> str | ToolResult:
        if self._session is None or self._scope.cancel_called:
            raise ToolError(f"The MCP server {self._name} is no longer connected.")
        try:
            return await self._session.call(name, arguments)
        except ConnectionError as error:
            self._fail("has gone away")
            raise ToolError(f"The MCP server {self._name} has gone away.") from error

    def _fail(self, what_happened: str) -> None:
        self.problem = f"The MCP server {self._name} {what_happened}. Check that it runs, and its entry in mcp.json."
        self._tools, self._session, self.failed_at = None, None, time.monotonic()
        self.is_settled.set()
        self.close()


def read_servers(path: Path) -> tuple[dict[str, McpServerEntry], list[str]]:
    """Reads the format that most MCP clients share. Returns the valid servers by name, and the errors."""
    try:
        listed = _read_entries(path)
    except FileNotFoundError:
        return {}, []
    except (OSError, ValueError, RecursionError) as error:
        return {}, [f"{path} cannot be used: {error}. Correct it."]
    servers, problems = {}, []
    for name, fields in listed.items():
        try:
            entry = TypeAdapter(McpServerEntry).validate_python(fields)
        except ValidationError as error:  # Its own text would repeat the values, which may be keys.
            first = error.errors()[0]
            problems.append(f"{'.'.join(map(str, [name, *first['loc']]))} in {path.name} is faulty: {first['msg']}.")
            continue
        if bool(entry.command) == bool(entry.url):
            problems.append(f'Give {name} in {path.name} either a "command" or a "url".')
        elif not entry.disabled:
            servers[name] = entry
    return servers, problems


def _read_entries(path: Path) -> dict[str, object]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {_MAX_FILE_BYTES >> 20} MiB")
    document = json.loads(path.read_bytes())
    listed = document.get("mcpServers") if isinstance(document, dict) else None
    if not isinstance(listed, dict):
        raise ValueError('it has no object "mcpServers"')
    if len(listed) > _MAX_SERVERS:
        raise ValueError(f"it lists more than the limit of {_MAX_SERVERS} servers")
    return listed


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (str(error) or type(error).__name__)[:300].removesuffix(".")
