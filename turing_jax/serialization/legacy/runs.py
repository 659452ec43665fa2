"""Runs that began in formats 1 to 7. Those stored no split, so it is worked out as it was then."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from turing_jax.config import Config, config_from, flatten, override
from turing_jax.data.dataset import dataset_of, read_parts
from turing_jax.data.datasets import is_listed
from turing_jax.data.discovery.files import ENDINGS, EXACT, find_pictures, suggested_by
from turing_jax.data.discovery.folders import Folder, class_then_split, guessed_roles, subfolders
from turing_jax.data.discovery.listing import without_blanks
from turing_jax.data.discovery.manifest import Hints, Listing
from turing_jax.data.discovery.tables import read_table
from turing_jax.data.duplicates import FARTHEST, near_copies
from turing_jax.data.groups import related_by_name
from turing_jax.data.images.decode import container_of, open_file
from turing_jax.data.images.preprocess import picture_of
from turing_jax.data.images.rules import Rules
from turing_jax.data.samples import Images, Samples, Source
from turing_jax.data.splits import Dataset, Parts, Splitter
from turing_jax.grouping import connected, firsts, grouped_by, merged
from turing_jax.kinds import kind_of
from turing_jax.models.backbones import BACKBONES
from turing_jax.runtime.process import note
from turing_jax.serialization.legacy.models import completed, rules_of

_LAST = 7
_MOST_SEARCHED_FOR_COPIES = 100_000  # up to format 6
_SAVING_ERROR = 8  # in grey levels, over a few pixels
# The recipe `folder` up to format 7, and since.
_FOLDER: dict[str, tuple[Any, Any]] = {
    "exits.positions": ("4,6,8", "4,5,6,7"),
    "exits.grid": (4, 0),
    "exits.vote": (False, True),
    "data.image_size": (128, 224),
    "train.epochs": (10, 6),
    "train.batch_size": (32, 16),
    "train.optimizer": ("sgd", "adam"),
    "train.learning_rate": (0.1, 0.005),
    "train.backbone_rate": (1.0, 0.1),
}


def first_format(record: dict[str, Any]) -> int | None:
    """That in which the run of this config.json began, if it is one of these."""
    version = record.get("started_with_format", record.get("format_version", _LAST + 1))
    return version if version <= _LAST else None


def upgraded_run(record: dict[str, Any]) -> dict[str, Any]:
    """config.json, with all that the present format always has."""
    if (version := first_format(record)) is None:
        return record
    record = completed(record, record["format_version"]) | {"started_with_format": version}
    if version >= 3 and record["model"]["pretrained"] and not record.get("backbone_moments"):
        row = BACKBONES[record["model"]["backbone"]]
        record["backbone_moments"] = row.mean, row.std
    return record


def with_its_recipe(config: Config, record: dict[str, Any], folder: Path) -> Config:
    """A run goes on with the values that its recipe had when it began."""
    version, stored = first_format(record), flatten(config_from(record))
    changed = dict(_FOLDER) if version and stored["model.pretrained"] else {}
    if version in (1, 2, 3):
        changed["data.flip"] = True, False
    kept = {
        name: old
        for name, (old, new) in changed.items()
        if (stored[name], config[name]) == (old, new)
    }
    if kept:
        listed = ", ".join(f"{name}={str(value).lower()}" for name, value in kept.items())
        note(f"{folder} was started with {listed}, and goes on with it")
    return override(config, kept)


def _is_unnamed_dicom(path: Path) -> bool:
    with open_file(str(path)) as file:
        return container_of(file) == "DICOM"


def _listing(config: Config, version: int) -> Listing:
    """Up to format 3: no masks, frames or tables in a folder, and each spelling a class of its own.

    Up to format 2, a picture needed a known ending, and a split's folder its exact word.
    """
    if not (root := Path(config.data.name).expanduser()).is_dir():
        return without_blanks(read_table(root, Hints.of(config)))
    folder = Folder(root)
    folder.remarks = []
    folder.pictures = [
        path.relative_to(root).parts
        for path in map(Path, find_pictures(root))
        if path.name.lower().endswith(ENDINGS) or (version == 3 and not _is_unnamed_dicom(path))
    ]
    if version == 3:
        return Listing(folder.splits(config.data.layout, set()), root, folder.remarks)
    _, tree = folder.top(set())
    exact = {name: tree[name] for name in tree if (s := suggested_by(name)) and s.match == EXACT}
    is_split = any(map(subfolders, exact.values())) and not class_then_split(tree)
    return Listing(folder.by_roles(guessed_roles(exact, root) if is_split else {}, set()), root)


def _pattern(pixels: np.ndarray) -> np.ndarray:
    small = picture_of(pixels, Rules(**rules_of(3))).resize((16, 16), Image.Resampling.BILINEAR)
    pattern = np.asarray(small, np.float32).reshape(256, -1)
    pattern -= pattern.mean(0)
    return pattern.ravel() / (np.linalg.norm(pattern) + 1e-6)


def _copies_of_format_3(parts: list[Samples]) -> np.ndarray:
    """As that release found them, to the last number, or its runs would get other splits."""
    from sklearn.neighbors import NearestNeighbors

    if len({part.images.pixels.shape[1:] for part in parts}) == 1:
        parts = [Samples(Images(part.images.pixels), part.labels) for part in parts]
    whole = sum(parts[1:], parts[0])
    exact, labels = grouped_by(whole.hashes.tolist()), whole.labels
    rows = firsts(exact)
    if min(whole.images.shape[1:3]) < 16 or len(exact) > _MOST_SEARCHED_FOR_COPIES or len(rows) < 3:
        return exact
    x = np.stack([_pattern(whole.images[row]) for row in rows])
    x = x @ np.random.default_rng(0).standard_normal((x.shape[1], 96), np.float32) / 96**0.5
    search = NearestNeighbors(n_neighbors=min(17, len(rows)), algorithm="brute")
    distances, neighbours = search.fit(x).kneighbors(x)
    before_gap = (distances[:, 1:-1] < 0.4 * distances[:, 2:]) & (distances[:, 1:-1] < 0.2)
    own, rank = np.nonzero(np.cumsum(before_gap[:, ::-1], axis=1)[:, ::-1])
    starts, ends = rows[np.r_[own, own]], rows[neighbours[np.r_[own, own], np.r_[rank, rank + 1]]]
    same = labels[starts] == labels[ends]
    near = connected(len(exact), starts[same], ends[same])
    _, label, class_sizes = np.unique(labels[rows], return_inverse=True, return_counts=True)
    most = rows[2 * np.bincount(near[rows])[near[rows]] > class_sizes[label]]
    near[most] = most
    return merged(near, exact)


def _among_all_pairs(x: np.ndarray, labels: np.ndarray, farthest: float) -> np.ndarray:
    too_many = len(x) > _MOST_SEARCHED_FOR_COPIES
    return np.arange(len(x)) if too_many else near_copies(x, labels, farthest, all_pairs=True)


def _identified(parts: Parts, search: Any) -> tuple[Samples, np.ndarray]:
    """From format 4 on, look-alikes under two labels were set aside if their greys agreed."""
    from scipy.ndimage import uniform_filter

    def same(a: Any, b: Any) -> bool:
        difference = np.subtract(*pool.images[[a, b]], dtype=np.float32).mean(-1)
        window = max(1, min(difference.shape) // 24)
        return abs(uniform_filter(difference, window)).max() <= _SAVING_ERROR

    pool, labels = parts.pool, parts.pool.labels
    rows = firsts(alike := grouped_by(pool.hashes.tolist()))
    for view in pool.sketches[rows].swapaxes(0, 1):
        near = np.arange(len(pool))
        near[rows] = rows[search(view, labels[rows], FARTHEST)]
        alike = merged(alike, near)
    copies, twice = grouped_by(zip(alike.tolist(), labels.tolist(), strict=True)), []
    for cluster in np.unique(alike[labels != labels[alike]]):
        rows = np.flatnonzero(alike == cluster)
        twice += [a for a in rows if any(same(a, b) for b in rows[labels[rows] != labels[a]])]
    groups = merged(copies, *map(grouped_by, [pool.groups.tolist(), *related_by_name(pool)]))
    return pool.replace(copies=copies, groups=groups), np.isin(copies, copies[twice])


class _Splitter(Splitter):
    """Each method says up to which format it differed from today's."""

    def __init__(self, parts: Parts, version: int) -> None:
        self.version = version
        super().__init__(parts)
        self.limit_seed = 0 if version <= 4 else self.seed

    def identify(self) -> tuple[Samples, np.ndarray]:
        parts, count = self.parts, len(self.parts.pool)
        if parts.published:
            return super().identify()
        if self.version >= 4:
            return _identified(parts, near_copies if self.version == _LAST else _among_all_pairs)
        copies = groups = np.arange(count)
        if self.version == 3:
            labelled = [each for each in (parts.train, parts.val, parts.test) if each]
            copies = _copies_of_format_3(labelled)
            named = grouped_by(group for each in labelled for group in each.groups.tolist())
            groups = merged(copies, named)
        pool = parts.pool.replace(copies=copies[:count], groups=groups[:count])
        return pool, np.zeros(count, bool)

    def shuffled(self, holdout: np.ndarray) -> np.ndarray:
        as_drawn = self.version <= 2 and not (self.parts.stratified or self.parts.val)
        return holdout if as_drawn else super().shuffled(holdout)

    def shared_with(self, train: np.ndarray, holdout: np.ndarray) -> np.ndarray:
        return super().shared_with(train, holdout) & (self.version > 3)

    def seen_among_ordinary(self, fitted: np.ndarray) -> np.ndarray:
        return super().seen_among_ordinary(fitted) & (self.version > 3)


