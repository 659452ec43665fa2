"""The OOD sets of a run, each in one or more parts that are scored separately."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from turing_jax.config import Config, items, suggestion
from turing_jax.data import published, splits
from turing_jax.data.dataset import Dataset
from turing_jax.data.folders import unlabelled_pictures
from turing_jax.data.images import Images
from turing_jax.data.shifts import SHIFTS, shifted
from turing_jax.data.sources import NAMED, is_folder, open_source
from turing_jax.errors import TuringError

GENERATED = "generated_shifts"
UNSEEN = "unseen_classes"


@dataclass(frozen=True)
class OodPart:
    name: str  # "corruption/severity", or "" where the set is one piece
    images: Images
    labels: np.ndarray | None = None  # only where the classes are the model's own
    change: Callable[[np.ndarray], np.ndarray] | None = None

    def load(self) -> Images:
        if self.change is None:
            return self.images
        # A shift is made at the stored size: the sensor comes before the resize.
        stored = Images(self.images.pixels, rows=self.images.rows)[:]
        return Images(self.change(stored), self.images.image_shape)


def _generated(config: Config, dataset: Dataset) -> Iterator[OodPart]:
    test = dataset.test.select(splits.limit(len(dataset.test), config.eval.shift_images))
    for name in SHIFTS if config.data.shifts == "all" else items(config.data.shifts):
        if name not in SHIFTS:
            raise TuringError(f"data.shifts: no shift {name}{suggestion(name, [*SHIFTS, 'all'])}")
        for severity in range(1, 6):
            change = partial(shifted, name=name, severity=severity)
            yield OodPart(f"{name}/{severity}", test.images, test.labels, change)


def _parts(name: str, config: Config, dataset: Dataset) -> Iterator[OodPart]:
    shape = dataset.test.images.image_shape
    if name == UNSEEN:
        yield OodPart("", dataset.unseen)
    elif name.split(":")[0] in published.CORRUPTED:
        for part, pixels in published.corrupted_parts(name):
            yield OodPart(part, Images(pixels, shape))
    elif is_folder(name):
        yield OodPart("", Images(unlabelled_pictures(Path(name).expanduser(), shape)))
    else:
        source = open_source(name, shape)
        test = source.read("test")
        if test is None:
            raise TuringError(f"{name} has no test images (in an .npz file: test_images)")
        same_task = {name, config.data.name} <= published.ORGAN_SETS and not config.data.classes
        yield OodPart("", Images(test.pixels, shape), test.labels if same_task else None)


def _report_name(name: str) -> str:
    if is_folder(name):
        return Path(name).expanduser().resolve().name
    return Path(name).stem if name not in NAMED and Path(name).expanduser().is_file() else name


def load_ood(config: Config, dataset: Dataset) -> dict[str, list[OodPart]]:
    """Open every OOD set, so that a missing one is found before training."""
    sets = {GENERATED: list(_generated(config, dataset))} if config.data.shifts else {}
    for name in items(config.data.ood):
        key = _report_name(name)
        # "test" is a common folder name, and is taken in scores.npz.
        key = "test_ood" if key == "test" else key
        if key in sets:
            raise TuringError(f"data.ood: two sets would both be reported as {key}; rename one")
        sets[key] = []
        for part in _parts(name, config, dataset):
            if not len(part.images):
                raise TuringError(f"data.ood: {name} holds no images")
            rows = splits.limit(len(part.images), config.data.test_limit)
            labels = None if part.labels is None else part.labels[rows]
            sets[key].append(OodPart(part.name, part.images.select(rows), labels))
    return sets
