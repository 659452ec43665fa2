"""How well `photos` works, beside the plain recipe on the same embeddings and splits.

  python -m benchmarks.photos waste/
  python -m benchmarks.photos waste/ --sections pairs changes

The folder has train/ and test/, with the same six classes. Every picture goes through the product's
own reader, copy search and fit. Embeddings are cached, so only the first run is slow.
"""

import itertools
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.photo_changes import COPIES, HARMFUL, HARMLESS, Change, other_camera
from benchmarks.plain_recipe import PlainRecipe
from turing_jax import metrics
from turing_jax.calibration.drift import bounded
from turing_jax.calibration.thresholds import thresholds
from turing_jax.calibration.verdict import HEAD_OUTPUTS, SCORE, CalibrationSet, HeadOutputs
from turing_jax.config import Config, load_config, override
from turing_jax.data.cache import decoded
from turing_jax.data.dataset import load_dataset
from turing_jax.data.datasets import open_source
from turing_jax.data.discovery.folders import read_folder
from turing_jax.data.discovery.manifest import Hints
from turing_jax.data.images.preprocess import read_picture
from turing_jax.data.readers import Pictures
from turing_jax.data.samples import Images, Samples, Source
from turing_jax.data.splits import Dataset
from turing_jax.heads.encoders import FrozenBackbone
from turing_jax.heads.forward import Batch, BatchedForward, gathered
from turing_jax.heads.kernel import Solved
from turing_jax.heads.scorer import Description, Encoder, Scorer
from turing_jax.models.backbones import backbone_of
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import Parser, run_command, tune

_PAIRS, _SPLITS, _RATE = ((0, 1), (2, 3), (4, 5)), 10, 0.05


class Set(NamedTuple):
    pixels: np.ndarray
    sizes: np.ndarray
    embeddings: np.ndarray
    labels: np.ndarray

    def select(self, rows: Any) -> "Set":
        return Set(*(array[rows] for array in self))


def joined(sets: Iterable[Set]) -> Set:
    return Set(*map(np.concatenate, zip(*sets, strict=True)))


class Bench:
    def __init__(self, folder: Path, config: Config, square: bool = False) -> None:
        self.folder, self.entries = folder, read_folder(folder, Hints()).splits
        self.config = override(config, {"data.name": folder})
        reader = (
            Pictures((224, 224, 3), config.data.resize)
            if square
            else load_dataset(self.config).reader
        )
        assert isinstance(reader, Pictures)
        row, dtype = backbone_of(self.config), self.config.model.dtype
        self.description = Description(self.config, [0], reader, row.mean, row.std, dtype)
        self.reader, self.encoder = reader, FrozenBackbone(self.description)
        self.encoder.load_weights(self.config)
        self.encode = self.encoder.for_samples(self.config.eval.batch_size, owner=folder.absolute())
        if not square:
            self.train, self.test = self.photos("train"), self.photos("test")

    def _head(self, classes: int) -> Scorer:
        """Without a backbone, which takes longer to build than the rest to solve."""
        description = replace(self.description, class_names=[*range(classes)])
        head = Solved(description, self.encoder.shapes, self.encoder.stage_names, normed=True)
        return Scorer.of(description, Encoder(), head, detectors=())

    def of(self, pictures: Iterable[Any], labels: Any) -> Set:
        pixels, sizes = decoded(list(pictures), self.reader)
        return Set(
            pixels[:], sizes, self.encode(Samples(Images(pixels)), "")[:], np.asarray(labels)
        )

    def photos(self, role: str, change: Change = lambda picture: picture) -> Set:
        entries = self.entries[role]
        labels = np.unique([str(entry.label) for entry in entries], return_inverse=True)[1]
        return self.of((change(read_picture(entry.item)) for entry in entries), labels)

    def published(self, name: str, role: str, count: int) -> Set:
        split = open_source(name).read(role)
        assert split is not None
        return self.of(split.images[:count], split.labels[:count])

    def dataset(self, train: Set, **marks: np.ndarray) -> Dataset:
        samples = Samples(Images(train.pixels), train.labels, sizes=train.sizes).replace(**marks)
        with warnings.catch_warnings(action="ignore"):
            return load_dataset(self.config, Source({"train": samples}.get, reader=self.reader))

    def solve(self, dataset: Dataset) -> tuple[Scorer, Any]:
        scorer = self._head(len(dataset.class_names))
        with warnings.catch_warnings(action="ignore"):
            return scorer, scorer.fit(dataset, self.config, self.encode)[1]

    def fit(self, train: Set, **marks: np.ndarray) -> tuple[Scorer, Any]:
        return self.solve(self.dataset(train, **marks))


