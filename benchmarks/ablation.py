"""What each layer of the verdict does: the recipe `photos` with one taken out, or one put in.

  python -m benchmarks.ablation waste/ inspection/

Five sets are each split at random five times. A cell is the mean change in points, shown as 0
unless it is over two standard errors of the splits, and at least 0.1. Embeddings are cached.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks import other_layers
from benchmarks.ablation_sets import Case, cases, start
from benchmarks.photos import Bench, Set, joined, judged
from turing_jax import metrics
from turing_jax.calibration import fused
from turing_jax.calibration.verdict import SCORE
from turing_jax.config import load_config
from turing_jax.data.samples import ExclusionLog
from turing_jax.data.splits import Dataset
from turing_jax.heads import kernel
from turing_jax.heads.forward import Batch
from turing_jax.heads.scorer import Scored
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.process import run_command

_BASE, _CLIPPED = "as it is", "with clipping"
_ALL_CALIBRATE, _ALL_TRAIN = "outliers set thresholds too", "one class learns its outliers"
_ONE_THRESHOLD, _DROPPING = "no class has its own threshold", "a classifier drops its outliers"
_RELIEF, _TAIL, _GATES = "with a relief", "with a restored tail", "with fitted gates"
_JUNK, _RARE = 0.05, 20  # the share of ruined training pictures, and the size of a rare class
_FIGURES = "accuracy", "AUROC", "ordinary", "strays", "harmless", "ruined", "junk", "rare", "one"


class Draw(NamedTuple):
    train: Set
    test: Set
    strays: Set
    harmless: Set
    ruined: Set
    junk: Set  # ruined copies of training pictures
    tested: np.ndarray  # for each of the set's pictures


def draw(case: Case, seed: int) -> Draw:
    """Two thirds train. Where a set has no strays, a third of its classes are kept out."""
    rng, labels = np.random.default_rng(seed), case.pictures.labels
    trains, classes = rng.permutation(len(labels)) < 2 * len(labels) // 3, np.unique(labels)
    unseen = () if case.strays else rng.permutation(classes)[: len(classes) // 3]
    known = ~np.isin(labels, unseen)

    def copies(sets: list[Set], rows: np.ndarray) -> Set:
        return joined(each.select(rows[case.changed_rows]) for each in sets)

    train, test = (case.pictures.select(known & rows) for rows in (trains, ~trains))
    junk = copies(case.ruined, known & trains)
    junk = junk.select(rng.permutation(len(junk.labels)))
    harmless, ruined = (copies(sets, known & ~trains) for sets in (case.harmless, case.ruined))
    strays = case.strays or case.pictures.select(~known)
    return Draw(train, test, strays, harmless, ruined, junk, known & ~trains)


def _without_term(number: int) -> Any:
    return mock.patch.object(
        kernel, "_TERM_WEIGHTS", kernel._TERM_WEIGHTS * (np.arange(3) != number)
    )


_PATCHES = {
    "without the largest mean": _without_term(0),
    "without remoteness": _without_term(1),
    "without isolation": _without_term(2),
    "without the early exits": mock.patch.object(fused, "combine", lambda each: each[:, -1]),
    _ALL_CALIBRATE: mock.patch.object(Scored, "without_outliers", lambda held, *_: held),
    _ALL_TRAIN: mock.patch.object(
        kernel.SolvedExits, "outliers", lambda _, __, labels, ___: np.zeros(len(labels), bool)
    ),
    _ONE_THRESHOLD: mock.patch.object(fused, "class_margins", lambda *each: np.zeros(each[3])),
}
_VARIANTS = (_BASE, *_PATCHES, _DROPPING, _CLIPPED, _RELIEF, _TAIL, _GATES)


def _judged(bench: Bench, dataset: Dataset, variant: str, images: Set) -> Batch:
    with (_PATCHES | {_CLIPPED: other_layers.clipping()}).get(variant, contextlib.nullcontext()):
        scorer, held = bench.solve(replace(dataset, exclusions=(outliers := ExclusionLog())))
        fair = held.without_outliers(ExclusionLog(), "")
        if variant == _DROPPING:
            scorer, _ = bench.solve(replace(dataset, train=dataset.train.select(~held.odd)))
        if variant == _RELIEF:
            other_layers.add_relief(scorer, fair)
        if variant == _TAIL:
            other_layers.restore_tail(scorer, len(outliers))
        if variant == _GATES:
            scorer.verdict.state.put(gates=other_layers.fitted_gates(bench, dataset))
            scorer.verdict.fit(fair.calibration_set())
        return judged(scorer, images)


def _with_junk(train: Set, junk: Set) -> Set:
    return joined([train, junk.select(slice(round(_JUNK * len(train.labels))))])


def measure(case: Case, seed: int) -> dict[str, np.ndarray]:
    """`_FIGURES` for each variant. The last three come from other training sets."""
    sets, found = draw(case, seed), {name: np.full(len(_FIGURES), np.nan) for name in _VARIANTS}
    train, test, classes = sets.train, sets.test, np.unique(sets.train.labels)
    tested = test, sets.strays, sets.harmless, sets.ruined
    ends = np.cumsum([len(each.labels) for each in tested])[:-1]

    def trials(train: Set, *variants: str) -> Iterator[tuple[Any, ...]]:
        dataset = case.bench.dataset(train)
        for name in variants:
            given = _judged(case.bench, dataset, name, joined(tested))
            right = classes[given["prediction"][: ends[0]]] == test.labels
            yield (
                found[name],
                right,
                *(np.split(given[k], ends) for k in (SCORE + "fused", "flagged")),
            )

    for figures, right, scores, flagged in trials(train, *_VARIANTS):
        auroc = metrics.detection(*scores[:2])["auroc"]
        figures[:6] = right.mean(), auroc, *(each.mean() for each in flagged)
    spoilt = _with_junk(train, sets.junk)
    for figures, *_, flagged in trials(spoilt, _BASE, _CLIPPED, _ALL_CALIBRATE, _DROPPING, _TAIL):
        figures[6] = flagged[1].mean()
    own = train.labels == (one := classes[seed % len(classes)])
    rare = train.select(~own | (np.cumsum(own) <= _RARE))
    for figures, right, _, flagged in trials(rare, _BASE, _ONE_THRESHOLD, _RELIEF):
        counted = right & (test.labels == one)
        figures[7] = flagged[0][counted].sum() / max(1, counted.sum())
    spoilt = _with_junk(train.select(own), sets.junk._replace(labels=0 * sets.junk.labels + one))
    for figures, *_, flagged in trials(spoilt, _BASE, _CLIPPED, _ALL_TRAIN):
        figures[8] = flagged[3].mean()
    return found


def table(title: str, results: list[list[dict[str, np.ndarray]]]) -> Table:
    """`results` has each set's splits."""
    rows: Table = [[title, *_FIGURES]]
    base = 100 * np.array([[split[_BASE] for split in splits] for splits in results])
    rows.append([_BASE, *(f"{value:.1f}" for value in base.mean((0, 1)))])
    for name in list(results[0][0])[1:]:
        changes = 100 * np.array([[split[name] for split in splits] for splits in results]) - base
        means = changes.mean((0, 1))
        errors = np.sqrt(changes.var(1, ddof=1).mean(0) / changes[..., 0].size)
        shown = abs(means) > np.maximum(2 * errors, 0.1)
        cells = np.where(shown, [f"{mean:+.1f}" for mean in means], "0")
        rows.append([name, *np.where(np.isnan(means), "", cells).tolist()])
    return rows


def main() -> None:
    flags, results = start("benchmarks.ablation", __doc__), []
    for case in cases(flags.waste, flags.inspection, load_config("photos")):
        results.append([measure(case, seed) for seed in range(flags.splits)])
        print(as_markdown(table(case.name, results[-1:])), flush=True)
    print(as_markdown(table("all five", results)))


if __name__ == "__main__":
    run_command(main)
