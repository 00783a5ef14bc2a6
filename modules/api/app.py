"""The HTTP application."""

from functools import cache, partial
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response

from modules.api.access import AccessPolicy, Subpath
from modules.api.anthropic import anthropic_routes
from modules.api.embeddings import embedding_routes
from modules.api.errors import UnknownApiRoute, error_response, raise_with_a_code
from modules.api.extension_routes import ExtensionRoutes
from modules.api.grammar_check import grammar_routes
from modules.api.middleware import Guard, Queueing, Tracking
from modules.api.model_routes import ModelRoutes
from modules.api.openai import completion_routes
from modules.api.openapi import methods_of, openapi_document
from modules.api.responses import responses_routes
from modules.compat.routes import InternalRoutes
from modules.contracts.errors import GramaryeError, as_coded
from modules.serving.services import Services

# MERGED metrics_route: GET /metrics.


def metrics_routes(services: Services) -> APIRouter:
    async def metrics() -> Response:
        return Response(await services.monitor.metrics.render(services.host.statuses()), media_type=CONTENT_TYPE_LATEST)

    router = APIRouter()
    router.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)(metrics)
    return router


# MERGED routes: The HTTP application.


def create_api(services: Services, policy: AccessPolicy, has_page: bool = False) -> FastAPI:
    app = FastAPIOffline(
        title="Gramarye",
        version="v1",
        description="An OpenAI-compatible API for local language models whose output obeys a grammar.",
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"defaultModelsExpandDepth": 0},
    )
    # The last one added is the first that a request meets.
    app.add_middleware(Queueing, queue=services.monitor.queue)
    app.add_middleware(Guard, policy=policy, has_page=has_page)
    app.add_middleware(Tracking, monitor=services.monitor)
    # Also with no origins, since Gradio would otherwise answer for itself, and allow too much.
    everything: dict[str, Any] = dict.fromkeys(("allow_methods", "allow_headers", "expose_headers"), ("*",))
    app.add_middleware(CORSMiddleware, allow_origins=policy.sources.origins, **everything)
    app.add_middleware(Subpath, subpath=policy.subpath)
    app.add_exception_handler(GramaryeError, lambda _, error: error_response(as_coded(error)))
    for error_type in (HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, raise_with_a_code)
    routes: list[APIRoute] = []
    for router in (
        completion_routes(services),
        responses_routes(services),
        anthropic_routes(services),
        embedding_routes(services.host),
        grammar_routes(services),
        ModelRoutes(services).router,
        InternalRoutes(services).router,
        metrics_routes(services),
    ):
        app.include_router(router)
        routes += [route for route in router.routes if isinstance(route, APIRoute)]
    app.router.routes.append(ExtensionRoutes(services.extensions))
    app.router.routes.append(UnknownApiRoute({route.path: method for route in routes for method in methods_of(route)}))
    app.openapi = cache(partial(openapi_document, app, routes))  # type: ignore[method-assign]
    return app