def judged(scorer: Scorer, images: Set) -> Batch:
    wanted = (*HEAD_OUTPUTS, SCORE + "fused", "p_value", "evidence", "doubt", "probabilities")
    found = BatchedForward(scorer, (*wanted, "features"), 128, local_mesh())(
        Images(images.embeddings)
    )
    return found | {"flagged": scorer.verdict.flagged(found["p_value"], _RATE)}


def _against_plain(bench: Bench, train: Set, test: Set, strays: dict[str, Set]) -> dict[str, Any]:
    """For each recipe: accuracy, then for each set of strays the AUROC."""
    scorer = bench.fit(train)[0]
    inside, outside = judged(scorer, test), [judged(scorer, each) for each in strays.values()]

    def tokens(images: Set) -> np.ndarray:
        return np.hsplit(images.embeddings, 8)[-2]  # the last exit's first part

    def aurocs(inner: np.ndarray, outer: Iterable[np.ndarray]) -> list[float]:
        return [metrics.detection(inner, each)["auroc"] for each in outer]

    fused = aurocs(inside[SCORE + "fused"], (each[SCORE + "fused"] for each in outside))
    flagged = [each["flagged"].mean() for each in (*outside, inside)]
    right = np.unique(train.labels)[inside["prediction"]] == test.labels
    rows = {"photos": [right.mean(), *fused, *flagged]}
    plain = PlainRecipe(tokens(train), train.labels)
    accuracy = plain.classifier.score(tokens(test), test.labels)
    of_strays = [plain.scores(tokens(each)) for each in strays.values()]
    for name, values in plain.scores(tokens(test)).items():
        rows[f"plain, {name}"] = [accuracy, *aurocs(values, (each[name] for each in of_strays))]
    return rows


def _table(title: str, strays: Iterable[str], results: list[dict[str, Any]]) -> Table:
    header = [title, "accuracy", *(f"AUROC {n}" for n in strays), *(f"flagged {n}" for n in strays)]
    table = [[*header, "flagged ordinary"]]
    for name in results[0]:
        cells = [f"{mean:.3f}" for mean in np.mean([each[name] for each in results], axis=0)]
        table.append([name, *cells, *["-"] * (len(header) - len(cells))])
    return table


def pairs(bench: Bench) -> Table:
    everything, results = joined([bench.train, bench.test]), []
    for seed, pair in itertools.product(range(_SPLITS), _PAIRS):
        order = np.random.default_rng(seed).permutation(len(everything.labels))
        test, train = map(everything.select, np.split(order, [len(bench.test.labels)]))
        unseen = test.select(np.isin(test.labels, pair))
        train, test = (each.select(~np.isin(each.labels, pair)) for each in (train, test))
        results.append(_against_plain(bench, train, test, {"unseen": unseen}))
    return _table(f"less a pair of classes, {_SPLITS} random splits", ["unseen"], results)


def rate(bench: Bench) -> Table:
    everything = joined([bench.train, bench.test])
    variants = {"as they are": [], "with four copies of each": COPIES}
    table = [[f"flagged, {_SPLITS} random splits", "mean", "least", "most"]]
    for name, kinds in variants.items():
        sets = [everything]
        sets += [joined(bench.photos(role, kind) for role in ("train", "test")) for kind in kinds]
        shares = []
        for seed in range(_SPLITS):
            order = np.random.default_rng(seed).permutation(len(everything.labels))
            test, train = np.split(order, [len(bench.test.labels)])
            scorer = bench.fit(joined(each.select(train) for each in sets))[0]
            shares.append(judged(scorer, everything.select(test))["flagged"].mean())
        table.append([name, *(f"{f(shares):.1%}" for f in (np.mean, np.min, np.max))])
    return table


