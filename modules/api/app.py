"""Builds the FastAPI application from the routes and the middleware, and writes its OpenAPI document."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from modules.api.access import OLLAMA_ROOT, AccessPolicy
from modules.api.anthropic import anthropic_routes
from modules.api.embeddings import embedding_routes
from modules.api.endpoints import JsonEndpoint
from modules.api.errors import ErrorReply, OllamaError, UnknownApiRoute, error_response, raise_coded
from modules.api.extension_routes import ExtensionRoutes
from modules.api.grammar_check import grammar_routes
from modules.api.middleware import AccessMiddleware, QueueMiddleware, SubpathMiddleware, TrackingMiddleware
from modules.api.model_routes import ModelRoutes
from modules.api.ollama import NDJSON, ollama_routes
from modules.api.openai import completion_routes
from modules.api.responses import responses_routes
from modules.contracts.errors import GramaryeError, as_coded
from modules.serving.services import Services

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_STREAM_TYPES = {
    **dict.fromkeys(("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"), "text/event-stream"),
    **dict.fromkeys(("/api/chat", "/api/generate"), NDJSON),
}
_QUESTION = "Is the sky blue?"
_CHAT = {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 16}
# Without an example, /docs fills in every field, and the fields of such a request contradict each other.
_EXAMPLES: dict[str, Json] = {
    "/v1/completions": {"prompt": f"{_QUESTION} Answer: ", "max_tokens": 16, "choice": ["yes", "no"]},
    "/v1/chat/completions": _CHAT | {"grammar": 'root ::= "yes" | "no"'},
    "/v1/responses": {"input": _QUESTION, "max_output_tokens": 16},
    "/v1/messages": _CHAT,
    "/v1/messages/count_tokens": {"messages": _CHAT["messages"]},
    "/v1/embeddings": {"input": [_QUESTION]},
    "/v1/engines/{model}/embeddings": {"input": [_QUESTION]},
    "/v1/grammar/check": {"regex": "[0-9]{4}", "texts": ["2024", "20", "year"]},
    "/v1/internal/chat-prompt": _CHAT,
    "/v1/internal/logits": {"prompt": _QUESTION, "top_logits": 5},
    "/api/chat": {"messages": _CHAT["messages"], "options": {"num_predict": 16}, "stream": False},
    "/api/generate": {"prompt": _QUESTION, "options": {"num_predict": 16}, "stream": False},
    "/api/embed": {"input": [_QUESTION]},
    "/api/embeddings": {"prompt": _QUESTION},
    "/api/show": {"model": "local"},
}


def create_api(
    services: Services, policy: AccessPolicy, more_routes: Sequence[APIRouter], has_page: bool = False
) -> FastAPI:
    app = FastAPIOffline(
        title="Gramarye",
        version="v1",
        description="An OpenAI-compatible API for local language models whose output obeys a grammar.",
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"defaultModelsExpandDepth": 0},
    )
    # The middleware that is added last runs first.
    app.add_middleware(QueueMiddleware, queue=services.monitor.queue)
    app.add_middleware(AccessMiddleware, policy=policy, has_page=has_page)
    app.add_middleware(TrackingMiddleware, monitor=services.monitor)
    # Added even with no allowed origins, or Gradio's own CORS middleware would answer, and allow too much.
    everything: dict[str, Any] = dict.fromkeys(("allow_methods", "allow_headers", "expose_headers"), ("*",))
    app.add_middleware(CORSMiddleware, allow_origins=policy.origin_policy.origins, **everything)
    app.add_middleware(SubpathMiddleware, subpath=policy.subpath)
    app.add_exception_handler(GramaryeError, lambda _, error: error_response(as_coded(error)))
    for error_type in (HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, raise_coded)
    routes: list[APIRoute] = []
    for router in (
        completion_routes(services),
        responses_routes(services),
        anthropic_routes(services),
        ollama_routes(services, has_page),
        embedding_routes(services.host),
        grammar_routes(services),
        ModelRoutes(services).router,
        *more_routes,
    ):
        app.include_router(router)
        routes += [route for route in router.routes if isinstance(route, APIRoute)]
    app.router.routes.append(ExtensionRoutes(services.extensions))
    app.router.routes.append(
        UnknownApiRoute({route.path: method for route in routes for method in _documented_methods(route)})
    )
    app.openapi = cache(partial(_openapi_document, app, routes))  # type: ignore[method-assign]
    return app


def _openapi_document(app: FastAPI, routes: Sequence[APIRoute]) -> Json:
    """JsonEndpoint reads the bodies, not FastAPI, so their schemas are added here."""
    document = get_openapi(title=app.title, version=app.version, description=app.description, routes=routes)
    bodies: list[type[BaseModel]] = [
        route.endpoint.body_type for route in routes if isinstance(route.endpoint, JsonEndpoint)
    ]
    bodies += [ErrorReply, OllamaError]
    references, schemas = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(bodies)],
        ref_template=_SCHEMAS + "{model}",
    )
    document["components"] = {"schemas": schemas["$defs"]}
    for route in routes:
        error_type = OllamaError if route.path.startswith(OLLAMA_ROOT) else ErrorReply
        failure = {"description": "An error", "content": _json(references[error_type, "validation"])}
        for method in _documented_methods(route):
            operation = document["paths"][route.path_format][method.lower()]
            operation["tags"] = [_tag(route.path)]
            operation.pop("description", None)  # FastAPI puts the handler's docstring here.
            operation["responses"] = {"200": operation["responses"]["200"], "default": failure}
            if route.path.endswith("/health"):
                operation["responses"]["503"] = {"description": "The same body, while a model is not ready"}
            if isinstance(route.endpoint, JsonEndpoint):
                _describe_body(operation, route, references[route.endpoint.body_type, "validation"])
    return document


def _describe_body(operation: Json, route: APIRoute, schema: Json) -> None:
    operation["parameters"] = [_path_parameter(name) for name in route.param_convertors]
    operation["requestBody"] = {"required": True, "content": _json(schema, _EXAMPLES.get(route.path_format))}
    if stream_type := _STREAM_TYPES.get(route.path):
        operation["responses"]["200"]["content"][stream_type] = {}


def _documented_methods(route: APIRoute) -> list[str]:
    return sorted(route.methods or ()) if route.include_in_schema else []


def _json(schema: Json, example: Json | None = None) -> Json:
    return {"application/json": {"schema": schema} | ({"example": example} if example else {})}


def _path_parameter(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}


def _tag(path: str) -> str:
    tags = {"/v1/internal/": "Internal", "/v1/": "API", OLLAMA_ROOT: "Ollama"}
    return next((tag for root, tag in tags.items() if path.startswith(root)), "Operations")
