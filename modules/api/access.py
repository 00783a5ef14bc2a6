"""All that decides about a request before it reaches a route."""

import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import cast

from cachetools import LRUCache
from starlette.responses import RedirectResponse
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from modules.api.accounts import Accounts
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import Identity, Permission
from modules.serving.network import as_address, host_name, is_loopback

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "cf-connecting-ip")

_DECLARED = {
    Permission.PUBLIC: ("/health", "/login"),
    Permission.USER: (
        *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
        *("/v1/embeddings", "/v1/engines/{model:path}/embeddings", "/v1/grammar/check"),
        *("/v1/models", "/v1/models/{name:path}", "/v1/internal/health", "/v1/internal/model/info"),
        *("/v1/internal/encode", "/v1/internal/decode", "/v1/internal/token-count", "/v1/internal/logits"),
        *("/v1/internal/chat-prompt", "/v1/internal/stop-generation"),
        *("/metrics", "/openapi.json", "/docs", "/docs/oauth2-redirect", "/docs/static/{path:path}"),
        *("/logout", "/page/status", "/page/static/{name}", "/page/uploads", "/page/downloads/{ticket}"),
        *("/page/avatars/{kind}/{name}", "/page/chats", "/page/chats/{chat_id}", "/page/user.js"),
        *("/page/notebook/draft", "/page/notebook/replies/{ticket}", "/page/notebook/replies/{ticket}/stop"),
        *("/page/extract/progress", "/page/extract/results/{suffix}"),
        # What the page needs of Gradio. Its handlers check their own permission.
        *("/", "/config", "/theme.css", "/favicon.ico", "/manifest.json", "/assets/{path:path}", "/static/{path:path}"),
        *("/svelte/{path:path}", "/gradio_api/info", "/gradio_api/app_id", "/gradio_api/heartbeat/{session_hash}"),
        *("/gradio_api/run/{api_name}", "/gradio_api/queue/join", "/gradio_api/queue/data", "/gradio_api/cancel"),
    ),
    Permission.OWNER: (
        *("/v1/internal/model/list", "/v1/internal/model/load", "/v1/internal/model/unload"),
        *("/v1/internal/lora/list", "/v1/internal/lora/load", "/v1/internal/lora/unload"),
        "/page/models/version",
    ),
}

IDENTITY_KEY = "gramarye.identity"
_MAX_PAGES = 100_000


# MERGED origins: Keeps other web sites from driving the server through a user's browser.


@dataclass
class AllowedOrigins:
    """The names by which the server may be reached, and the foreign pages that may call its API."""

    is_listening: bool = False  # Beyond loopback.
    hosts: list[str] = field(default_factory=list)  # Names, or patterns with *. A share link adds its own.
    origins: Sequence[str] = ()
    own_authorities: Sequence[str] = ()  # The allowed hosts as they were given, with any port.
    refuses_proxies: bool = True  # Set where only the loopback address stands between the world and the owner's rights.

    def check(self, headers: Mapping[str, str]) -> bool:
        """False for an allowed foreign page, which may use a key but not the user's login."""
        if self.refuses_proxies and any(name in headers for name in _PROXY_HEADERS):
            advice = "Start it with --allowed-hosts and the public name, which also sets up a login."
            raise _refused(f"This request came through a proxy or a tunnel, and this server has no login. {advice}")
        hosts = [headers.get("host", ""), *filter(None, [headers.get("x-forwarded-host", "").split(",")[0].strip()])]
        for host in hosts:
            if not self._answers_to(host_name(host)):  # A foreign name here is DNS rebinding.
                raise _refused(f"This server does not answer to {host[:200]}. Add that name with --allowed-hosts.")
        origin = headers.get("origin")
        is_embedded = headers.get("sec-fetch-site") == "cross-site" and headers.get("sec-fetch-mode") != "navigate"
        if origin is None and is_embedded:
            raise _refused("Pages of other sites may not load anything from this server.")
        if origin is None or self._is_own(origin, hosts):
            return True
        if origin in self.origins or "*" in self.origins:
            return False
        raise _refused(f"Pages from {origin[:200]} may not use this server. Add that with --allowed-origins.")

    def _answers_to(self, name: str) -> bool:
        if is_loopback(name) or any(fnmatchcase(name, pattern) for pattern in self.hosts):
            return True
        own_name = socket.gethostname().lower()
        return self.is_listening and (as_address(name) is not None or name in (own_name, f"{own_name}.local"))

    def _is_own(self, origin: str, hosts: Sequence[str]) -> bool:
        """A proxy may have put its own name in Host. A pattern does not count: strangers have names under it too."""
        authority = origin.partition("://")[2]
        return bool(authority) and (authority in hosts or authority in self.own_authorities)


def _refused(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.FORBIDDEN, message)


# MERGED route_permissions: Who may call each route. One that is not declared here cannot be reached, whatever a library adds.  # noqa: E501


class RoutePermissions:
    def __init__(self) -> None:
        self.by_template: dict[str, Permission] = {}
        self._patterns: list[tuple[str, re.Pattern[str], Permission]] = []
        for permission, templates in _DECLARED.items():
            for template in templates:
                self.declare(template, permission)

    def declare(self, template: str, permission: Permission) -> None:
        self.by_template[template] = permission
        self._patterns.append((template, compile_path(template)[0], permission))

    def withdraw(self, prefix: str) -> None:
        self._patterns = [entry for entry in self._patterns if not entry[0].startswith(prefix)]
        self.by_template = {template: permission for template, _, permission in self._patterns}

    def needed_for(self, path: str) -> Permission | None:
        """The strictest, where several fit. None if it is not declared."""
        found = [permission for _, pattern, permission in self._patterns if pattern.fullmatch(path)]
        return max(found, key=list(Permission).index, default=None)


# MERGED subpath: Serves everything under --subpath, whether or not the proxy in front takes that off.


def route_path(scope: Scope) -> str:
    """The path as the routes spell it."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


class Subpath:
    def __init__(self, app: ASGIApp, subpath: str) -> None:
        self._app = app
        self._subpath = subpath

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._subpath:
            if scope["path"] == self._subpath:  # The page's addresses are relative.
                await RedirectResponse(f"{self._subpath}/")(scope, receive, send)
                return
            if not scope["path"].startswith(f"{self._subpath}/"):
                scope["path"] = self._subpath + scope["path"]
            scope["root_path"] = self._subpath
        await self._app(scope, receive, send)


# MERGED policy: All that decides about a request before it reaches a route.


@dataclass(frozen=True)
class AccessPolicy:
    accounts: Accounts
    sources: AllowedOrigins
    subpath: str = ""  # Such as "/llm".
    routes: RoutePermissions = field(default_factory=RoutePermissions)
    _page_users: LRUCache[int, str] = field(default_factory=lambda: LRUCache(_MAX_PAGES))

    def claim_page(self, page_id: str, identity: Identity) -> None:
        """Gradio hands a page's events to whoever names its id."""
        if self._page_users.setdefault(hash(page_id), identity.user) != identity.user:
            raise GramaryeError(ErrorCode.FORBIDDEN, "This page was opened by another user. Reload it.")


def identity_of(scope: Scope) -> Identity:
    """For a route that is not public."""
    return cast(Identity, scope[IDENTITY_KEY])
