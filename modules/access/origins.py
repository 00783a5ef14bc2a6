"""Keeps other web sites from driving the server through the user's browser."""

import ipaddress
from urllib.parse import urlsplit

from modules.contracts.errors import ErrorCode, GramaryeError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_request_source(host: str, origin: str | None, loopback_only: bool) -> None:
    """`host` and `origin` are the request's headers."""
    if loopback_only and not is_loopback(_host_name(host)):  # A foreign name here is DNS rebinding.
        message = f"This server answers only to localhost, not to {host}. Start it with --listen to change that."
        raise GramaryeError(ErrorCode.FORBIDDEN, message)
    if origin is not None and origin.partition("://")[2] != host:
        raise GramaryeError(ErrorCode.FORBIDDEN, f"Pages from {origin} may not use this server.")


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
