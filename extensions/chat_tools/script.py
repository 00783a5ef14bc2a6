"""Lets the model use a calculator, dice, the date, and the tools of the MCP servers in mcp.json.

Each user picks the tools in the Chat tab's side panel.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from extensions.chat_tools.basics import basic_tools
from extensions.chat_tools.mcp_servers import McpServers
from modules.contracts.chat_tools import ChatTool, MissingTools
from modules.contracts.extensions import Context, Setting
from modules.contracts.users import Permission

params: dict[str, Any] = {"display_name": "Chat tools", "approve_basic_tools": False, "share_mcp_tools": False}
SETTINGS = {
    "approve_basic_tools": Setting("Ask before the calculator, dice and date too", "An MCP tool always asks."),
    "share_mcp_tools": Setting(
        "Offer MCP tools to every user", "They run with your rights, and each user approves their own calls."
    ),
}


@asynccontextmanager
async def lifespan(context: Context) -> AsyncIterator[McpServers]:
    permission = Permission.USER if params["share_mcp_tools"] else Permission.OWNER
    async with aclosing(McpServers(context.user_data_dir / "mcp.json", permission)) as servers:
        await servers.sync_with_file()
        yield servers


async def chat_tools(context: Context) -> list[ChatTool | MissingTools]:
    servers: McpServers = context.resource
    return [*basic_tools(params["approve_basic_tools"]), *await servers.tools()]
