"""What the pages of a review may do to its decisions, and what they are told in return."""

import os
import secrets
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from turing_jax.data.classes import among, composed
from turing_jax.data.discovery import reviews
from turing_jax.data.discovery.decision_log import DecisionLog
from turing_jax.data.discovery.reviews import RECHECKED, WITHOUT_A_CLASS, Row, decision_of
from turing_jax.data.images.decode import file_and_frame
from turing_jax.errors import TuringError, some
from turing_jax.review.queue import ReviewItem, ReviewQueue, stamp_of
from turing_jax.review.sample import what_is_known
from turing_jax.runtime.process import printable

_LONGEST_LABEL = 100


class Decision(BaseModel):
    decision: Literal["confirm", "relabel", "other", "discard"]
    label: str = ""


class Page(BaseModel):
    author: str = Field(min_length=1, max_length=100)  # the same after a reload
    version: int = 0  # of the decisions that it has


class Deciding(Page):
    changes: dict[str, Decision | None]
    seen: dict[str, Decision | None] = {}  # what the page showed for each; by default, none


class Renaming(Page):
    old: str
    new: str


class Stale(Exception):
    """Someone else has decided meanwhile."""


def _checked(label: str) -> str:
    label = composed(label.strip())
    if not 0 < len(label) <= _LONGEST_LABEL or printable(label) != label:
        raise TuringError(f"a class's name must be 1 to {_LONGEST_LABEL} printable characters")
    return label


def _words(decision: tuple[str, str] | None) -> str:
    if decision is None:
        return "undecided"
    return decision[1] or {"other": "none of these", "discard": "discarded"}[decision[0]]


class Review:
    def __init__(self, queue: ReviewQueue, log: DecisionLog, error_rate: float | None) -> None:
        self.queue, self.log, self.error_rate = queue, log, error_rate
        self.own, self.started = list(map(str, queue.model.answers)), secrets.token_hex(4)
        with log.current():
            log.order_the_sample(queue.sample)

    def item(self, key: str) -> ReviewItem:
        if key not in self.queue.items:
            raise TuringError("no such picture is under review; reload the page")
        return self.queue.items[key]

    def _slots(self) -> list[str]:
        """The classes by their number keys, which stay from round to round. "" is a free one."""
        used = dict.fromkeys([*self.own, *(row["label"] for row in self.log.rows.values())])
        slots = [name * (name in used) for name in self.log.listed("classes")]
        for name in filter(None, used):
            if name not in slots:
                at = [*slots, ""].index("")
                slots[at : at + 1] = [name]
        self.log.put_list("classes", slots)
        return slots

    def _shown(self, key: str) -> tuple[str, str] | None:
        """A reviewed label that the model now doubts is open again, until it is rechecked."""
        row, item = self.log.rows.get(key), self.queue.items[key]
        if row and item.doubt and row["label"] == item.doubt.label and RECHECKED not in row:
            added = os.path.relpath(item.path, self.queue.root).startswith(os.pardir)
            return None if added else decision_of(row)
        return decision_of(row)

    def _news(self, page: Page, **more: Any) -> dict[str, Any]:
        log, items = self.log, self.queue.items
        changed = {key: self._shown(key) for key in log.changed_since(page.version) if key in items}
        last = log.last_action(page.author)
        did = sorted({_words(decision_of(row)) for _, row, _ in last})
        names = [Path((row or before or {})["path"]).name for _, row, before in last[:2]]
        what = f"{len(last):,} pictures" if names[1:] else "".join(names)
        late = "These were edited in an old copy of the table, so the later decisions hold: "
        return more | {
            "started": self.started,
            "version": log.version,
            "decisions": {k: d and {"decision": d[0], "label": d[1]} for k, d in changed.items()},
            "classes": self._slots(),
            "last": {"count": len(last), "text": what and f"{what} → {some(did)}"},
            "known": what_is_known(self.queue, log, self.error_rate),
            "conflicts": late + some(log.conflicts) if log.conflicts else "",
            "respelt": list(log.respelt.items()),
        }

    def news(self, page: Page) -> dict[str, Any]:
        with self.log.current():
            return self._news(page)

    def everything(self, page: Page) -> dict[str, Any]:
        queue = self.queue
        with self.log.current():
            queue.refresh()
            order = self.log.order_the_sample(queue.sample)
            return self._news(
                page,
                cards=queue.cards,
                sample=[key for key in order if key in queue.items],
                output=str(self.log.table),
                own=self.own,
                task=queue.model.task,
                maps=queue.model.has_maps,
                unreadable=queue.faults,
            )

    def _row(self, item: ReviewItem, given: Decision, spelt: dict[str, str]) -> Row:
        if given.decision != reviews.DISCARD and item.stamp != stamp_of(item.path):
            item.as_judged()  # refuses a file that is gone
        file, frame = file_and_frame(item.path)
        # From the table's folder, so that the two can move together.
        found = Path(file).parent.resolve() / Path(file).name
        path = Path(os.path.relpath(found, self.log.table.parent.resolve())).as_posix()
        label = "" if given.decision in WITHOUT_A_CLASS else spelt[given.label]
        cells = path if frame is None else f"{path}[{frame}]", label, given.decision, item.checksum
        row = dict(zip(reviews.COLUMNS, cells, strict=True))
        return row | {RECHECKED: "true"} if item.doubt else row

    def decide(self, page: Deciding) -> dict[str, Any]:
        """All or none."""
        given = [each for each in page.changes.values() if each]
        labels = {each.label for each in given if each.decision not in WITHOUT_A_CLASS}
        spelt = {label: _checked(label) for label in labels}
        with self.log.current():
            known = among(spelt.values(), [*filter(None, self._slots())])
            spelt = {label: known.get(name, name) for label, name in spelt.items()}
            rows, stale = {}, ""
            for key, each in page.changes.items():
                item, seen = self.item(key), page.seen.get(key)
                rows[key] = self._row(item, each, spelt) if each else None
                if self._shown(key) != decision_of(seen.model_dump() if seen else None):
                    stale = f"{Path(item.path).name} is now {_words(self._shown(key))}"
            if not stale:
                self.log.change(page.author, rows)
                return self._news(page)
        raise Stale(f"someone else was first: {stale}. Decide again to change that")

    def undo(self, page: Page) -> dict[str, Any]:
        with self.log.current():
            return self._news(page, restored=self.log.undo(page.author))

    def rename(self, page: Renaming) -> dict[str, Any]:
        """To its own name, that settles that the table's other spelling was not meant."""
        new = _checked(page.new)
        with self.log.current() as log:
            log.respelt.pop(page.old, None)
            if new not in (slots := self._slots()):
                log.put_list("classes", [new if name == page.old else name for name in slots])
            keys = [key for key, row in log.rows.items() if row["label"] == page.old]
            log.change(page.author, {key: {"label": new} for key in keys})
            return self._news(page)
