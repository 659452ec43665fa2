"""Whether the error rate holds on traffic with strays, before and after a review of its sample.

  python -m benchmarks.loops
  python -m benchmarks.loops --photos waste/ --loops 20

Each loop fits a model on known classes, and lets it meet traffic of which 30% are of other classes.
The true labels stand in for a reviewer. The model is fitted again with them, and judged on fresh
traffic. The embeddings are simulated, or else those of real photos, through the recipe `photos`.
"""

import contextlib
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from turing_jax.calibration import drift
from turing_jax.calibration.thresholds import thresholds
from turing_jax.calibration.verdict import SCORE
from turing_jax.config import load_config, override
from turing_jax.data.classes import NONE_OF_THESE
from turing_jax.data.dataset import load_dataset
from turing_jax.data.readers import Vectors
from turing_jax.data.samples import Images, Samples, Source
from turing_jax.errors import TuringError
from turing_jax.experiment.stages import WITHOUT_A_BACKBONE
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.scorer import Description, Scorer
from turing_jax.kinds import build_scorer
from turing_jax.metrics import detection
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import Parser, run_command, tune

RATE, STRAYS, LABELS = 0.05, 0.3, 300
_SETTINGS = WITHOUT_A_BACKBONE | {"data.name": "features", "posthoc.detectors": ""}
_READ = ("prediction", "doubt", "p_value", "evidence", SCORE + "fused")


class Rows(NamedTuple):
    x: np.ndarray
    labels: np.ndarray  # as text
    stray: np.ndarray

    def select(self, rows: Any) -> "Rows":
        return Rows(*(column[rows] for column in self))


Fitted = tuple[Scorer, np.ndarray]  # with its classes' names
Fit = Callable[..., Fitted]  # of rows, their labels, and further columns of `Samples`


def simulated(rng: np.random.Generator) -> list[Rows]:
    """Seven known classes and three others: the first source, the sample, and fresh traffic."""
    centres, sets = 0.56 * rng.normal(size=(10, 48)), []
    for count, share in ((400, 0), (LABELS, STRAYS), (4000, STRAYS)):
        stray = rng.random(count) < share
        labels = np.where(stray, rng.integers(7, 10, count), rng.integers(0, 7, count))
        x = (centres[labels] + rng.normal(size=(count, 48))).astype(np.float32)
        sets.append(Rows(x, labels.astype(str), stray))
    return sets


def fit_embeddings(x: np.ndarray, labels: np.ndarray, **marks: Any) -> Fitted:
    config = override(load_config("photos"), _SETTINGS)
    samples = Samples(Images(x), labels, **marks)
    dataset = load_dataset(config, Source({"train": samples}.get, reader=Vectors(x.shape[1:])))
    scorer = build_scorer(Description(config, dataset.class_names, dataset.reader))
    scorer.fit(dataset, config, scorer.encoder.for_samples(256))
    return scorer, np.array(dataset.class_names)


class Photos:
    """Four of six classes are known. Rows are numbers, which stand for the photos."""

    def __init__(self, folder: Path) -> None:
        from benchmarks.photos import Bench, joined

        self.bench = Bench(folder, load_config("photos"))
        self.all = joined([self.bench.train, self.bench.test])

    def draw(self, rng: np.random.Generator) -> list[Rows]:
        rows = rng.permutation(len(self.all.labels))
        labels = self.all.labels[rows]
        everything = Rows(rows, labels.astype(str), rng.permutation(6)[labels] >= 4)
        first, known = np.split(np.flatnonzero(~everything.stray), [200])
        strays = np.flatnonzero(everything.stray)[: round(len(known) * STRAYS / (1 - STRAYS))]
        traffic = rng.permutation(np.r_[known, strays])
        return list(map(everything.select, (first, *np.split(traffic, [LABELS]))))

    def fit(self, x: np.ndarray, labels: np.ndarray, **marks: Any) -> Fitted:
        dataset = self.bench.dataset(self.all.select(x)._replace(labels=labels), **marks)
        return self.bench.solve(dataset)[0], np.array(dataset.class_names)


def _judged(scorer: Scorer, embeddings: np.ndarray) -> dict[str, np.ndarray]:
    return BatchedForward(scorer, _READ, 1000, local_mesh(1))(Images(embeddings))


