"""The routes of `turing review`, and its pictures, each decoded as the model does."""

from importlib import resources
from typing import Literal

from fastapi import FastAPI, Response
from PIL import Image
from starlette.exceptions import HTTPException

from turing_jax.data.images.preprocess import picture_of
from turing_jax.errors import TuringError
from turing_jax.heads import defect_maps
from turing_jax.http import AT_FULL_SIZE, Guard, as_json, handle_refusals
from turing_jax.report.pictures import overlaid, thumbnail
from turing_jax.review.decisions import Deciding, Page, Renaming, Review, Stale
from turing_jax.review.queue import ReviewItem, ReviewQueue
from turing_jax.runtime.listening import Access

_SMALL, _LARGE = 256, 1024

_MOST_BYTES = 20_000_000
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_HEADERS = (
    ("content-security-policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
)


def _sent(picture: Image.Image, side: int) -> Response:
    content, kind = thumbnail(picture, side, quality=90)
    # A large view is always asked for, so that a file that is gone, or another model's map, shows.
    caching = "private, max-age=3600" if side == _SMALL else "no-store"
    return Response(content, 200, {"cache-control": caching}, f"image/{kind}")


def small(queue: ReviewQueue, item: ReviewItem) -> Response:
    return _sent(picture_of(queue.reader(item.as_judged())), _SMALL)


def _shrunk(queue: ReviewQueue, item: ReviewItem) -> Image.Image:
    with AT_FULL_SIZE:
        picture = queue.reader.whole(item.as_judged())
        picture.thumbnail((_LARGE, _LARGE))
    return picture


def large(queue: ReviewQueue, item: ReviewItem) -> Response:
    picture = _shrunk(queue, item)
    return _sent(picture.convert("L") if queue.reader.shape[2] == 1 else picture, _LARGE)


def mapped(queue: ReviewQueue, item: ReviewItem) -> Response:
    if item.grid is None:
        raise TuringError("this model has no maps")
    picture = _shrunk(queue, item)
    heat = defect_maps.enlarged(item.grid, (picture.height, picture.width), queue.reader)
    mask = defect_maps.marked(heat, item.row["flagged"], item.threshold)
    return _sent(overlaid(picture, heat, defect_maps.boxes(mask, heat)), _LARGE)


def of_training(queue: ReviewQueue, number: int) -> Response:
    if not (queue.root and 0 <= number < len(queue.model.nearest)):
        raise TuringError("there is no such training picture")
    return _sent(picture_of(queue.reader(queue.root / queue.model.nearest[number])), _SMALL)


VIEWS = {"small": small, "large": large, "map": mapped}


def create_app(review: Review, access: Access) -> FastAPI:
    app, queue = FastAPI(openapi_url=None, redirect_slashes=False), review.queue
    app.add_middleware(Guard, access, _MOST_BYTES, for_browsers=True, headers=_HEADERS)
    handle_refusals(app, {TuringError: 422, Stale: 409, OSError: 507})

    @app.post("/api/queue")
    def everything(page: Page) -> Response:
        return as_json(review.everything(page))

    @app.post("/api/news")
    def news(page: Page) -> Response:
        return as_json(review.news(page))

    @app.post("/api/decisions")
    def decide(page: Deciding) -> Response:
        return as_json(review.decide(page))

    @app.post("/api/undo")
    def undo(page: Page) -> Response:
        return as_json(review.undo(page))

    @app.post("/api/rename")
    def rename(page: Renaming) -> Response:
        return as_json(review.rename(page))

    @app.post("/api/like")
    def most_like(keys: list[str]) -> Response:
        return as_json(queue.most_like([review.item(key).key for key in keys]))

    @app.get("/pictures/{view}/{key}")
    def picture(view: Literal["small", "large", "map"], key: str) -> Response:
        return VIEWS[view](queue, review.item(key))

    @app.get("/training/{number}")
    def training_picture(number: int) -> Response:
        return of_training(queue, number)

    files = {file.name: file for file in (resources.files(__package__) / "page").iterdir()}

    @app.get("/{name:path}")
    def page_file(name: str) -> Response:
        if not (file := files.get(name or "review.html")):
            raise HTTPException(404, "there is no such page")
        return Response(file.read_bytes(), media_type=_TYPES[file.name.rpartition(".")[2]])

    return app
