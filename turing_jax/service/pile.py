"""The pictures of a review: judged, put in blocks, and in order of doubt."""

import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from turing_jax.calibration.verdict import MAP, thresholds
from turing_jax.data.discovery.manifest import Entry
from turing_jax.data.discovery.reviews import key_of
from turing_jax.data.images.decode import file_of
from turing_jax.data.readers import Pictures
from turing_jax.deploy.model import Model
from turing_jax.deploy.prediction import verdicts_of
from turing_jax.errors import TuringError, some
from turing_jax.heads.forward import Pass
from turing_jax.heads.scorer import NEAREST
from turing_jax.posthoc import blocks
from turing_jax.posthoc.neighbours import unit
from turing_jax.report.verdicts import columns_of, rows_of
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.storage import sha256
from turing_jax.service.training_files import Doubt, training_root

_AT_ONCE, _GUESSES = 32, 3


class Card(NamedTuple):
    path: str  # with its frame, if the file has several
    checksum: str
    row: dict[str, Any]  # of `predict`
    embedding: np.ndarray
    nearest: list[int]  # among the model's training names
    grid: np.ndarray | None  # its map, patch by patch
    doubt: Doubt | None = None

    @property
    def key(self) -> str:
        return key_of(self.checksum, self.path)


class Pile:
    def __init__(
        self, model: Model, paths: list[str], rate: float | None, doubts: dict[str, Doubt]
    ) -> None:
        """With `doubts`, the pictures are training pictures, and keep their order."""
        if not isinstance(reader := model.description.reader, Pictures):
            raise TuringError("this model takes embeddings, and so has no pictures to review")
        self.model, self.reader, self.root = model, reader, training_root(model)
        self.limits = thresholds(model.scorer.verdict, len(model.class_names), rate)
        self.faults = list[str]()
        self.cards: dict[str, Card] = {}
        for card in self._judged(list(reader.inputs(paths))):
            self.cards.setdefault(card.key, card._replace(doubt=doubts.get(card.path)))
        if not self.cards:
            raise TuringError(f"there is no picture to review: {some(self.faults, 1)}")
        if self.faults:
            listed = some(self.faults, 3)
            warnings.warn(f"{len(self.faults)} files are left out: {listed}", stacklevel=2)
        self.blocks: dict[str, int] = {}
        self._embeddings = unit(np.array([card.embedding for card in self.cards.values()]))
        detectors = model.scorer.detectors
        self._known = np.asarray(detectors.knn["bank"] if detectors.remembers else [])  # type: ignore[attr-defined]
        self._centre = (self._known if len(self._known) else self._embeddings).mean(0)
        self.order = list(self.cards) if doubts else self._by_doubt()

    def _judged(self, inputs: list[Entry]) -> Iterator[Card]:
        """Embeddings go through the cache, so a second start is quick, and so is `--add`."""
        model, checksum = self.model, functools.cache(lambda file: sha256(Path(file)))
        if arrays := [each.name for each in inputs if isinstance(each.item, np.ndarray)]:
            raise TuringError(f"{arrays[0]} is a row of an array; a review takes picture files")
        encode = model.scorer.encoder.for_samples(model.batch_size, owner=Path.cwd())
        names = (*model.verdict_outputs(explain=True), "features")
        run = Pass(model.scorer.of_encoded(), names, model.at_a_time, local_mesh())
        with tqdm(desc="judging", total=len(inputs), delay=2, mininterval=1) as bar:
            for chunk in self.reader.stream(inputs, _AT_ONCE):
                self.faults += filter(None, chunk.errors.tolist())
                samples = chunk.select(chunk.errors == "").but(root=Path.cwd())
                found = run(encode(samples, "")) if samples else {}
                verdicts = verdicts_of(model, found, samples, self.limits)
                columns = columns_of(verdicts, model.class_names, True, _GUESSES)
                for at, row in enumerate(rows_of(columns, flat=False)):
                    yield Card(
                        row["path"],
                        checksum(file_of(row["path"])),
                        row,
                        found["features"][at],
                        found["nearest"][at].tolist() if self.root and "nearest" in found else [],
                        found[MAP][at] if MAP in found else None,
                    )
                bar.update(len(chunk))

    def _by_doubt(self) -> list[str]:
        """The flagged by their score, and then the others by their confidence."""
        keys, rows = list(self.cards), [card.row for card in self.cards.values()]
        grouped = np.array([row["flagged"] for row in rows])
        if self.model.class_names[1:]:
            grouped = blocks.with_their_like(self._embeddings, grouped, self._known)
        numbers = blocks.blocks_of(self._embeddings[grouped], self._centre).tolist()
        for at, number in zip(np.flatnonzero(grouped), numbers, strict=True):
            if number != blocks.NO_BLOCK:
                self.blocks[keys[at]] = number

        def certainty(key: str) -> tuple[bool, float, float]:
            row = self.cards[key].row
            confidence = 0 if row["flagged"] else row["confidence"] or 0
            return not row["flagged"], confidence, -(row["uncertainty"] or 0)

        return sorted(keys, key=certainty)

    def most_like(self, keys: list[str]) -> list[str]:
        """All, from the most to the least like these."""
        directions = unit(self._embeddings - self._centre)
        likeness = directions @ directions[np.isin(list(self.cards), keys)].sum(0)
        return np.array(list(self.cards))[np.argsort(-likeness, kind="stable")].tolist()

    def described(self, card: Card) -> dict[str, Any]:
        """For the page. Of a training picture, the model's own figures would flatter it."""
        row, names = card.row, self.model.nearest
        others = (at for at in card.nearest if str(self.root / names[at]) != card.path)  # type: ignore[operator]
        nearest = [{"number": at, "name": names[at]} for at in others][:NEAREST]
        about = {"key": card.key, "name": card.path, "nearest": nearest}
        if card.doubt:
            label, prediction, reason = card.doubt
            remark = f"looks like {prediction}" if prediction else f"set aside: {reason}"
            return about | {"label": label, "remark": remark, "guesses": []}
        ranks = range(1, 1 + min(_GUESSES, len(self.model.class_names)))
        guesses = [
            {"label": str(row[f"top{rank}"]), "probability": row[f"top{rank}_probability"]}
            for rank in (ranks if ranks[1:] else ())
        ]
        verdict = {name: row[name] for name in ("flagged", "p_value", "reason")}
        label = str(row["prediction"]) or str(self.model.answers[0])
        return (
            about
            | verdict
            | {"label": label, "guesses": guesses, "block": self.blocks.get(card.key)}
        )
