"""GET /metrics."""

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import PlainTextResponse, Response

from modules.api.services import Services


def metrics_routes(services: Services) -> APIRouter:
    async def metrics() -> Response:
        return Response(await services.monitor.metrics.render(services.host.statuses()), media_type=CONTENT_TYPE_LATEST)

    router = APIRouter()
    router.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)(metrics)
    return router
