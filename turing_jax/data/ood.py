"""The OOD sets of a run, each in one or more parts that are scored separately."""

import os
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from turing_jax.config import Config, items, needs_of, suggestion
from turing_jax.data import openood, published, splits
from turing_jax.data.dataset import Dataset
from turing_jax.data.images import Images
from turing_jax.data.ledger import Ledger
from turing_jax.data.pictures import Preprocessing
from turing_jax.data.readers import Pictures, Reader
from turing_jax.data.samples import Samples
from turing_jax.data.seen import Seen
from turing_jax.data.shifts import SHIFTS, shifted
from turing_jax.data.sources import NAMED, is_folder, is_openood, is_published
from turing_jax.data.true_masks import with_true_masks
from turing_jax.errors import TuringError

GENERATED = "generated_shifts"
UNSEEN = "unseen_classes"


@dataclass(frozen=True)
class OodPart:
    name: str  # "corruption/severity", or "" where the set is one piece
    samples: Samples  # labelled only where the classes are the model's own
    change: Callable[[np.ndarray], np.ndarray] | None = None

    def load(self) -> Samples:
        if self.change is None:
            return self.samples
        # A shift is made at the stored size: the sensor comes before the resize.
        images = self.samples.images
        height, width, channels = images.pixels.shape[1:]
        stored = Images(
            images.pixels, Preprocessing((height, width, min(3, channels))), images.rows
        )
        return Samples(Images(self.change(stored[:]), images.resizing), self.samples.labels)


def _generated(config: Config, dataset: Dataset) -> Iterator[OodPart]:
    if not len(dataset.test):
        raise TuringError("data.shifts changes test images, and there is no test split")
    test = dataset.test.select(splits.limit(len(dataset.test), config.eval.shift_images))
    for name in SHIFTS if config.data.shifts == "all" else items(config.data.shifts):
        if name not in SHIFTS:
            raise TuringError(f"data.shifts: no shift {name}{suggestion(name, [*SHIFTS, 'all'])}")
        for severity in range(1, 6):
            change = partial(shifted, name=name, severity=severity)
            yield OodPart(f"{name}/{severity}", test, change)


def open_parts(given: Any, reader: Reader) -> Iterator[OodPart]:
    if isinstance(given, str) and given.split(":")[0] in published.CORRUPTED:
        for part, pixels in published.corrupted_parts(given):
            yield OodPart(part, Samples(Images(pixels, Preprocessing(**vars(reader)))))
    else:
        yield OodPart("", reader.read(given, role="strays"))


def fresh_parts(
    parts: list[OodPart], name: str, seen: Seen, reader: Reader, ledger: Ledger, config: Config
) -> list[OodPart]:
    """Less what the model has seen. Near-copies are not sought in a published set, nor for
    inspection, where a defective picture is all but a copy of a good one."""
    exact = is_published(name) or needs_of(config).patchwise
    seen, kept = Seen(seen.hashes) if exact else seen, []
    for part in parts:
        unlabelled = part.samples.but(labels=None).completed()
        held = seen.holds(unlabelled, reader)
        ledger.add(unlabelled.names[held], name, "seen")
        kept += [] if held.all() else [OodPart(part.name, part.samples.select(~held))]
    if not kept:
        warnings.warn(f"nothing is left of {name}, so it has no figures", stacklevel=2)
    return kept


def report_name(name: str, taken: Container[str]) -> str:
    path = Path(name).expanduser()
    if is_folder(name):
        name = path.resolve().name
    elif name not in NAMED and path.is_file():
        name = path.stem
    # A name in another encoding is spelt out, since it goes into JSON, archives and plots.
    name = os.fsencode(name).decode(errors="backslashreplace").replace("\\", "_")
    # "test" is a common folder name, and is taken in scores.npz.
    name = "test_ood" if name == "test" else name
    if name in taken:
        raise TuringError(f"two OOD sets would both be reported as {name}; rename one")
    return name


def with_masks(sets: dict[str, list[OodPart]], config: Config) -> dict[str, list[OodPart]]:
    """For inspection, find and check the masks of the defects."""
    if not needs_of(config).patchwise:
        return sets
    return {
        name: [p if p.change else replace(p, samples=with_true_masks(p.samples)) for p in parts]
        for name, parts in sets.items()
    }


def load_ood(config: Config, dataset: Dataset) -> dict[str, list[OodPart]]:
    """Open every OOD set, so that a missing one is found before training."""
    data = config.data
    sets = {GENERATED: list(_generated(config, dataset))} if data.shifts else {}
    lists = openood.ood_lists(Path(data.name).expanduser()) if is_openood(data.name) else {}
    for name, path in lists.items():
        listing = openood.read_ood_list(path).limited(0, data.test_limit)
        parts = [OodPart("", cast(Samples, listing.read("test", cast(Pictures, dataset.reader))))]
        exact = Seen(dataset.seen.hashes)
        sets[name] = fresh_parts(parts, name, exact, dataset.reader, dataset.ledger, config)
    names = [name for name in items(data.ood) if name not in lists]
    if len(dataset.class_names) == 1 and len(dataset.unseen) and UNSEEN not in names:
        names.append(UNSEEN)
    for name in names:
        key, parts = report_name(name, sets), []
        unseen = [OodPart("", dataset.unseen)]
        for part in unseen if name == UNSEEN else open_parts(name, dataset.reader):
            if not len(part.samples):
                raise TuringError(f"data.ood: {name} holds no images")
            same_task = {data.name, name} <= published.ORGAN_SETS and not data.classes
            samples = part.samples.select(splits.limit(len(part.samples), data.test_limit))
            parts.append(OodPart(part.name, samples if same_task else samples.but(labels=None)))
        sets[key] = fresh_parts(parts, key, dataset.seen, dataset.reader, dataset.ledger, config)
    return with_masks(sets, config)
