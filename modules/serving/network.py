"""How the server is reached: host names, loopback addresses and the share link's tunnel."""

import asyncio
import ipaddress
import os
import pickle
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.channel import Channel
from modules.isolation.child import Child, ChildExitedError

MAX_OPENING_SECONDS = 90


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host == "localhost"


def host_name(host: str) -> str:
    """The host of a Host header or a URL, in lower case and without the port."""
    try:
        return urlsplit(host if "://" in host else f"//{host}").hostname or ""
    except ValueError:
        return ""


def as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


async def keep_tunnel(host: str, port: int, folder: Path, on_open: Callable[[str], None]) -> None:
    """Holds Gradio's tunnel open until cancelled, and raises if it fails. Gradio writes a certificate into `folder`.

    It runs in a child process, because opening a tunnel can hang and cannot be cancelled.
    """
    child = await Child.start(f"{__name__}:serve_tunnel")
    try:
        child.send((host, port, folder))
        async with asyncio.timeout(MAX_OPENING_SECONDS):
            message = await child.receive()
        if isinstance(message, str):
            on_open(message)
            message = await child.receive()
        raise message if isinstance(message, GramaryeError) else _failed("it said nothing")
    except TimeoutError:
        raise _failed(f"the share server did not answer within {MAX_OPENING_SECONDS} seconds") from None
    except ChildExitedError as exited:
        raise _failed(f"its process ended ({exited})") from None
    finally:
        await child.kill()


def serve_tunnel(channel: Channel) -> None:
    """Runs in the child process. The main thread stays free to notice the parent's death."""
    threading.Thread(target=_open, args=(channel, *pickle.loads(channel.receive())), daemon=True).start()
    channel.receive()


def _open(channel: Channel, host: str, port: int, folder: Path) -> None:
    try:
        from gradio import networking, tunneling  # noqa: PLC0415 - the server may run without Gradio.

        os.chdir(folder)
        channel.send(networking.setup_tunnel(host, port, secrets.token_urlsafe(32), None, None))
        process = tunneling.CURRENT_TUNNELS[-1].proc
        channel.send(_failed(f"its program ended with status {process.wait() if process else 0}"))
    except Exception as error:
        causes = dict.fromkeys(str(each).strip() or type(each).__name__ for each in (error, error.__cause__) if each)
        channel.send(_failed(" ".join(causes)))


def _failed(cause: str) -> GramaryeError:
    advice = "Check the connection and the firewall, or use a tunnel of your own with --allowed-hosts."
    return GramaryeError(ErrorCode.UNSUPPORTED, f"There is no share link: {cause.rstrip('.')}. {advice}")
