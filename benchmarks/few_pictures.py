"""Inspection from few good pictures, with known defects, of several products, and at other sizes.

  python -m benchmarks.few_pictures sets/*
  python -m benchmarks.few_pictures sets/* --sections products

The sets are in MVTec's layout. Tokens, and the fits to good pictures, are kept in --workdir.
"""

import pickle
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.inspection_sets import Bench, with_faults
from turing_jax import Model, metrics
from turing_jax.calibration.inspection import InspectionVerdict, Product
from turing_jax.calibration.verdict import PRODUCT, SCORE
from turing_jax.config import load_config, override
from turing_jax.data.samples import ExclusionLog, Images, Samples
from turing_jax.grouping import limit
from turing_jax.heads import layout
from turing_jax.heads.coreset import fit_process, gaps_under, standardised
from turing_jax.heads.forward import BatchedForward, gathered
from turing_jax.heads.known_defects import Peaks
from turing_jax.heads.patches import Patches
from turing_jax.heads.regression import kernel
from turing_jax.heads.scorer import Encoder, Fitting, Scorer
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import Parser, run_command, tune
from turing_jax.runtime.storage import local_path

_SUBSETS, _KNOWN, _ALL, _RATE, _MISS_RATE = range(5), 10, 80, 0.05, 0.1


def _numbered(count: int) -> Samples:
    rows = np.arange(count)
    return (
        Samples(Images(rows[:, None]))
        .completed()
        .replace(labels=0 * rows, groups=rows, copies=rows)
    )


class Trial(NamedTuple):
    """A fit to some good pictures, as what it makes of those and of the test pictures."""

    groups: np.ndarray
    left_out: list[Peaks]
    good: list[Peaks]
    defective: list[Peaks]


class Set:
    def __init__(self, folder: Path, workdir: Path, side: int = 0) -> None:
        config = override(load_config("inspect"), {"data.image_size": side})
        self.name, self.bench = folder.name, Bench(folder, config, workdir / "tokens")
        self.stem, encoder = workdir / f"{folder.name}-{side}", self.bench.encoder
        self.head = Patches(self.bench.description, encoder.grid, encoder.token_shape)
        self.kinds = self.bench.defective.given_labels

    def fitted(self, count: int, seed: int) -> tuple[Any, Samples, list[Peaks]]:
        bench, rng = self.bench, np.random.default_rng(seed)
        train = bench.dataset.train.select(rng.permutation(_ALL)[:count]).in_order_of_content()
        dataset, nothing = replace(bench.dataset, exclusions=ExclusionLog()), Any
        fitting = Fitting(dataset, bench.config, bench.encode, nothing, nothing)  # type: ignore[arg-type]
        return self.head.learn_good(train, bench.encode(train), fitting)

    def peaks(self, state: Any, samples: Samples) -> list[Peaks]:
        return self.head.new_peaks(state, samples.replace(masks=None), self.bench.encode(samples))

    def trial(self, count: int, seed: int) -> Trial:
        if not (path := Path(f"{self.stem}-{count}-{seed * (count < _ALL)}")).exists():
            state, learnt, left_out = self.fitted(count, seed)
            tested = (self.peaks(state, each) for each in (self.bench.good, self.bench.defective))
            path.write_bytes(pickle.dumps((learnt.groups, left_out, *tested)))
        return Trial(*pickle.loads(path.read_bytes()))

    def judged(self, trial: Trial, known: Any = ()) -> tuple[Any, Any, Any]:
        """The verdict, and its outputs for the good and for all defective test pictures."""
        head, good = self.head, _numbered(len(trial.groups)).replace(groups=trial.groups)
        peaks = trial.left_out + [trial.defective[row] for row in known]
        state, *scored = head.learn_defects({"defects": {}}, good, _numbered(len(known)), peaks)
        verdict = InspectionVerdict(head.sources, head.gates, head.constants)
        verdict.fit_products([Product(*(each.calibration_set() for each in scored))])
        tested = [
            each._replace(of_patches=each.of_patches.copy())
            for each in trial.good + trial.defective
        ]
        for each in tested if (learnt := state["defects"]) else ():
            means = kernel(each.vectors, learnt["points"]) @ learnt["weights"]
            each.of_patches[each.places] += head.constants.defect_weight * means
        outputs = head.scored(_numbered(len(tested)), tested).head
        found = gathered(verdict.batches(outputs), len(tested))
        both = np.c_[found[SCORE + "fused"], found["p_value"]]
        return verdict, both[: len(trial.good)], both[len(trial.good) :]

    def figures(self, count: int, known: int) -> Iterator[list[float]]:
        """For each subset: AUROC, caught, flagged; and missed and flagged at the miss rate."""
        for seed in _SUBSETS if known or count < _ALL else [0]:
            order = np.random.default_rng(seed).permutation(len(self.kinds))
            verdict, good, bad = self.judged(self.trial(count, seed), order[:known])
            bad, rates = (
                bad[order[known:]],
                [_RATE, verdict.rate_for_misses(_MISS_RATE) if known else 1],
            )
            shares = [
                verdict.flagged(each[:, 1], rate).mean() for rate in rates for each in (bad, good)
            ]
            yield [_auroc(good[:, 0], bad[:, 0]), *shares[:2], 1 - shares[2], shares[3]]


