"""Serves the routes of the extensions that are on, under /extensions/NAME/."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Match, NoMatchFound, compile_path
from starlette.types import Receive, Scope, Send

from modules.api.access import RoutePermissions, identity_of, route_path
from modules.api.endpoints import read_bytes, replaying
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.extensions import Context, Route
from modules.plugins.extension import Extension
from modules.plugins.hooks import failure_text, run_hook
from modules.plugins.manager import ExtensionManager

_PREFIX = "/extensions/"


def sync_route_permissions(extensions: ExtensionManager, permissions: RoutePermissions) -> None:
    """Declares the routes' permissions now, and again whenever an extension is switched on or off."""

    def declare() -> None:
        permissions.withdraw(_PREFIX)
        for _, template, route in _all_routes(extensions):
            permissions.declare(template, route.permission)

    extensions.listeners.append(declare)
    declare()


class ExtensionRoutes(BaseRoute):
    def __init__(self, extensions: ExtensionManager) -> None:
        self._extensions = extensions

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return Match.FULL if scope["type"] == "http" and route_path(scope).startswith(_PREFIX) else Match.NONE, {}

    def url_path_for(self, name: str, /, **path_params: Any) -> NoReturn:
        raise NoMatchFound(name, path_params)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        methods: list[str] = []
        for extension, template, route in _all_routes(self._extensions):
            pattern, _, convertors = compile_path(template)
            if match := pattern.fullmatch(route_path(scope)):
                methods += route.methods
                if scope["method"] in route.methods:
                    scope["path_params"] = {k: convertors[k].convert(text) for k, text in match.groupdict().items()}
                    # Read here, so that the size and time limits apply to every handler.
                    body = await read_bytes(Request(scope, receive))
                    request, user = Request(scope, replaying(body, receive)), identity_of(scope).user
                    context = self._extensions.context(extension, user, {}, partial(setattr, extension, "warning"))
                    response = await _call_handler(extension, route, request, context)
                    await response(scope, receive, send)
                    return
        advice = f"Use {' or '.join(methods)}." if methods else "Its extension is off."
        raise GramaryeError(ErrorCode.NOT_FOUND, f"There is no {scope['method']} {scope['path'][:200]}. {advice}")


def _all_routes(extensions: ExtensionManager) -> Iterator[tuple[Extension, str, Route]]:
    for extension in extensions.running:
        yield from (
            (extension, f"{_PREFIX}{extension.name}{route.path}", route) for route in extension.registrations.routes
        )


async def _call_handler(extension: Extension, route: Route, request: Request, context: Context) -> Response:
    """A failure leaves the extension on. Otherwise anyone could switch it off with a bad body."""
    try:
        result = await run_hook(route.handler, request, identity_of(request.scope), context=context)
        return result if isinstance(result, Response) else JSONResponse(result)
    except GramaryeError:
        raise
    except HTTPException as error:
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    except Exception as error:
        extension.warning = failure_text(extension.source.code, f"in its route {route.path}", error)
        cause = extension.warning if identity_of(request.scope).is_owner else "The server's owner can see why."
        message = f"The extension {extension.name} could not answer. {cause}"
        raise GramaryeError(ErrorCode.GENERATION_FAILED, message) from error
