"""The routes of `turing review`, and its pictures, each decoded as the model does."""

import hashlib
from importlib import resources
from typing import Any, Literal

from fastapi import FastAPI, Response
from PIL import Image
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from turing_jax.data.classes import among, composed
from turing_jax.data.discovery import reviews
from turing_jax.data.images.decode import FileBytes, file_and_frame, open_file
from turing_jax.data.images.preprocess import picture_of
from turing_jax.errors import TuringError
from turing_jax.heads import defect_maps
from turing_jax.http import AT_FULL_SIZE, Guard, as_json, handle_refusals
from turing_jax.report.pictures import overlaid, thumbnail
from turing_jax.review.decision_log import DecisionLog
from turing_jax.review.queue import ReviewItem, ReviewQueue
from turing_jax.runtime.listening import Access
from turing_jax.runtime.process import printable

_SMALL, _LARGE = 256, 1024

_MOST_BYTES, _LONGEST_LABEL = 20_000_000, 100
_FILES = {"": "text/html", "review.js": "text/javascript", "review.css": "text/css"}
_HEADERS = (
    ("content-security-policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
)


def _sent(picture: Image.Image, side: int) -> Response:
    content, kind = thumbnail(picture, side, quality=90)
    return Response(content, 200, {"cache-control": "private, max-age=3600"}, f"image/{kind}")


def _as_judged(item: ReviewItem) -> FileBytes:
    """Whatever has taken the file's place since is not shown."""
    path, frame = file_and_frame(item.path)
    try:
        with open_file(path) as file:
            content = file.read()
    except (OSError, ValueError) as error:
        raise TuringError(f"{path} is gone") from error
    if hashlib.sha256(content).hexdigest() != item.checksum:
        raise TuringError(f"{path} has changed since it was judged")
    return FileBytes(content, path, frame)


def small(queue: ReviewQueue, item: ReviewItem) -> Response:
    return _sent(picture_of(queue.reader(_as_judged(item))), _SMALL)


def _shrunk(queue: ReviewQueue, item: ReviewItem) -> Image.Image:
    with AT_FULL_SIZE:
        picture = queue.reader.whole(_as_judged(item))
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


class Decision(BaseModel):
    decision: Literal["confirm", "relabel", "discard"]
    label: str = ""


class Review:
    def __init__(self, queue: ReviewQueue, log: DecisionLog) -> None:
        self.queue, self.log = queue, log
        self.own = list(map(str, queue.model.answers))

    def item(self, key: str) -> ReviewItem:
        if key not in self.queue.items:
            raise HTTPException(404, "no such picture is under review; reload the page")
        return self.queue.items[key]

    def classes(self) -> list[str]:
        """The model's, and then those that were made here."""
        labels = (row["label"] for row in self.log.rows().values() if row["label"])
        return list(dict.fromkeys([*self.own, *labels]))

    def _spelt(self, label: str) -> str:
        label, classes = composed(label.strip()), self.classes()
        if known := among([label], classes).get(label):
            return known
        if not 0 < len(label) <= _LONGEST_LABEL or printable(label) != label:
            raise TuringError(f"a class's name must be 1 to {_LONGEST_LABEL} printable characters")
        return label

    def decided(self, keys: Any) -> dict[str, Any]:
        rows = self.log.rows()
        found = {key: rows.get(key) for key in keys}
        plain = {
            k: r and {"decision": r["decision"], "label": r["label"]} for k, r in found.items()
        }
        return {"decisions": plain, "classes": self.classes()}

    def decide(self, given: dict[str, Decision | None]) -> None:
        kept = [each for each in given.values() if each and each.decision != reviews.DISCARD]
        labels = {label: self._spelt(label) for label in {each.label for each in kept}}

        def row(item: ReviewItem, given: Decision) -> reviews.Row:
            label = "" if given.decision == reviews.DISCARD else labels[given.label]
            cells = self.log.path_for(item.path), label, given.decision, item.checksum
            return dict(zip(reviews.COLUMNS, cells, strict=True))

        changes = {key: row(self.item(key), each) if each else None for key, each in given.items()}
        try:
            self.log.change(changes)
        except OSError as error:
            cause = error.strerror or error
            raise HTTPException(507, f"cannot write {self.log.table}: {cause}") from error


def create_app(queue: ReviewQueue, log: DecisionLog, access: Access) -> FastAPI:
    app, review = FastAPI(openapi_url=None, redirect_slashes=False), Review(queue, log)
    app.add_middleware(Guard, access, _MOST_BYTES, for_browsers=True, headers=_HEADERS)
    handle_refusals(app, {TuringError: 422})
    items = [queue.described(queue.items[key]) for key in queue.order]
    about = {"model": queue.model.id, "output": str(log.table), "maps": queue.model.has_maps}

    @app.get("/api/queue")
    def everything() -> Response:
        decided = review.decided(log.rows().keys() & queue.items.keys())
        return as_json(about | decided | {"cards": items, "unreadable": len(queue.faults)})

    @app.post("/api/decisions")
    def decide(changes: dict[str, Decision | None]) -> Response:
        review.decide(changes)
        return as_json(review.decided(changes))

    @app.post("/api/like")
    def most_like(keys: list[str]) -> Response:
        return as_json(queue.most_like([review.item(key).key for key in keys]))

    @app.get("/pictures/{view}/{key}")
    def picture(view: Literal["small", "large", "map"], key: str) -> Response:
        return VIEWS[view](queue, review.item(key))

    @app.get("/training/{number}")
    def training_picture(number: int) -> Response:
        return of_training(queue, number)

    @app.get("/{name:path}")
    def page(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404, "there is no such page")
        file = resources.files(__package__) / "page" / (name or "review.html")
        return Response(file.read_bytes(), media_type=_FILES[name])

    return app
