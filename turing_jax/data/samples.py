"""A set of pictures or embeddings, with all that is known of each."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from turing_jax.data.image_sets import ClassName, Images


@dataclass(frozen=True, eq=False)
class Samples:
    """Each column has an entry for each sample, or is None if nothing is known of it."""

    images: Images
    labels: Any = None  # as given; once classes are known, their indices, and -1 for none
    names: Any = None
    groups: Any = None  # names of what no split may part; once identified, equal numbers
    copies: Any = None  # equal for copies of one sample
    sizes: Any = None  # each picture's own height and width
    patients: Any = None  # from DICOM files; "" for others
    errors: Any = None  # why it could not be read, or ""
    sketches: Any = None  # by which near-copies are found
    kinds: Any = None  # the labels as given, which for a model of one class name the defects
    masks: Any = None  # the file that marks a picture's defect, or ""
    vouched: Any = None  # whether it was labelled in a review, so that it is never an outlier
    picked: Any = None  # whether it is no fair sample, so that it trains and does not calibrate
    root: Path | None = None  # where the names start, if they are files

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def hashes(self) -> np.ndarray:
        """Of the content as a model takes it."""
        rows = (row for chunk in self.images.chunks() for row in chunk)
        return np.frombuffer(
            b"".join(hashlib.sha256(r.tobytes()).digest()[:8] for r in rows), "<i8"
        )

    def but(self, rows: Any = slice(None), **columns: Any) -> "Samples":
        """The same content with other columns, so that it is not hashed again."""
        changed = replace(self, **columns)
        if "hashes" in vars(self):
            vars(changed)["hashes"] = self.hashes[rows]
        return changed

    def _columns(self) -> dict[str, Any]:
        names = (each.name for each in fields(self) if each.name not in ("images", "root"))
        return {name: getattr(self, name) for name in names}

    def select(self, rows: Any) -> "Samples":
        known = {name: column for name, column in self._columns().items() if column is not None}
        columns = {name: column[rows] for name, column in known.items()}
        return self.but(rows, images=self.images.select(rows), **columns)

    def __add__(self, other: "Samples") -> "Samples":
        """Their numbers of groups and copies must come from one identification."""
        if not len(other):
            return self
        pairs = {name: (column, getattr(other, name)) for name, column in self._columns().items()}
        columns = {
            name: None if a is None or b is None else np.concatenate([a, b])
            for name, (a, b) in pairs.items()
        }
        joined = Samples(self.images + other.images, root=self.root, **columns)
        if "hashes" in vars(self):
            vars(joined)["hashes"] = np.r_[self.hashes, other.hashes]
        return joined

    def completed(self, prefix: str = "") -> "Samples":
        """With a name, a group and a label for each; an unnamed one is called by its row."""
        rows = np.arange(len(self))
        defaults = {
            "names": np.strings.add(f"{prefix}row ", rows.astype(f"U{len(str(len(self)))}")),
            "groups": np.full(len(self), ""),
            "labels": np.full(len(self), -1),
            **dict.fromkeys(("vouched", "picked"), np.zeros(len(self), bool)),
        }
        filled = self.but(**{k: v for k, v in defaults.items() if vars(self)[k] is None})
        return filled.but(groups=filled.groups.astype(str))

    def own_size(self, row: int | np.integer) -> tuple[int, int]:
        """The height and width of the picture as it was given."""
        return tuple(
            self.images.pixels.shape[1:3] if self.sizes is None else self.sizes[row].tolist()
        )

    def picture(self, row: int | np.integer) -> np.ndarray | None:
        """Pixels to show; embeddings have none."""
        stored = self.images.pixels[self.images.rows[row]]
        if stored.ndim != 3:
            return None
        resizing, transparent = self.images.resizing, stored.shape[-1] == 4
        return np.asarray(resizing.whole(stored)) if resizing and transparent else stored


@dataclass(frozen=True)
class Source:
    """A data set whose splits are read on demand: an OOD set needs only its test files."""

    read: Callable[[str], Samples | None]  # "train", "val" or "test"; None where there is none
    class_names: Callable[[], list[ClassName] | None] = lambda: None
    reader: Any = None  # for a source that needs no pictures' reader
