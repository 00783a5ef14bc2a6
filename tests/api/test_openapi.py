"""The OpenAPI document, and errors on paths and methods that it does not list."""

import httpx
import pytest
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from jsonschema import Draft202012Validator

from modules.api.errors import raise_coded
from modules.api.middleware import TrackingMiddleware
from modules.serving.metrics import Monitor
from tests.support.server import error_of

BODILESS = {"/v1/internal/stop-generation", "/v1/internal/lora/unload"}


@pytest.fixture(params=["page_server", "scripted_server"])
def server(request):
    """With the page and without."""
    return request.getfixturevalue(request.param)


def test_every_body_has_a_schema_and_every_example_works(scripted_server):
    document = scripted_server.http.get("/openapi.json").json()
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item and path not in BODILESS}
    assert {"/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/internal/model/load"} <= posts.keys()
    for path, operation in posts.items():
        content = operation["requestBody"]["content"]["application/json"]
        validator = Draft202012Validator(content["schema"] | {"components": document["components"]})
        assert not validator.is_valid({"model": 1, "model_name": 1, "lora_names": 1, "texts": 1}), path
        if example := content.get("example"):
            validator.validate(example)
            assert scripted_server.http.post(path, json=example).status_code == 200, path


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/v1/completions"),
        ("PROPFIND", "/v1/models"),
        ("GET", "/v1"),
        ("GET", "/v1/nothing"),
        ("GET", "/v1/a%0Ab"),
        ("DELETE", "/metrics"),
        ("PUT", "/openapi.json"),
        ("POST", "/docs/static/swagger-ui.css"),
        ("GET", "/docs/static/missing"),
        ("POST", "/embeddings"),
        ("POST", "/chat/completions"),
    ],
)
def test_an_unknown_route_or_method_has_a_code(server, method, path):
    response = server.http.request(method, path)
    assert error_of(response) == (404, "not_found")
    assert response.json()["error"]["request_id"] == response.headers["X-Request-ID"]


def test_the_page_serves_no_file_from_another_site(page_server, scripted_server):
    assert error_of(page_server.http.get(f"/gradio_api/file={scripted_server.url}/health")) == (403, "forbidden")


def test_ollama_s_apps_find_the_server(server, scripted_server):
    assert server.http.head("/").status_code == 200
    assert server.http.get("/api/version").json()["version"].count(".") == 2
    assert scripted_server.http.get("/").text == "Ollama is running"


def test_a_wrong_method_is_told_the_right_one(scripted_server):
    assert scripted_server.http.get("/v1/completions").json()["error"]["message"].endswith("Use POST.")


@pytest.mark.anyio
async def test_the_framework_s_validation_and_a_bug_have_codes():
    app = FastAPI(exception_handlers={RequestValidationError: raise_coded})
    app.add_middleware(TrackingMiddleware, monitor=Monitor(1))

    @app.get("/v1/inverse")
    async def inverse(number: int):
        return 1 / number

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
        refused = await client.get("/v1/inverse?number=x")
        assert (error_of(refused), refused.json()["error"]["param"]) == ((400, "invalid_parameter"), "number")
        assert error_of(await client.get("/v1/inverse?number=0")) == (500, "generation_failed")
