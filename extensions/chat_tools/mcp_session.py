"""All use of the mcp package. It takes seconds to import, so this is imported only when there is a server."""

import base64
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED, ContentBlock, EmbeddedResource, ImageContent, ResourceLink, TextContent, Tool

from extensions.chat_tools.mcp_servers import McpServerEntry
from modules.contracts.chat_tools import ToolError, ToolResult

MAX_TOOLS = 200  # Of one server.


class McpSession:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def tools(self) -> list[Tool]:
        page = await self._client.list_tools()
        found = list(page.tools)
        while page.next_cursor and len(found) <= MAX_TOOLS:
            page = await self._client.list_tools(cursor=page.next_cursor)
            found += page.tools
        if len(found) > MAX_TOOLS:
            raise ValueError(f"it offers more than the limit of {MAX_TOOLS} tools")
        return found

    async def call(self, name: str, arguments: Mapping[str, Any]) -> str | ToolResult:
        """Raises ConnectionError if the server is gone."""
        try:
            result = await self._client.call_tool(name, dict(arguments))
        except MCPError as error:
            raise (ConnectionError if error.code == CONNECTION_CLOSED else ToolError)(error.message) from error
        text = "\n".join(_as_text(block) for block in result.content if result.is_error or not _picture_in(block))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        pictures = [base64.b64decode(data) for data in map(_picture_in, result.content) if data]
        return ToolResult(text, pictures) if pictures else text


@asynccontextmanager
async def connected(entry: McpServerEntry) -> AsyncIterator[McpSession]:
    """Leaving the context ends a command's whole process group."""
    async with AsyncExitStack() as stack:
        if entry.url:
            http = httpx2.AsyncClient(headers=entry.headers, timeout=None)  # Our callers limit the time.
            client = Client(streamable_http_client(entry.url, http_client=await stack.enter_async_context(http)))
        else:
            client = Client(StdioServerParameters(command=entry.command, args=entry.args, env=entry.env, cwd=entry.cwd))
        yield McpSession(await stack.enter_async_context(client))


def _picture_in(block: ContentBlock) -> str:
    """In Base64, or "" if the block is something else."""
    if isinstance(block, EmbeddedResource) and (block.resource.mime_type or "").startswith("image/"):
        return getattr(block.resource, "blob", "")
    return block.data if isinstance(block, ImageContent) else ""


def _as_text(block: ContentBlock) -> str:
    if isinstance(block, TextContent):
        return block.text
    if isinstance(block, ResourceLink):
        return f"{block.name}: {block.uri}"
    if isinstance(block, EmbeddedResource) and hasattr(block.resource, "text"):
        return str(block.resource.text)
    return f"[The result holds {block.type} data, which is left out.]"