def dataset_by_format(config: Config, source: Source | Listing | None, version: int) -> Dataset:
    given = source
    if version <= 3 and source is None and is_listed(config.data.name):
        given = _listing(config, version)
        note(given.describe())
    elif version <= 3 and isinstance(source, Listing):
        given = replace(source, survey=None)  # which was made by today's rules
    parts = read_parts(config, given, rules=Rules(**rules_of(version)))
    if version <= 3 and parts.guessed_groups:  # these knew only the groups that were named
        parts = read_parts(override(config, {"data.groups": ".*"}), given, parts.reader)
    parts = replace(parts, guessed_groups="")
    if version <= 2:
        parts = replace(parts, ordinary=parts.ordinary.select(slice(0)))
    return dataset_of(parts, kind_of(config).split(_Splitter(parts, version)))


def resumed_dataset(
    config: Config, source: Source | Listing | None, record: dict[str, Any]
) -> tuple[Dataset, str]:
    """Also return the digest that the run knows it by.

    Formats 1 and 2 are read by the rules of 2, but may have taken their digest by those of 1.
    """
    version = max(2, record["started_with_format"])
    dataset = dataset_by_format(config, source, version)
    if version == 2 and dataset.digest != record["data_sha256"]:
        return dataset, dataset_by_format(config, source, 1).digest
    return dataset, dataset.digest
