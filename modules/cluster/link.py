"""The server's way to a cluster: one that exists, or one that it starts on loopback."""

import asyncio
import logging
import os
import secrets
import site
import tempfile
from pathlib import Path
from typing import cast

from loaders.registry import install_command, is_package_installed
from modules.access.origins import is_loopback
from modules.cluster.settings import ClusterSettings, host_and_port
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.child import Child, ChildExitedError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_START_SECONDS = 120


class ClusterLink:
    def __init__(self, settings: ClusterSettings, show_output: bool = False) -> None:
        if not is_package_installed("ray"):
            command = install_command('"ray[serve]"', "ray")
            message = f"--replicas and --ray-address need Ray Serve, which is not installed. Run: {command}"
            raise GramaryeError(ErrorCode.UNSUPPORTED, message)
        self.settings = settings
        self._show_output = show_output
        self._home = tempfile.TemporaryDirectory(prefix="gramarye-", ignore_cleanup_errors=True)
        self.variables = _variables(settings, Path(self._home.name))  # For each process that imports Ray.
        self._head: Child | None = None
        self._head_address: str | None = None
        self._starting = asyncio.Lock()

    async def check(self) -> None:
        """So that a slip in the address is told at once, and not after a download."""
        if not self.settings.is_local:
            await require_reachable(self.settings.address)

    async def address(self) -> str:
        """Starts the local cluster when it is first wanted, and again if it has died."""
        if not self.settings.is_local:
            await self.check()
            return self.settings.address
        async with self._starting:
            if not (self._head and self._head.is_alive and self._head_address):
                await self._stop_head()
                try:
                    self._head_address = await self._start_head()
                except GramaryeError as error:  # Ray gives its node 30 seconds, which a busy machine can miss.
                    logger.warning("%s Trying once more.", error)
                    self._head_address = await self._start_head()
            return self._head_address

    async def aclose(self) -> None:
        await self._stop_head()
        self._home.cleanup()

    async def _start_head(self) -> str:
        entry = "modules.cluster.head:main"
        self._head = await Child.start(entry, show_output=self._show_output, variables=self.variables)
        self._head.send(Path(self._home.name))
        try:
            async with asyncio.timeout(_START_SECONDS):
                return cast(str, await self._head.receive())
        except (ChildExitedError, TimeoutError) as error:
            await self._stop_head()
            cause = str(error) or f"not within {_START_SECONDS} seconds"
            message = f"The local Ray cluster did not start ({cause}). Run with --verbose to see its log."
            raise GramaryeError(ErrorCode.WORKER_CRASHED, message) from error

    async def _stop_head(self) -> None:
        head, self._head, self._head_address = self._head, None, None
        if head:
            await head.kill()


async def require_reachable(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(*cast(tuple[str, int], host_and_port(address)))
        writer.close()
    except OSError as error:
        raise GramaryeError(
            ErrorCode.WORKER_CRASHED,
            f"No Ray cluster answers at {address} ({str(error) or 'timed out'}). Check that its head node is "
            "running, and that --ray-address is the address that `ray start --head` printed.",
        ) from error


def _variables(settings: ClusterSettings, home: Path) -> dict[str, str]:
    # Unless this file exists, a head node asks the metadata addresses of three clouds where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # What was found through the real home.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    }
    if settings.is_local or is_loopback(cast(tuple[str, int], host_and_port(settings.address))[0]):
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too: Ray takes 127.0.0.1 as its own address.
    if settings.is_local:  # Whoever can reach a cluster can run code on it, and other users can reach loopback.
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    elif (token := Path.home() / ".ray" / "auth_token").is_file():
        variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    return variables
