"""The OpenAPI document. Bodies are read by us and not by FastAPI, so their schemas are added here."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from modules.api.endpoints import JsonEndpoint
from modules.api.errors import ErrorReply

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_STREAMING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
_QUESTION = "Is the sky blue?"
_CHAT = {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 16}
# The page would make up a value for every field, and such a request conflicts with itself.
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
}


def openapi_document(app: FastAPI, routes: Sequence[APIRoute]) -> Json:
    document = get_openapi(title=app.title, version=app.version, description=app.description, routes=routes)
    bodies: list[type[BaseModel]] = [
        route.endpoint.body_type for route in routes if isinstance(route.endpoint, JsonEndpoint)
    ]
    bodies.append(ErrorReply)
    references, schemas = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(bodies)],
        ref_template=_SCHEMAS + "{model}",
    )
    document["components"] = {"schemas": schemas["$defs"]}
    failure = {"description": "An error", "content": _json(references[ErrorReply, "validation"])}
    for route in routes:
        for method in methods_of(route):
            operation = document["paths"][route.path_format][method.lower()]
            operation["tags"] = [_tag(route.path)]
            operation.pop("description", None)  # A docstring, which is for those who read the code.
            operation["responses"] = {"200": operation["responses"]["200"], "default": failure}
            if route.path.endswith("/health"):
                operation["responses"]["503"] = {"description": "The same body, while a model is not ready"}
            if isinstance(route.endpoint, JsonEndpoint):
                _describe_body(operation, route, references[route.endpoint.body_type, "validation"])
    return document


def _describe_body(operation: Json, route: APIRoute, schema: Json) -> None:
    operation["parameters"] = [_path_parameter(name) for name in route.param_convertors]
    operation["requestBody"] = {"required": True, "content": _json(schema, _EXAMPLES.get(route.path_format))}
    if route.path in _STREAMING:
        operation["responses"]["200"]["content"]["text/event-stream"] = {}


def methods_of(route: APIRoute) -> list[str]:
    """Those that the document lists."""
    return sorted(route.methods or ()) if route.include_in_schema else []


def _json(schema: Json, example: Json | None = None) -> Json:
    return {"application/json": {"schema": schema} | ({"example": example} if example else {})}


def _path_parameter(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}


def _tag(path: str) -> str:
    return "Internal" if path.startswith("/v1/internal/") else "API" if path.startswith("/v1/") else "Operations"
