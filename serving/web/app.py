"""The FastAPI application: health and metrics routes, and the middleware around every request."""

import asyncio
import hmac
import logging
import time

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.web import kserve, openai
from serving.web.errors import STREAM_STATUS_KEY, HttpError, as_http_error
from serving.web.exchange import AsgiExchange
from serving.web.service import PredictorService
from submission.settings.serving import REVISION_HEADER

log = logging.getLogger(__name__)


def create_app(service: PredictorService, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    async def health(request: Request) -> JSONResponse:
        reason = service.engine_failure()
        return JSONResponse({"error": reason}, 503) if reason else JSONResponse({"status": "alive"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        text = f"{error.detail}. Predictions are at POST /v1/models/{service.config.name}:predict."
        return HttpError(error.status_code, text, error.headers).response(request.scope["path"])

    # KServe's clients ask for liveness at the root.
    app.add_route("/", health)
    app.add_route("/healthz", health)
    app.add_route("/metrics", metrics)
    kserve.add_routes(app, service)
    openai.add_routes(app, service)
    app.add_exception_handler(HTTPException, no_route)
    app.add_middleware(_RequestMiddleware, service=service, api_key=api_key)
    return app


class _RequestMiddleware:
    """Checks the API key, names the revision, turns errors into responses and records metrics for POST routes."""

    def __init__(self, app: ASGIApp, service: PredictorService, api_key: str | None) -> None:
        self._app, self._service, self._key = app, service, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, request = time.perf_counter(), Request(scope)
        headers = {REVISION_HEADER: self._service.config.revision}
        with AsgiExchange(scope, receive, send, headers, self._service.limiter.timeout_seconds) as exchange:
            try:
                self._authorize(request)
                await self._app(scope, exchange.receive, exchange.send)
            # uvicorn cancels the requests that outlast the drain timeout.
            except (Exception, asyncio.CancelledError) as error:
                if not exchange.status:
                    await as_http_error(error).response(scope["path"])(scope, exchange.receive, exchange.send)
        if scope["method"] == "POST":
            route, seconds = getattr(scope.get("endpoint"), "__name__", "other"), time.perf_counter() - started
            status = scope.get(STREAM_STATUS_KEY, exchange.status)
            self._service.metrics.count_request(route, status, seconds)
            log.info("%s %d in %.3f s", route, status, seconds)

    def _authorize(self, request: Request) -> None:
        if not self._key or request.method != "POST":
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode()):
            text = "This endpoint needs its API key, as the header `Authorization: Bearer KEY`."
            raise HttpError(401, text, {"WWW-Authenticate": "Bearer"})
