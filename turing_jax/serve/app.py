"""The routes of `turing serve`."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator
from importlib import metadata
from typing import Annotated, Any

import prometheus_client as prometheus
from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from turing_jax.data.images.decode import FileBytes
from turing_jax.errors import TuringError
from turing_jax.http import HUNG_UP, Guard, as_json, handle_refusals
from turing_jax.serve.answers import MOST_IMAGES, Options, Unavailable
from turing_jax.serve.service import Service

_TITLE, _LONGEST_NAME = "turing serve", 1000
WORKING_CALL = "send one as `curl --data-binary @one.png URL`, or several with `-F files=@one.png`"
_OPEN_PATHS = ("/health", "/ready", "/docs", "/openapi.json")
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"files": {"type": "array", "items": _FILE}}}
_BODIES = {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _FILE}}
_ROW = {"path": "one.png", "prediction": "cat", "confidence": 0.98, "uncertainty": -0.4}
_ROW |= {"p_value": 0.63, "flagged": False, "error": ""}
_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "A row for each image. One that cannot be read has its `error`.",
        "content": {"application/json": {"example": {"model": "3f9c", "results": [_ROW]}}},
    },
    413: {"description": "The request is past a limit."},
    422: {"description": "No image could be read, or a flag is wrong. `detail` says why."},
    503: {"description": "The queue is full, or the model is not ready. Try again."},
}


async def _watch(request: Request, gone: threading.Event) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    gone.set()


async def _predicted(service: Service, request: Request, options: Options) -> Response:
    if not (files := await files_in(request)):
        raise HTTPException(400, f"the form holds no file; {WORKING_CALL}")
    watcher = asyncio.create_task(_watch(request, gone := threading.Event()))
    try:
        work = service.threads.submit(service.answer, files, options, gone)
        answer = await asyncio.wrap_future(work)
    except Unavailable:
        if gone.is_set():
            return Response(status_code=HUNG_UP)
        raise
    finally:
        watcher.cancel()
    errors = [row["error"] for row in answer["results"]]
    if all(errors):
        cause = errors[0] if errors else "there are no images"
        return as_json({"detail": f"{cause}; {WORKING_CALL}"} | answer, 422)
    return as_json(answer)


def create_app(service: Service) -> FastAPI:
    """The app answers at once. It is ready when `service.start()` has finished."""
    settings = service.settings

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    version = metadata.version("turing-jax")
    # No address is absolute, so that a proxy can put it all under any path.
    relative: Any = {"docs_url": None, "servers": [{"url": "."}], "redirect_slashes": False}
    app = FastAPI(title=_TITLE, version=version, lifespan=lifespan, redoc_url=None, **relative)
    advice = "; --max-body-mb raises it"
    app.add_middleware(Guard, settings.access, settings.most_bytes, advice, _OPEN_PATHS)
    app.add_middleware(service.monitor.around)
    handle_refusals(app, {TuringError: 422, Unavailable: 503, MemoryError: 503})
    # The guard checks the token. This only tells /docs of it.
    secured = [Depends(HTTPBearer(auto_error=False))] if settings.access.token else []

    @app.post(
        "/predict",
        dependencies=secured,
        responses=_ANSWERS,
        openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
    )
    async def predict(request: Request, options: Annotated[Options, Query()]) -> Response:
        """Judge one picture as the body, or several as a form's files."""
        service.ready()
        if service.under_way >= settings.queue:
            raise Unavailable(f"the queue is full, at --queue={settings.queue}")
        service.under_way += 1
        try:
            return await _predicted(service, request, options)
        finally:
            service.under_way -= 1

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title=_TITLE)

    @app.get("/health")
    async def health() -> Response:
        """503 once the model has failed, and the server must be restarted."""
        if service.batcher.stopped:
            raise Unavailable(service.batcher.stopped)
        return as_json({"status": "healthy"})

    @app.get("/ready")
    async def ready() -> Response:
        """503 until the model is compiled."""
        service.ready()
        return as_json({"status": "ready"})

    @app.get("/model", dependencies=secured)
    async def model() -> Response:
        """The id, the classes and the rates of the model in service."""
        return as_json(service.ready().facts())

    @app.get("/metrics", dependencies=secured)
    async def metrics() -> Response:
        """For Prometheus."""
        text = prometheus.generate_latest(service.monitor.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


class _FormInMemory(MultiPartParser):
    spool_max_size = max_part_size = 2**62  # no picture touches the disk; the guard bounds the body


async def files_in(request: Request) -> list[FileBytes]:
    """A body that is no form is one file, whatever type it claims."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [FileBytes(await request.body())]
    try:
        form = await _FormInMemory(request.headers, request.stream(), max_files=MOST_IMAGES).parse()
    except MultiPartException as error:
        raise HTTPException(400, f"{error.message.rstrip('.')}; {WORKING_CALL}") from error
    files = []
    for field, part in form.multi_items():
        if isinstance(part, str):
            raise HTTPException(
                400, f"the field {field[:80]!r} is no file. Flags go in the query; {WORKING_CALL}"
            )
        files.append(FileBytes(await part.read(), (part.filename or "")[-_LONGEST_NAME:]))
        await part.close()
    return files
