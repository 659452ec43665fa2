"""The OOD sets of a run, each in one or more parts that are scored separately."""

import os
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from turing_jax.data.datasets import NAMED, is_folder, is_published
from turing_jax.data.datasets.public import CORRUPTED, corrupted_parts
from turing_jax.data.image_sets import Images
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.images.rules import NEW_RULES
from turing_jax.data.ledger import Ledger
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Samples
from turing_jax.data.seen import Seen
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
        rules = images.resizing.rules if images.resizing else NEW_RULES
        as_stored = Preprocessing((height, width, min(3, channels)), rules=rules)
        stored = Images(images.pixels, as_stored, images.rows)
        return Samples(Images(self.change(stored[:]), images.resizing), self.samples.labels)


def open_parts(given: Any, reader: Reader) -> Iterator[OodPart]:
    if isinstance(given, str) and given.split(":")[0] in CORRUPTED:
        for part, pixels in corrupted_parts(given):
            yield OodPart(part, Samples(Images(pixels, cast(Preprocessing, reader))))
    else:
        yield OodPart("", reader.read(given, role="strays"))


def fresh_parts(
    parts: list[OodPart], name: str, seen: Seen, reader: Reader, ledger: Ledger
) -> list[OodPart]:
    """Less what the model has seen. Near-copies are not sought in a published set."""
    seen, kept = seen.exact_only() if is_published(name) else seen, []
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
