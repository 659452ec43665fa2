"""The pictures of a review: judged, put in blocks of like ones, and in order of doubt."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from turing_jax.calibration.drift import plain_reason
from turing_jax.calibration.thresholds import Thresholds
from turing_jax.calibration.verdict import MAP, PRODUCT
from turing_jax.data.cache import stamp
from turing_jax.data.discovery.manifest import Entry, files_in
from turing_jax.data.discovery.reviews import SAMPLE_FOLDER, key_of
from turing_jax.data.discovery.tables import table_rows
from turing_jax.data.images.decode import FileBytes, file_and_frame, file_of, open_file
from turing_jax.data.readers import Pictures
from turing_jax.deploy.model import Model
from turing_jax.deploy.prediction import verdicts_of
from turing_jax.errors import TuringError, counted, some, warn
from turing_jax.experiment.run_folder import RunFolder
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.scorer import NEAREST
from turing_jax.posthoc.neighbours import unit
from turing_jax.report.verdicts import columns_of, rows_of
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.spreadsheets import as_typed
from turing_jax.runtime.storage import local_path, read_json, sha256

NO_BLOCK = -1
_FEWEST, _MOST_CLUSTERED, _AT_ONCE = 3, 2000, 1024
_SAME_WAY = 0.85  # between unit vectors: 50 degrees

_JUDGED_AT_ONCE, _GUESSES = 32, 3
_ODD = {"outlier": "unlike all others", "two labels": "also there under another label"}


def _closest(x: np.ndarray, others: np.ndarray) -> np.ndarray:
    pieces = np.split(x, range(_AT_ONCE, len(x), _AT_ONCE))
    return np.concatenate([(piece @ others.T).max(1) for piece in pieces])


def with_their_like(x: np.ndarray, flagged: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The flagged, and those that lie nearer to one of them than to any training sample.

    A new class that resembles a known one is flagged only in part. All vectors have length 1.
    """
    if not (flagged.any() and len(known)):
        return flagged
    return flagged | (_closest(x, x[flagged]) > _closest(x, known))