def _accepted(scorer: Scorer, found: dict[str, np.ndarray], careful: bool = True) -> np.ndarray:
    """As `predict` decides. A rate that is refused accepts nothing."""
    try:
        decided = thresholds(scorer.verdict, 2, error_rate=RATE)(found)
    except TuringError:
        return np.zeros(len(found["doubt"]), bool)
    batch = drift.bounded(found["evidence"]).mean(0), decided["flagged"].mean(), len(found["doubt"])
    if careful and scorer.verdict.usual(0.05).drifted(*batch):
        return decided["accepted"] & (found["p_value"] > drift.CLEARLY_FAMILIAR)
    return decided["accepted"]


def loop(
    rng: np.random.Generator,
    sets: list[Rows],
    fit: Fit = fit_embeddings,
    embedded: Callable[[np.ndarray], np.ndarray] = lambda x: x,
) -> tuple[float, dict[str, tuple[int, int, int]]]:
    """The strays' AUROC; and for each case the pictures, those accepted, and the wrong of those."""
    first, sample, fresh = sets
    before = fit(first.x, first.labels)

    def counts(model: Fitted, rows: Rows, careful: bool = True) -> tuple[int, int, int]:
        found = _judged(model[0], embedded(rows.x))
        taken = _accepted(model[0], found, careful)
        return len(taken), taken.sum(), (model[1][found["prediction"]] != rows.labels)[taken].sum()

    def retrained(decided: np.ndarray, named: bool = False) -> Fitted:
        """`decided` is true for the pictures of the sample that the reviewer has labelled."""
        rows, unbroken = sample.select(decided), np.cumprod(decided, dtype=bool)[decided]
        labels = np.where(rows.stray & (not named), NONE_OF_THESE, rows.labels)
        added = np.arange(len(first.x) + len(labels)) >= len(first.x)
        marks = {"reviewed": added, "train_only": added, "sampled": np.r_[added[~added], unbroken]}
        names = np.array([f"{'sample/' * each}{at}" for at, each in enumerate(added.tolist())])
        return fit(np.r_[first.x, rows.x], np.r_[first.labels, labels], names=names, **marks)

    easy = before[1][_judged(before[0], embedded(sample.x))["prediction"]] == sample.labels
    every, early = np.ones(LABELS, bool), np.arange(LABELS) < rng.integers(20, LABELS)
    ordinary = fresh.select(np.flatnonzero(~fresh.stray)[:500])
    scores = _judged(before[0], embedded(fresh.x))[SCORE + "fused"]
    return detection(scores[~fresh.stray], scores[fresh.stray])["auroc"], {
        "no strays; drift ignored": counts(before, ordinary, careful=False),
        "no strays": counts(before, ordinary),
        "no labels; drift ignored": counts(before, fresh, careful=False),
        "no labels": counts(before, fresh),
        "strays named as new classes": counts(retrained(every, named=True), fresh),
        "strays as none of these": counts(retrained(every), fresh),
        "the reviewer stops early": counts(retrained(early), fresh),
        "the reviewer skips hard ones": counts(retrained(easy), fresh),
    }


def main() -> None:
    parser = Parser("benchmarks.loops", __doc__)
    parser.add_argument("--loops", type=int, default=200)
    parser.add_argument("--photos", type=Path, help="train/ and test/, with six classes")
    flags = parser.parse_args()
    tune(device_per_core=False)
    photos, results = flags.photos and Photos(flags.photos), []
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        for rng in map(np.random.default_rng, range(flags.loops)):
            if photos:
                results.append(
                    loop(rng, photos.draw(rng), photos.fit, photos.all.embeddings.__getitem__)
                )
            else:
                results.append(loop(rng, simulated(rng)))
    aurocs, cases = zip(*results, strict=True)
    table = [["", "accepted", "wrong among those", f"loops above {RATE:.0%}"]]
    for name in cases[0]:
        images, accepted, wrong = np.transpose([each[name] for each in cases])
        shares = accepted.sum() / images.sum(), wrong.sum() / max(1, accepted.sum())
        table.append([name, *(f"{v:.1%}" for v in (*shares, np.mean(wrong > RATE * accepted)))])
    print(f"The strays' AUROC is {np.mean(aurocs):.3f}.\n\n{as_markdown(table)}")


if __name__ == "__main__":
    run_command(main)
