"""The access policy: which host names and web pages may reach the server, and who may call each route."""

import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import cast

from cachetools import LRUCache
from starlette.routing import compile_path
from starlette.types import Scope

from modules.api.accounts import Accounts
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import Identity, Permission
from modules.serving.network import as_address, host_name, is_loopback

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "cf-connecting-ip")

_ROUTE_PERMISSIONS = {
    Permission.PUBLIC: ("/health", "/login"),
    Permission.USER: (
        *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
        *("/v1/embeddings", "/v1/engines/{model:path}/embeddings", "/v1/grammar/check"),
        *("/v1/models", "/v1/models/{name:path}", "/v1/internal/health", "/v1/internal/model/info"),
        *("/v1/internal/encode", "/v1/internal/decode", "/v1/internal/token-count", "/v1/internal/logits"),
        *("/v1/internal/chat-prompt", "/v1/internal/stop-generation"),
        *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings", "/api/tags", "/api/show", "/api/ps"),
        *("/api/version", "/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/blobs/{digest}"),
        *("/metrics", "/openapi.json", "/docs", "/docs/oauth2-redirect", "/docs/static/{path:path}"),
        *("/logout", "/page/status", "/page/static/{name}", "/page/uploads", "/page/downloads/{ticket}"),
        *("/page/avatars/{kind}/{name}", "/page/chats", "/page/chats/{chat_id}", "/page/user.js"),
        *("/page/pictures/{digest}", "/page/pictures/{digest}/thumbnail", "/page/model-choices"),
        *("/page/notebook/draft", "/page/notebook/replies/{ticket}", "/page/notebook/replies/{ticket}/stop"),
        *("/page/extract/progress", "/page/extract/results/{suffix}"),
        *("/page/extract/records", "/page/extract/records/{position}", "/page/extract/records/{position}/picture"),
        *("/page/account", "/page/account/password"),
        # The routes of Gradio that the page needs. Each event handler checks its own permission.
        *("/", "/config", "/theme.css", "/favicon.ico", "/manifest.json", "/assets/{path:path}", "/static/{path:path}"),
        *("/svelte/{path:path}", "/gradio_api/info", "/gradio_api/app_id", "/gradio_api/heartbeat/{session_hash}"),
        *("/gradio_api/run/{api_name}", "/gradio_api/queue/join", "/gradio_api/queue/data", "/gradio_api/cancel"),
    ),
    Permission.OWNER: (
        *("/v1/internal/model/list", "/v1/internal/model/load", "/v1/internal/model/unload"),
        *("/v1/internal/lora/list", "/v1/internal/lora/load", "/v1/internal/lora/unload"),
        *("/page/account/create", "/page/users/add", "/page/users/password", "/page/users/remove"),
        *("/page/users/erase", "/page/keys/add", "/page/keys/remove"),
        *("/page/models/version", "/page/train/progress"),
    ),
}

OLLAMA_ROOT = "/api/"
API_ROOTS = ("/v1/", OLLAMA_ROOT)
IDENTITY_KEY = "gramarye.identity"
_MAX_PAGES = 100_000


@dataclass
class OriginPolicy:
    """Keeps other web sites from using the server through a user's browser, by checking Host and Origin."""

    is_listening: bool = False  # The server listens on more than loopback.
    hosts: list[str] = field(default_factory=list)  # Host names, or patterns with *. A share link's host is added.
    origins: Sequence[str] = ()
    own_authorities: Sequence[str] = ()  # The allowed hosts as they were given, with any port.
    refuses_proxies: bool = True  # Set when there is no login: a tunnel would then make anyone the owner.

    def check(self, headers: Mapping[str, str]) -> bool:
        """Raises for a refused request. False means an allowed cross-origin page, which may use a key but no cookie."""
        if self.refuses_proxies and any(name in headers for name in _PROXY_HEADERS):
            advice = "Start it with --allowed-hosts and the public name, which also sets up a login."
            raise _forbidden(f"This request came through a proxy or a tunnel, and this server has no login. {advice}")
        hosts = [headers.get("host", ""), *filter(None, [headers.get("x-forwarded-host", "").split(",")[0].strip()])]
        for host in hosts:
            if not self._is_allowed_host(host_name(host)):  # An unknown name may be DNS rebinding.
                raise _forbidden(f"This server does not answer to {host[:200]}. Add that name with --allowed-hosts.")
        origin = headers.get("origin")
        is_embedded = headers.get("sec-fetch-site") == "cross-site" and headers.get("sec-fetch-mode") != "navigate"
        if origin is None and is_embedded:
            raise _forbidden("Pages of other sites may not load anything from this server.")
        if origin is None or self._is_same_origin(origin, hosts):
            return True
        if origin in self.origins or "*" in self.origins:
            return False
        raise _forbidden(f"Pages from {origin[:200]} may not use this server. Add that with --allowed-origins.")

    def _is_allowed_host(self, name: str) -> bool:
        if is_loopback(name) or any(fnmatchcase(name, pattern) for pattern in self.hosts):
            return True
        own_name = socket.gethostname().lower()
        return self.is_listening and (as_address(name) is not None or name in (own_name, f"{own_name}.local"))

    def _is_same_origin(self, origin: str, hosts: Sequence[str]) -> bool:
        """Also accepts the allowed hosts, since a proxy may have rewritten Host.

        Wildcard patterns do not count, because strangers may own names that match them.
        """
        authority = origin.partition("://")[2]
        return bool(authority) and (authority in hosts or authority in self.own_authorities)


class RoutePermissions:
    """Who may call each route. A route that is not declared here cannot be reached, whatever a library adds."""

    def __init__(self) -> None:
        self.by_template: dict[str, Permission] = {}
        self._patterns: list[tuple[str, re.Pattern[str], Permission]] = []
        for permission, templates in _ROUTE_PERMISSIONS.items():
            for template in templates:
                self.declare(template, permission)

    def declare(self, template: str, permission: Permission) -> None:
        self.by_template[template] = permission
        self._patterns.append((template, compile_path(template)[0], permission))

    def withdraw(self, prefix: str) -> None:
        self._patterns = [entry for entry in self._patterns if not entry[0].startswith(prefix)]
        self.by_template = {template: permission for template, _, permission in self._patterns}

    def needed_for(self, path: str) -> Permission | None:
        """The strictest permission of the templates that match. None if the path is not declared."""
        found = [permission for _, pattern, permission in self._patterns if pattern.fullmatch(path)]
        return max(found, key=list(Permission).index, default=None)


@dataclass(frozen=True)
class AccessPolicy:
    accounts: Accounts
    origin_policy: OriginPolicy
    subpath: str = ""  # Such as "/llm".
    routes: RoutePermissions = field(default_factory=RoutePermissions)
    _page_users: LRUCache[int, str] = field(default_factory=lambda: LRUCache(_MAX_PAGES))

    def claim_page(self, page_id: str, identity: Identity) -> None:
        """Binds a Gradio session to its first user, because Gradio sends its events to anyone who has its id."""
        if self._page_users.setdefault(hash(page_id), identity.user) != identity.user:
            raise GramaryeError(ErrorCode.FORBIDDEN, "This page was opened by another user. Reload it.")


def identity_of(scope: Scope) -> Identity:
    """The caller's identity. Only for routes that are not public, where there always is one."""
    return cast(Identity, scope[IDENTITY_KEY])


def route_path(scope: Scope) -> str:
    """The request's path without --subpath."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _forbidden(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.FORBIDDEN, message)