def blocks_of(x: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """A number for each row, by its direction from the training samples' `centre`.

    Ward's clusters are pure but small, so those whose middles point the same way are then joined.
    """
    from sklearn.cluster import AgglomerativeClustering

    if len(x) < _FEWEST:
        return np.full(len(x), NO_BLOCK)
    x, chosen = unit(x - centre), slice(None, None, -(-len(x) // _MOST_CLUSTERED))
    count = max(2, round((len(x[chosen]) / 2) ** 0.5))
    own = AgglomerativeClustering(count).fit_predict(x[chosen])
    middles = unit(np.array([x[chosen][own == cluster].mean(0) for cluster in range(count)]))
    clusters = (x @ middles.T).argmax(1)
    clusters[chosen] = own
    joining = AgglomerativeClustering(None, linkage="complete", distance_threshold=_SAME_WAY)
    blocks = joining.fit_predict(middles)[clusters]
    return np.where(np.bincount(blocks)[blocks] < _FEWEST, NO_BLOCK, blocks)


class Doubt(NamedTuple):
    label: str
    prediction: str  # had it not been trained on; "" if there is another reason
    reason: str


def run_of(model: Model) -> RunFolder | None:
    """None for a copy of `model/`, and for one that its run has since replaced."""
    if not (model.home and (run := RunFolder(model.home.parent)).names.is_file()):
        return None
    return run if read_json(run.names).get("model") == model.id else None


def training_root(model: Model) -> Path | None:
    """Where the names start. If the pictures have moved, the source as it was named is tried."""
    if not (run := run_of(model)):
        return None
    source = local_path(run.stored()["data"]["name"])
    places = read_json(run.names).get("root"), source.parent if source.is_file() else source
    return next((Path(each) for each in places if each and Path(each).is_dir()), None)


def doubtful_labels(model: Model) -> dict[str, Doubt]:
    """By their files, the most doubtful first."""
    run, root = run_of(model), training_root(model)
    if not (run and root):
        raise TuringError(
            "give the pictures to review. Without them, --model must be a run's own folder, whose "
            "training pictures are where they were"
        )
    table = [cells for _, cells in table_rows(run.doubtful, ",")] if run.doubtful.is_file() else []
    rows = [dict(zip(table[0], map(as_typed, cells), strict=False)) for cells in table[1:]]
    if not rows:
        raise TuringError(f"{run.path} doubts none of its labels; give the pictures to review")
    return {str(root / row["path"]): Doubt(*map(row.__getitem__, Doubt._fields)) for row in rows}


class ReviewItem(NamedTuple):
    path: str  # with its frame, if the file has several
    checksum: str
    stamp: str  # of its file, when it was judged
    row: dict[str, Any]  # of `predict`
    embedding: np.ndarray
    nearest: list[int]  # among the model's training names
    grid: np.ndarray | None  # its map, patch by patch
    threshold: float  # on that map
    seen: bool  # whether the model was fitted on it
    doubt: Doubt | None

    @property
    def key(self) -> str:
        return key_of(self.checksum, self.path)

    def as_judged(self) -> FileBytes:
        """Whatever has taken the file's place since is not shown."""
        path, frame = file_and_frame(self.path)
        try:
            with open_file(path) as file:
                content = file.read()
        except (OSError, ValueError) as error:
            raise TuringError(f"{path} is gone") from error
        if hashlib.sha256(content).hexdigest() != self.checksum:
            raise TuringError(f"{path} has changed since it was judged; reload the page")
        return FileBytes(content, path, frame)


def stamp_of(path: str) -> str:
    """Empty for a file that is gone."""
    with contextlib.suppress(OSError):
        return stamp(path)
    return ""


class ReviewQueue:
    def __init__(
        self, model: Model, paths: list[str], limits: Thresholds, doubts: dict[str, Doubt]
    ) -> None:
        """With `doubts`, the pictures are training pictures, and keep their order."""
        if not isinstance(reader := model.description.reader, Pictures):
            raise TuringError("this model takes embeddings, and so has no pictures to review")
        self.model, self.reader, self.root = model, reader, training_root(model)
        self.paths, self.limits, self.doubts = paths, limits, doubts
        run, detectors = run_of(model), model.scorer.detectors
        self._labels = read_json(run.names).get("labels", []) if run else []
        self._known = np.asarray(detectors.knn["bank"] if detectors.remembers else [])  # type: ignore[attr-defined]
        self._by_path: dict[str, ReviewItem] = {}
        self._files: dict[str, str] | None = None
        self.refresh()
        if not self.items:
            raise TuringError(f"there is no picture to review: {some(self.faults, 1)}")
        if self.faults:
            files = counted(len(self.faults), "file[s] [is|are]")
            warn(f"{files} left out: {some(self.faults, 3)}")

    def refresh(self) -> None:
        """Judge the files that are new or have changed, and drop those that are gone."""
        if (files := {path: stamp_of(path) for path in files_in(self.paths)}) == self._files:
            return
        inputs, self.faults = list(self.reader.inputs(self.paths)), list[str]()
        kept = {path: item for path, item in self._by_path.items() if item.stamp == stamp_of(path)}
        new = [each for each in inputs if each.name not in kept]
        kept |= {item.path: item for item in self._judged(new)}
        listed = [kept[each.name] for each in inputs if each.name in kept]
        items: dict[str, ReviewItem] = {}
        for item in listed:
            items.setdefault(item.key, item)
        folders = [local_path(path) for path in self.paths if local_path(path).is_dir()]
        homes = {f if f.resolve().name == SAMPLE_FOLDER else f / SAMPLE_FOLDER for f in folders}
        self.sample = {item.key for item in listed if Path(item.path).parent in homes}
        self._by_path, self.items, self._files = kept, items, files
        self.blocks: dict[str, int] = {}
        self.cards = list(map(self._described, self._in_order())) if items else []

    def _judged(self, inputs: list[Entry]) -> Iterator[ReviewItem]:
        """Embeddings go through the cache, so a second start is quick, and so is `--add`."""
        model, checksum = self.model, functools.cache(lambda file: sha256(Path(file)))
        if arrays := [each.name for each in inputs if isinstance(each.item, np.ndarray)]:
            raise TuringError(f"{arrays[0]} is a row of an array; a review takes picture files")
        encode = model.scorer.encoder.for_samples(model.batch_size, owner=Path.cwd())
        names = (*model.verdict_outputs(explain=True), "features")
        run = BatchedForward(model.scorer.of_encoded(), names, model.at_a_time, local_mesh())
        with tqdm(desc="judging", total=len(inputs), delay=2, mininterval=1) as bar:
            for chunk in self.reader.stream(inputs, _JUDGED_AT_ONCE):
                self.faults += filter(None, chunk.errors.tolist())
                samples = chunk.select(chunk.errors == "").replace(root=Path.cwd())
                found = run(encode(samples, "")) if samples else {}
                verdicts = verdicts_of(model, found, samples, self.limits)
                columns = columns_of(verdicts, model.class_names, True, _GUESSES)
                seen = np.isin(samples.hashes, model.seen.hashes)
                for at, row in enumerate(rows_of(columns, flat=False)):
                    yield ReviewItem(
                        row["path"],
                        checksum(file_of(row["path"])),
                        stamp_of(row["path"]),
                        row,
                        found["features"][at],
                        found["nearest"][at].tolist() if self.root and "nearest" in found else [],
                        found[MAP][at] if MAP in found else None,
                        self.limits.score_above[found[PRODUCT][at] if PRODUCT in found else 0],
                        bool(seen[at]),
                        self.doubts.get(row["path"]),
                    )
                bar.update(len(chunk))

    def _in_order(self) -> list[ReviewItem]:
        """The flagged by their score, and then the others by their confidence."""
        items = list(self.items.values())
        embeddings = unit(np.array([item.embedding for item in items]))
        centre = (self._known if len(self._known) else embeddings).mean(0)
        self._directions = unit(embeddings - centre)
        if self.doubts:
            return items
        grouped = np.array([item.row["flagged"] for item in items])
        if self.model.class_names[1:]:
            grouped = with_their_like(embeddings, grouped, self._known)
        numbers = blocks_of(embeddings[grouped], centre).tolist()
        for at, number in zip(np.flatnonzero(grouped), numbers, strict=True):
            if number != NO_BLOCK:
                self.blocks[items[at].key] = number

        def certainty(item: ReviewItem) -> tuple[bool, float, float]:
            confidence = 0 if item.row["flagged"] else item.row["confidence"] or 0
            return not item.row["flagged"], confidence, -(item.row["uncertainty"] or 0)

        return sorted(items, key=certainty)

    def most_like(self, keys: list[str]) -> list[str]:
        """All, from the most to the least like these."""
        likeness = self._directions @ self._directions[np.isin(list(self.items), keys)].sum(0)
        return np.array(list(self.items))[np.argsort(-likeness, kind="stable")].tolist()

    def _described(self, item: ReviewItem) -> dict[str, Any]:
        """For the page. Of a training picture, the model's own figures would flatter it."""
        row, names = item.row, self.model.nearest
        others = [at for at in item.nearest if f"{self.root}/{names[at]}" != item.path][:NEAREST]
        nearest = [
            {"number": at, "name": names[at], "label": self._labels[at] if self._labels else ""}
            for at in others
        ]
        about = {"key": item.key, "name": item.path, "nearest": nearest}
        if item.doubt:
            label, prediction, reason = item.doubt
            remark = f"looks like {prediction}" if prediction else _ODD.get(reason, reason)
            verdict = f"Labelled {label}, but {remark}"
            return about | {"label": label, "verdict": verdict, "guesses": []}
        ranks = range(1, 1 + min(_GUESSES, len(self.model.class_names)))
        guesses = [
            {"label": str(row[f"top{rank}"]), "probability": row[f"top{rank}_probability"]}
            for rank in (ranks if ranks[1:] else ())
        ]
        verdict = f"Flagged: {plain_reason(row['reason'])}"
        return about | {
            "label": str(row["prediction"]) or str(self.model.answers[0]),
            "flagged": row["flagged"],
            "verdict": f"{verdict if row['flagged'] else 'Not flagged'} (p = {row['p_value']:.2g})",
            "guesses": guesses,
            "block": self.blocks.get(item.key),
        }