def guarantees(bench: Bench) -> Table:
    everything, rows = joined([bench.train, bench.test]), []
    for seed in range(_SPLITS):
        order = np.random.default_rng(seed).permutation(len(everything.labels))
        test, train = map(everything.select, np.split(order, [len(bench.test.labels)]))
        scorer = bench.fit(train)[0]
        found, classes = judged(scorer, test), len(set(train.labels))
        decided = thresholds(scorer.verdict, classes, error_rate=0.05, coverage=0.9)(found)
        wrong = (found["prediction"] != test.labels)[decided["accepted"]]
        covered = decided["candidates"][np.arange(len(test.labels)), test.labels]
        rows.append([wrong.mean(), covered.mean()])
    names = "wrong among the accepted, at 5%", "coverage, at 90%"
    return [[f"{_SPLITS} random splits", "mean", "least", "most"]] + [
        [name, *(f"{f(shares):.1%}" for f in (np.mean, np.min, np.max))]
        for name, shares in zip(names, np.transpose(rows), strict=True)
    ]


def changes(bench: Bench) -> Table:
    scorer, table = bench.fit(bench.train)[0], [["test photos", "flagged", "accuracy"]]
    for name, change in {"as they are": lambda p: p, **HARMLESS, **HARMFUL}.items():
        found = judged(scorer, bench.photos("test", change))
        right = found["prediction"] == bench.test.labels
        table.append([name, f"{found['flagged'].mean():.1%}", f"{right.mean():.3f}"])
    return table


def labels(bench: Bench) -> Table:
    found, count = [], len(bench.train.labels)
    for seed in range(5):
        rng, given = np.random.default_rng(seed), bench.train.labels.copy()
        swapped = rng.permutation(count)[: round(0.05 * count)]
        given[swapped] = (given[swapped] + rng.integers(1, 6, len(swapped))) % 6
        held = bench.fit(bench.train._replace(labels=given))[1]
        logits, rows = held.head.logits[:], held.samples.images.rows
        margins = logits[np.arange(len(rows)), given[rows]] - logits.max(1)
        top = rows[np.argsort(margins)[: len(swapped)]]
        found.append(np.isin(swapped, top).mean())
    figures = (f"{f(found):.1%}" for f in (np.mean, np.min))
    return [["5% of labels swapped, 5 seeds", "mean", "least"], ["found at the top", *figures]]


def camera(bench: Bench) -> Table:
    scorer, rng = bench.fit(bench.train)[0], np.random.default_rng(0)
    usual, count = scorer.verdict.usual(_RATE), len(bench.test.labels)
    table = [["200 batches of test photos", *(f"drift, {n} photos" for n in (30, 100, 250))]]
    for name, change in {"as they are": lambda p: p, "another camera": other_camera}.items():
        found = judged(scorer, bench.photos("test", change))
        table.append([name])
        for size in (30, 100, 250):
            reported = [
                usual.drifted(
                    bounded(found["evidence"][rows]).mean(0), found["flagged"][rows].mean(), size
                )
                for rows in (rng.permutation(count)[:size] for _ in range(200))
            ]
            table[-1].append(f"{np.mean([source is not None for source in reported]):.1%}")
    outputs, shares = HeadOutputs.of(found), []
    for _ in range(30):
        verdict, order, alone = scorer.verdict, rng.permutation(count), np.arange(150)
        verdict.fit(CalibrationSet(outputs.select(order[:150]), np.full(150, -1), alone, alone))
        rest = gathered(verdict.batches(outputs.select(order[150:])), count - 150)
        shares.append(verdict.flagged(rest["p_value"], _RATE).mean())
    before, after = found["flagged"].mean(), np.mean(shares)
    return [
        *table,
        ["flagged before, and after calibrating on 150", f"{before:.1%}", f"{after:.1%}", ""],
    ]


def cifar10(bench: Bench) -> Table:
    bench = Bench(bench.folder, bench.config, square=True)
    strays = {name: bench.published(name, "test", 1000) for name in ("cifar100", "svhn")}
    sets = bench.published("cifar10", "train", 1500), bench.published("cifar10", "test", 1000)
    return _table("CIFAR-10, 1,500 images", strays, [_against_plain(bench, *sets, strays)])


def main() -> None:
    parts = pairs, changes, labels, camera, rate, guarantees, cifar10
    sections = {each.__name__: each for each in parts}
    parser = Parser("benchmarks.photos", __doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--config", default="photos", help="or photos_large")
    parser.add_argument("--backbone", help="default: the recipe's")
    flags = parser.parse_args()
    tune(device_per_core=True)
    config = load_config(flags.config)
    config.model.backbone = flags.backbone or config.model.backbone
    bench = Bench(flags.folder, config)
    for name in flags.sections:
        print(as_markdown(sections[name](bench)), flush=True)


if __name__ == "__main__":
    run_command(main)
