"""Sets of pictures or embeddings, with all that is known of each, and a log of those left out."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.errors import counted, some, warn
from turing_jax.runtime.tables import concatenated

ClassName = str | int  # a number where the source has no names

_CHUNK_BYTES = 2**24

_MEANINGS = {
    "copy": "[is a copy of another|are copies of others], and count[s|] once",
    "seen": "[has|have] fitted or calibrated the model, or [is a copy|are copies] of such, and "
    "[is|are] set aside",
    "same group": "share[s|] a group with training images, and [is|are] set aside",
    "two labels": "[is|are] one picture under two labels, and [is|are] set aside",
    "outlier": "lie[s|] far from all the others, and set[s|] no threshold",
    "discarded": "[was|were] discarded in a review, and [is|are] left out",
    "defective": "[was|were] labelled as not good, and [is|are] left out",  # up to format 7
    "unknown kind": "[is in|form] a cluster far from every class, and [is|are] set aside",
}


def set_aside_text(count: int, where: str, reason: str) -> str:
    return counted(count, f"{where} image[s] {_MEANINGS[reason]}")


def short_hashes(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(each).digest()[:8] for each in contents), "<i8")


class Images:
    """Some rows of an array that may be on disk: uint8 NHWC, resized as it is read, or vectors."""

    def __init__(
        self, pixels: Any, resizing: Preprocessing | None = None, rows: np.ndarray | None = None
    ) -> None:
        self.pixels, self.resizing = pixels, resizing
        self.rows = np.arange(pixels.shape[0]) if rows is None else rows
        self.image_shape = resizing.shape if resizing else pixels.shape[1:]
        self.shape = (len(self.rows), *self.image_shape)
        self.nbytes = math.prod(self.shape) * pixels.dtype.itemsize

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = self.rows[index]
        if self.resizing is None or self.resizing.leaves(self.pixels.shape[1:]):
            return np.asarray(self.pixels[rows])
        fitted = [self.resizing(self.pixels[row]) for row in np.ravel(rows)]
        return np.array(fitted, np.uint8).reshape(*np.shape(rows), *self.image_shape)

    def __add__(self, other: "Images") -> "Images":
        if other.pixels is self.pixels:
            return Images(self.pixels, self.resizing, np.r_[self.rows, other.rows])
        return Images(concatenated(self, other))

    def select(self, index: Any) -> "Images":
        return Images(self.pixels, self.resizing, self.rows[index])

    def chunks(self) -> Iterator[np.ndarray]:
        size = max(1, _CHUNK_BYTES // math.prod(self.image_shape))
        return (self[start : start + size] for start in range(0, len(self), size))

    def digest(self) -> str:
        """Identifies the stored pixels, so it does not change with Pillow's resampling."""
        total = hashlib.sha256()
        for chunk in Images(self.pixels, rows=self.rows).chunks():
            total.update(np.ascontiguousarray(chunk).data)
        return total.hexdigest()


def channel_moments(images: Images) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and standard deviation, in 0..1, from exact counts."""
    counts = sum(
        np.stack(
            [np.bincount(chunk[..., c].ravel(), minlength=256) for c in range(chunk.shape[-1])]
        )
        for chunk in images.chunks()
    )
    shares, levels = counts / np.sum(counts, axis=1, keepdims=True), np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt(np.maximum(shares @ levels**2 - mean**2, 1e-4))
    return tuple(mean.round(6).tolist()), tuple(std.round(6).tolist())


@dataclass(frozen=True, eq=False)
class Samples:
    """Each column has an entry for each sample, or is None if nothing is known of it."""

    images: Images
    labels: Any = None  # as given; once classes are known, their indices, and -1 for none
    names: Any = None
    groups: Any = None  # names of what no split may part; once identified, equal numbers
    group_names: Any = None  # those names, once identified
    copies: Any = None  # equal for copies of one sample
    sizes: Any = None  # each picture's own height and width
    patients: Any = None  # from DICOM files; "" for others
    folders: Any = None  # the folders between its class's and its file, as a path
    errors: Any = None  # why it could not be read, or ""
    sketches: Any = None  # by which near-copies are found
    given_labels: Any = None  # which for a model of one class name the kinds of defect
    products: Any = None  # for inspection of several; "" where its folder names none
    masks: Any = None  # the file that marks a picture's defect, or ""
    reviewed: Any = None  # whether it was labelled in a review, so that it is never an outlier
    rechecked: Any = None  # whether a review has given its label a second look
    train_only: Any = None  # whether it is no fair sample, so that it trains and does not calibrate
    sampled: Any = None  # whether it is of the traffic's random sample, and so fair after all
    root: Path | None = None  # where the names start, if they are files

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def hashes(self) -> np.ndarray:
        """Of the content as a model takes it."""
        return short_hashes(row.tobytes() for chunk in self.images.chunks() for row in chunk)

    def replace(self, rows: Any = slice(None), **columns: Any) -> "Samples":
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
        return self.replace(rows, images=self.images.select(rows), **columns)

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

    def in_order_of_content(self) -> "Samples":
        """So that the files' names decide nothing."""
        return self.select(np.argsort(self.hashes, kind="stable"))

    def completed(self, prefix: str = "") -> "Samples":
        """With a name, a group and a label for each; an unnamed one is called by its row."""
        rows = np.arange(len(self))
        defaults = {
            "names": np.strings.add(f"{prefix}row ", rows.astype(f"U{len(str(len(self)))}")),
            "groups": np.full(len(self), ""),
            "labels": np.full(len(self), -1),
            **dict.fromkeys(
                ("reviewed", "rechecked", "train_only", "sampled"), np.zeros(len(self), bool)
            ),
        }
        filled = self.replace(**{k: v for k, v in defaults.items() if vars(self)[k] is None})
        return filled.replace(groups=filled.groups.astype(str))

    def own_size(self, row: int | np.integer) -> tuple[int, int]:
        """The height and width of the picture as it was given."""
        size = self.images.pixels.shape[1:3] if self.sizes is None else self.sizes[row].tolist()
        return tuple(size)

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


class Exclusion(NamedTuple):
    path: str
    set: str
    reason: str
    same_as: str = ""


class ExclusionLog(list[Exclusion]):
    """What was merged or set aside, and why. Each entry is said once, and can be listed."""

    def add(self, names: np.ndarray, where: str, reason: str, same_as: object = "") -> None:
        pairs = np.column_stack(np.broadcast_arrays(names, np.asarray(same_as))).tolist()
        self.extend(Exclusion(name, where, reason, other) for name, other in pairs)
        if pairs:
            listed = some([f"{name} (as {other})" if other else name for name, other in pairs], 3)
            warn(f"{set_aside_text(len(pairs), where, reason)}: {listed}")

    def without(self, samples: Samples, unwanted: np.ndarray, where: str, reason: str) -> Samples:
        self.add(samples.names[unwanted], where, reason)
        return samples.select(~unwanted)

    def counts(self) -> dict[str, dict[str, int]]:
        found: dict[str, dict[str, int]] = {}
        for remark in self:
            reasons = found.setdefault(remark.set, {})
            reasons[remark.reason] = reasons.get(remark.reason, 0) + 1
        return found

    def table(self) -> list[list[Any]]:
        return [list(Exclusion._fields), *map(list, self)]