def _auroc(good: np.ndarray, bad: np.ndarray) -> float:
    return metrics.detection(good, bad)["auroc"]


def _row(title: str, values: Any, form: str) -> list[str]:
    return [title, *(format(value, form) for value in (*values, np.nanmean(values)))]


def _header(title: str, sets: list[Set]) -> Table:
    return [[title, *(each.name for each in sets), "mean"]]


def few(sets: list[Set]) -> Table:
    table = _header("good; known defects", sets)
    names = "AUROC", "caught", "good flagged", "missed at --miss-rate=0.1", "good flagged there"
    for count, known in ((16, 0), (32, 0), (_ALL, 0), (16, _KNOWN), (_ALL, _KNOWN)):
        means = np.transpose([np.mean(list(each.figures(count, known)), axis=0) for each in sets])
        for name, values in list(zip(names, means, strict=True))[: 5 if known else 3]:
            table.append(
                _row(f"{count}; {known}: {name}", values, ".3f" if name == "AUROC" else ".1%")
            )
    return table


def turns(sets: list[Set]) -> Table:
    (screws,), table = [each for each in sets if each.name == "screw"], [["screws", "AUROC"]]
    for setting in ("auto", "no"):
        screws.bench.config.inspect.turns, stem = setting, screws.stem
        screws.stem = Path(f"{stem}-{setting}")
        table.append([f"5, turns={setting}", f"{np.mean(list(screws.figures(5, 0)), 0)[0]:.3f}"])
        screws.bench.config.inspect.turns, screws.stem = "auto", stem
    return table


def other_kinds(sets: list[Set]) -> Table:
    """Each kind is kept out of the ten known defects in turn."""
    sets = [each for each in sets if len(set(each.kinds)) > 1]
    table = _header("change in the kind's AUROC", sets)
    for count in (16, _ALL):
        changes = [
            np.array([list(_kept_out(each, count, s)) for s in _SUBSETS]).mean(0) for each in sets
        ]
        table.append(_row(f"{count}: mean over kinds", [each.mean() for each in changes], "+.3f"))
        table.append(_row(f"{count}: worst kind", [each.min() for each in changes], "+.3f"))
    return table


def _kept_out(each: Set, count: int, seed: int) -> Iterator[float]:
    trial = each.trial(count, seed)
    before = each.judged(trial)[1:]
    for kind in np.unique(each.kinds):
        own, rng = each.kinds == kind, np.random.default_rng(seed)
        after = each.judged(trial, rng.permutation(np.flatnonzero(~own))[:_KNOWN])[1:]
        now, then = (_auroc(good[:, 0], bad[own, 0]) for good, bad in (after, before))
        yield now - then


