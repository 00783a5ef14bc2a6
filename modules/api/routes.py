"""The HTTP application."""

from http import HTTPMethod

from fastapi import FastAPI, Request
from starlette.responses import Response

from modules.api.completions import completion_routes
from modules.api.embeddings import embedding_routes
from modules.api.errors import error_response
from modules.api.grammar_check import grammar_routes
from modules.api.guard import Guard
from modules.api.internal_routes import InternalRoutes
from modules.api.model_routes import ModelRoutes
from modules.api.services import Services
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded


def create_api(services: Services, loopback_only: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, loopback_only=loopback_only)
    for error_type in (GramaryeError, Exception):
        app.add_exception_handler(error_type, lambda _, error: error_response(as_coded(error)))
    for router in (
        completion_routes(services),
        embedding_routes(services.host),
        grammar_routes(services),
        ModelRoutes(services.host).router,
        InternalRoutes(services).router,
    ):
        app.include_router(router)
    for path in ("/v1/{rest:path}", "/health", "/models", "/completions", "/chat/completions"):
        app.api_route(path, methods=list(HTTPMethod), include_in_schema=False)(_unknown)
    return app


async def _unknown(request: Request) -> Response:
    known = "GET /v1/models, POST /v1/completions, POST /v1/chat/completions or POST /v1/embeddings"
    raise GramaryeError(ErrorCode.NOT_FOUND, f"There is no {request.method} {request.url.path}. Try {known}.")
