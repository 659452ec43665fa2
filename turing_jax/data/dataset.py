"""The in-distribution data of a run: classes, training images, hold-out and test set."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from turing_jax.config import Config, items
from turing_jax.data import splits
from turing_jax.data.folders import folder_source, typical_shape
from turing_jax.data.images import ClassName, Images, Source, Split
from turing_jax.data.pictures import Shape
from turing_jax.data.sources import is_folder, open_source
from turing_jax.errors import TuringError

_TEST_SHARE = 0.2
_LARGEST_AUTOMATIC_SIDE = {"small": 64, "imagenet": 224}
_MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Part:
    images: Images
    labels: np.ndarray  # indices into the class names; -1 for a class that is left out
    paths: np.ndarray | None

    def __len__(self) -> int:
        return len(self.images)

    def select(self, rows: np.ndarray) -> "Part":
        paths = None if self.paths is None else self.paths[rows]
        return Part(self.images.select(rows), self.labels[rows], paths)


@dataclass(frozen=True)
class Dataset:
    class_names: list[ClassName]
    train: Part
    holdout: Part  # in random order
    test: Part
    unseen: Images  # the test images of the classes that data.classes leaves out

    @cached_property
    def digest(self) -> str:
        """Identifies all that is trained or fitted on."""
        parts = [(p.images.digest(), p.labels.tolist()) for p in (self.train, self.holdout)]
        return hashlib.sha256(ascii((self.class_names, parts)).encode()).hexdigest()


def _natural_order(name: ClassName) -> list[ClassName]:
    pieces = re.split("([0-9]+)", name) if isinstance(name, str) else [name]
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def _shape(config: Config, native: Shape) -> Shape:
    side = config.data.image_size
    channels = 3 if config.model.pretrained else min(3, native[2])
    return (side, side, channels) if side else (*native[:2], channels)


def _open(config: Config) -> Source:
    name, side = config.data.name, config.data.image_size
    if not is_folder(name):
        return open_source(name, (side, side, 3) if side else None)
    root = Path(name).expanduser()
    if side and config.model.pretrained:
        return folder_source(root, (side, side, 3))
    native = typical_shape(root, _LARGEST_AUTOMATIC_SIDE[config.model.stem])
    return folder_source(root, _shape(config, native))


class _Classes:
    """Turns each split's own labels into indices of the training classes."""

    def __init__(
        self, train_labels: np.ndarray, names: list[ClassName] | None, config: Config
    ) -> None:
        values = sorted(np.unique(train_labels).tolist(), key=_natural_order)
        known: dict[ClassName, ClassName] = (
            dict(enumerate(names)) if names else {v: v for v in values}
        )
        wanted = items(config.data.classes)
        if odd := set(wanted) - {str(name) for name in known.values()}:
            raise TuringError(f"data.classes: {config.data.name} has no class {min(odd)!r}")
        kept = [value for value, name in known.items() if not wanted or str(name) in wanted]
        if not 2 <= len(kept) <= _MOST_CLASSES:
            raise TuringError(
                f"training needs 2 to {_MOST_CLASSES:,} classes, "
                f"and {config.data.name} gives {len(kept)}"
            )
        self.names = [known[value] for value in kept]
        self.index = dict.fromkeys(known, -1) | {value: i for i, value in enumerate(kept)}

    def part(self, split: Split, role: str, shape: Shape) -> Part:
        assert split.labels is not None
        labels = split.labels.tolist()
        if odd := set(labels) - self.index.keys():
            raise TuringError(f"the {role} images have a class {min(odd)!r} that training lacks")
        indices = np.array([self.index[label] for label in labels], np.int64)
        paths = None if split.paths is None else np.array(split.paths)
        return Part(Images(split.pixels, shape), indices, paths)


def load_dataset(config: Config, source: Source | None = None) -> Dataset:
    """Read `data.name`, or `source` if given, and split it."""
    data = config.data
    seed = data.split_seed if data.split_seed >= 0 else config.seed
    own_images = source is not None or is_folder(data.name)
    source = source or _open(config)
    found = {role: source.read(role) for role in ("train", "val", "test")}
    raw = {role: s for role, s in found.items() if s and len(s.pixels) and s.labels is not None}
    if "train" not in raw:
        raise TuringError(f"{data.name} has no training images with labels")
    classes = _Classes(np.asarray(raw["train"].labels), source.class_names(), config)
    shape = _shape(config, raw["train"].pixels.shape[1:])
    parts = {role: classes.part(split, role, shape) for role, split in raw.items()}

    if "test" not in parts:
        kept, taken = splits.stratified_split(parts["train"].labels, _TEST_SHARE, seed, stream=3)
        parts["train"], parts["test"] = parts["train"].select(kept), parts["train"].select(taken)
    unseen = parts["test"].images.select(parts["test"].labels < 0)
    shares = splits.imbalance_shares(len(classes.names), data.imbalance)
    for role, part in parts.items():
        part = part.select(
            splits.thin(part.labels, shares[role == "test"] * (1 - data.removal), seed)
        )
        most = data.test_limit if role == "test" else data.train_limit
        parts[role] = part.select(splits.limit(len(part), most))

    train, shuffle = parts["train"], np.random.default_rng([seed, 6]).permutation
    if "val" in parts:
        holdout = parts["val"].select(shuffle(len(parts["val"])))
    elif own_images:
        kept, taken = splits.stratified_split(train.labels, data.holdout, seed, stream=4)
        train, holdout = train.select(kept), train.select(shuffle(taken))
    else:
        kept, taken = splits.holdout_split(len(train), data.holdout, seed)
        train, holdout = train.select(kept), train.select(taken)
    if len(train) < 2 or not len(parts["test"]):
        raise TuringError(f"{data.name} has too few images to both train and test on")
    return Dataset(classes.names, train, holdout, parts["test"], unseen)