def misplaced(sets: list[Set]) -> Table:
    """The whole picture's own score from 16 pictures, beside that of its mean patch."""
    found = defaultdict(list)
    for each in sets:
        bench, constants = each.bench, each.head.constants
        side, worst = constants.picture_cells, constants.worst_cells
        faults, train = with_faults(bench.good), bench.dataset.train.select(limit(_ALL, 16))
        tokens = [bench.encode(samples)[:] for samples in (train, bench.good, *faults.values())]
        means, cells = ([each.head.cells(x, count) for x in tokens] for count in (1, side))
        process, _ = fit_process(np.split(means[0], 16).__getitem__, np.arange(16), 1, 64, 0.003)
        scores = {
            "by the mean patch": [gaps_under(process, standardised(process, x)) for x in means],
            "by cells": [layout.evidence(x, cells[0], worst) for x in cells],
        }
        for number, kind in enumerate(faults, 2):
            for name, values in scores.items():
                found[f"{kind}, {name}"].append(_auroc(values[1], values[number]))
    return _header("AUROC", sets) + [_row(name, values, ".3f") for name, values in found.items()]


def products(sets: list[Set]) -> Table:
    folder, first = sets[0].bench.config.data.name, sets[0]
    bench = Bench(Path(folder).parent, load_config("inspect"), first.bench.store)
    description = replace(bench.description, products=bench.dataset.products)
    head = Patches(description, bench.encoder.grid, bench.encoder.token_shape)
    scorer = Scorer.of(description, Encoder(), head)
    scorer.fit(bench.dataset, bench.config, bench.encode)
    run = BatchedForward(scorer, (SCORE + "fused", "p_value", PRODUCT), 2, local_mesh())
    rows = []
    for each in sets:
        own = (s.select(s.products == each.name) for s in (bench.good, bench.defective))
        good, bad = (run(bench.encode(samples)) for samples in own)
        named = np.r_[good[PRODUCT], bad[PRODUCT]] == description.products.index(each.name)
        auroc = _auroc(good[SCORE + "fused"], bad[SCORE + "fused"])
        flagged = scorer.verdict.flagged(good["p_value"], _RATE).mean()
        rows.append([next(each.figures(_ALL, 0))[0], auroc, flagged, named.mean()])
    names = {"AUROC alone": ".3f", "together": ".3f", "good flagged": ".1%", "rightly named": ".1%"}
    pairs = zip(names.items(), np.transpose(rows), strict=True)
    return _header("", sets) + [_row(name, values, form) for (name, form), values in pairs]


def _seconds(each: Set) -> float:
    """For one frame of a camera, on all cores."""
    state, train, peaks = each.fitted(16, 0)
    bench, head = each.bench, each.head
    scorer = Scorer.of(bench.description, bench.encoder, head)
    head._store([state])
    sets = head.scored(train, peaks), head.scored(_numbered(0), [])
    scorer.verdict.fit_products([Product(*(s.calibration_set() for s in sets))])  # type: ignore[attr-defined]
    model, times = Model(bench.description, scorer, bench.dataset.seen), []
    for frame in bench.good.images[:11]:
        start = time.perf_counter()
        model.predict([frame], maps=True)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def main() -> None:
    parser = Parser("benchmarks.few_pictures", __doc__)
    parser.add_argument("sets", nargs="+", type=local_path)
    parser.add_argument("--workdir", type=local_path, default="runs/few_pictures")
    sections = ("few", "turns", "other_kinds", "misplaced", "products", "sizes")
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    tune(device_per_core=True)

    @cache
    def at(side: int) -> list[Set]:
        return [Set(folder, flags.workdir, side) for folder in flags.sets]

    def sizes(_: list[Set]) -> Table:
        table = [["side", "seconds a frame", "AUROC", f"with {_KNOWN} known defects"]]
        for side in (224, 336, 0):
            aurocs = (
                np.mean([np.mean(list(e.figures(_ALL, k)), 0)[0] for e in at(side)])
                for k in (0, _KNOWN)
            )
            table.append(
                [str(side or "448"), f"{_seconds(at(side)[0]):.2f}", *(f"{a:.3f}" for a in aurocs)]
            )
        return table

    for name in flags.sections:
        print(as_markdown((globals() | {"sizes": sizes})[name](at(0))), flush=True)


if __name__ == "__main__":
    run_command(main)
