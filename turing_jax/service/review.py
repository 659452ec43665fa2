"""The routes of `turing review`."""

from importlib import resources
from typing import Any, Literal

from fastapi import FastAPI, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from turing_jax.data.classes import among, composed
from turing_jax.data.discovery import reviews
from turing_jax.errors import TuringError
from turing_jax.runtime.listening import Access
from turing_jax.runtime.process import printable
from turing_jax.service import views
from turing_jax.service.decision_log import DecisionLog
from turing_jax.service.guard import Guard, as_json, handle_refusals
from turing_jax.service.pile import Card, Pile

_MOST_BYTES, _LONGEST_LABEL = 20_000_000, 100
_FILES = {"": "text/html", "review.js": "text/javascript", "review.css": "text/css"}
_HEADERS = (
    ("content-security-policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
)


class Decision(BaseModel):
    decision: Literal["confirm", "relabel", "discard"]
    label: str = ""


class Review:
    def __init__(self, pile: Pile, log: DecisionLog) -> None:
        self.pile, self.log = pile, log
        self.own = list(map(str, pile.model.answers))

    def card(self, key: str) -> Card:
        if key not in self.pile.cards:
            raise HTTPException(404, "no such picture is under review; reload the page")
        return self.pile.cards[key]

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

        def row(card: Card, given: Decision) -> reviews.Row:
            label = "" if given.decision == reviews.DISCARD else labels[given.label]
            cells = self.log.path_for(card.path), label, given.decision, card.checksum
            return dict(zip(reviews.COLUMNS, cells, strict=True))

        changes = {key: row(self.card(key), each) if each else None for key, each in given.items()}
        try:
            self.log.change(changes)
        except OSError as error:
            cause = error.strerror or error
            raise HTTPException(507, f"cannot write {self.log.table}: {cause}") from error


def create_app(pile: Pile, log: DecisionLog, access: Access) -> FastAPI:
    app, review = FastAPI(openapi_url=None), Review(pile, log)
    app.add_middleware(Guard, access, _MOST_BYTES, for_browsers=True, headers=_HEADERS)
    handle_refusals(app, {TuringError: 422})
    cards = [pile.described(pile.cards[key]) for key in pile.order]
    about = {"model": pile.model.id, "output": str(log.table), "maps": pile.model.has_maps}

    @app.get("/api/pile")
    def everything() -> Response:
        decided = review.decided(log.rows().keys() & pile.cards.keys())
        return as_json(about | decided | {"cards": cards, "unreadable": len(pile.faults)})

    @app.post("/api/decisions")
    def decide(changes: dict[str, Decision | None]) -> Response:
        review.decide(changes)
        return as_json(review.decided(changes))

    @app.post("/api/like")
    def most_like(keys: list[str]) -> Response:
        return as_json(pile.most_like([review.card(key).key for key in keys]))

    @app.get("/pictures/{view}/{key}")
    def picture(view: Literal["small", "large", "map"], key: str) -> Response:
        return views.VIEWS[view](pile, review.card(key))

    @app.get("/training/{number}")
    def training_picture(number: int) -> Response:
        return views.of_training(pile, number)

    @app.get("/{name:path}")
    def page(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404, "there is no such page")
        file = resources.files(__package__) / "page" / (name or "review.html")
        return Response(file.read_bytes(), media_type=_FILES[name])

    return app
