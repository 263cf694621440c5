"""The routes of a served worker."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from ..engines.remote.protocol import CANCEL_PATH
from ..errors import RecordError
from ..worker import Worker, queue_of
from .access import Access
from .bodies import Refusal, json_response
from .gate import Gate
from .metrics import Metrics
from .openai import OpenAIRoutes
from .run import RunRoute
from .submission import Desk


def build_app(worker: Worker, access: Access) -> FastAPI:
    metrics, fingerprint = Metrics(worker), worker.engine.fingerprint
    desk = Desk(worker, metrics)
    run, openai = RunRoute(desk, access), OpenAIRoutes(desk, access)

    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((Refusal, RecordError, HTTPException), _refuse))
    app.add_middleware(Gate, access=access, fingerprint=fingerprint, metrics=metrics)
    app.post("/v1/run")(run.run)
    app.post(CANCEL_PATH)(run.cancel)
    app.post("/v1/completions")(openai.completions)
    app.post("/v1/chat/completions")(openai.chat)
    app.post("/v1/embeddings")(openai.embeddings)
    app.get("/v1/models")(openai.models)

    @app.get("/health")
    async def health() -> Response:
        now = worker.health()
        concurrency: dict[str, Any] = {"mode": now.mode}
        if now.mode == "batched":
            most = queue_of(worker).settings.max_batch_requests
            concurrency |= {"max_requests": most, "calls": now.calls, "requests": now.requests}
        about = {"name": worker.name, "engine": type(worker.engine).__name__, "fingerprint": fingerprint}
        body = {"state": now.state, "error": now.error, **about, "concurrency": concurrency}
        return json_response(body, 503 if now.state == "broken" else 200)

    @app.get("/ready")
    async def ready() -> Response:
        is_ready = worker.health().state == "ready"
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type="text/plain; version=0.0.4")

    return app


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}: {http.method} {http.url.path}").response()
    return Refusal.of(error).response()
