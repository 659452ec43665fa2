"""From what users hand to a model to its `Samples`: the readers of pictures and embeddings."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from turing_jax.data.arrays import as_labels, check_no_wild_row, for_each_frame, read_numpy
from turing_jax.data.cache import try_decoding
from turing_jax.data.datasets import is_folder, is_listed, open_listing, open_source
from turing_jax.data.discovery.folders import UnclearLayout, unlabelled_pictures
from turing_jax.data.discovery.manifest import Entry, Hints, Listing, as_inputs, is_path, readable
from turing_jax.data.duplicates import FARTHEST, SKETCH_SIZE, sketch
from turing_jax.data.images.decode import FileBytes
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.samples import Images, Samples, Source
from turing_jax.errors import TuringError
from turing_jax.runtime.devices import on_cpu
from turing_jax.runtime.process import note, one_ahead
from turing_jax.runtime.storage import local_path

_SMALLEST_SKETCHED = 16  # pixels a side; smaller pictures are too often alike
_STRIP = 2  # times as long as wide

MOST_DIMS = 16_384
_NEAR_COPY = 0.09  # of the usual distance between two rows of a class
_LARGEST_VALUE, _SKETCHED_DIMS = 1e12, 96


class Reader:
    shape: tuple[int, ...]  # of one sample, as the model takes it
    input_name: str
    dtype: type

    def stream(self, given: Any, size: int) -> Iterator[Samples]:
        """Yield `size` at a time, and at least once. What cannot be read has an error."""
        raise NotImplementedError

    def _whole(self, given: Any, role: str, hints: Hints) -> Samples | None:
        raise NotImplementedError

    def read(
        self,
        given: Any,
        labels: Any = None,
        groups: Any = None,
        role: str = "test",
        hints: Hints | None = None,
    ) -> Samples:
        """Read all, or name what cannot be. Of a set that is split, `role` or else the test split.

        The roles "val" and "strays" need no labels.
        """
        samples = self._whole(given, role if labels is None else "", hints or Hints())
        if not samples:
            raise TuringError("there are no images" + f" in {given}" * is_path(given))
        for name, column in {"labels": labels, "groups": groups}.items():
            if column is not None:
                column = for_each_frame(column, samples.names, len(samples), name)
                samples = samples.replace(**{name: column})
        return samples

    def sketches(self, samples: Samples) -> np.ndarray:
        """(samples, views, dims): near-copies are near in at least one view."""
        raise NotImplementedError

    def sketches_of(self, samples: Samples) -> np.ndarray:
        return self.sketches(samples) if samples.sketches is None else samples.sketches

    def views(self, sketches: np.ndarray) -> np.ndarray:
        """Those that copies are sought in, as (views, samples, dims)."""
        return sketches.swapaxes(0, 1)

    def farthest(self, view: np.ndarray, labels: np.ndarray) -> float:
        """How far apart, in one view, near-copies can be."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pictures(Preprocessing, Reader):
    input_name, dtype = "pixels", np.uint8

    def inputs(self, given: Any) -> Iterator[Entry]:
        return as_inputs(given, self.shape, deep=self.levels is not None)

    def _decoded(self, chunk: list[Entry]) -> Samples:
        results = iter(try_decoding([each.item for each in chunk if not each.error], self))
        pixels, sizes = np.zeros((len(chunk), *self.shape), np.uint8), np.ones((len(chunk), 2), int)
        errors = [""] * len(chunk)
        for row, each in enumerate(chunk):
            if isinstance(result := each.error or next(results), tuple):
                pixels[row], sizes[row] = result
            else:
                errors[row] = str(result)
        names = np.array([each.name for each in chunk], str)
        return Samples(Images(pixels), names=names, sizes=sizes, errors=np.array(errors, str))

    def stream(self, given: Any, size: int) -> Iterator[Samples]:
        """Beside an accelerator the cores are free, and decode the next chunk meanwhile."""
        remaining = self.inputs(given)
        first, later = list(islice(remaining, size)), iter(lambda: [*islice(remaining, size)], [])
        yield from (map if on_cpu() else one_ahead)(self._decoded, chain([first], later))

    def _whole(self, given: Any, role: str, hints: Hints) -> Samples | None:
        if is_path(given) and role and is_listed(str(given)):
            return self._listed(str(given), role, hints)
        if is_path(given) and role:
            return self._named(str(given), role)
        samples = Listing({"test": readable(self.inputs(given))}).read("test", self)
        return samples and samples.replace(groups=None)

    def _named(self, name: str, role: str) -> Samples | None:
        source = open_source(name, self)
        if not (found := role == "val" and source.read(role) or source.read("test")):
            return None
        named = role != "strays" and found.labels is not None and source.class_names()
        labels = np.array(named)[found.labels] if named else found.labels
        resizing = self if found.sizes is None else None  # one with sizes is resized already
        return found.replace(images=Images(found.images.pixels, resizing), labels=labels)

    def _listed(self, name: str, role: str, hints: Hints) -> Samples | None:
        if role == "strays" and is_folder(name):
            return unlabelled_pictures(local_path(name)).read("test", self)
        try:
            listing = open_listing(name, hints)
        except UnclearLayout:
            if role != "val":
                raise
            listing = unlabelled_pictures(local_path(name))
        note(listing.describe())
        role = next(each for each in (role, "test", "val", "train") if each in listing.splits)
        if len(listing.splits) > 1:
            note(f"Only its {role} split is used")
        return listing.read(role, self)

    def sketches(self, samples: Samples) -> np.ndarray:
        views = 2 if min(self.shape[:2]) >= _SMALLEST_SKETCHED else 0
        found = np.empty((len(samples), views, SKETCH_SIZE), np.float16)
        for row in range(len(samples) if views else 0):
            found[row] = sketch(self.unframed(samples, row))
        return found

    def unframed(self, samples: Samples, row: int) -> np.ndarray:
        left, top, right, bottom = np.maximum(self.box(*samples.own_size(row)), 0)
        return samples.images[row][top:bottom, left:right]

    def views(self, sketches: np.ndarray) -> np.ndarray:
        """The middle of a strip is too little of it to go by."""
        is_strip = max(self.shape[:2]) > _STRIP * min(self.shape[:2])
        return super().views(sketches)[: 1 if is_strip else None]

    def farthest(self, view: np.ndarray, labels: np.ndarray) -> float:
        return FARTHEST


def _as_arrays(features: Any) -> list[np.ndarray]:
    """Take (N, D) numbers, or a list of such from shallow to deep."""
    try:
        several = isinstance(features, list | tuple) and len(features) and np.ndim(features[0]) > 1
        with np.errstate(over="ignore"):
            arrays = [
                np.asarray(each, np.float32) for each in (features if several else [features])
            ]
    except (TypeError, ValueError, RuntimeError) as error:
        raise TuringError(f"the features must be arrays of numbers: {error}") from error
    shapes = ", ".join(str(array.shape) for array in arrays)
    if any(array.ndim != 2 or len(array) != len(arrays[0]) for array in arrays):
        raise TuringError(f"the features have shape {shapes}, not (N, D) with one N for all")
    if not all(0 < array.shape[1] <= MOST_DIMS for array in arrays):
        raise TuringError(f"the features have shape {shapes}; D must be 1 to {MOST_DIMS:,}")
    return arrays


def _in_file(path: Path) -> dict[str, Any]:
    found = read_numpy(path, ("features", "labels", "groups"))
    if isinstance(found, dict) and "features" not in found:
        raise TuringError(f"{path} has no array called features")
    return found if isinstance(found, dict) else {"features": found}


def holds_features(name: str) -> bool:
    path = Path(name).expanduser()
    if path.suffix.lower() not in (".npy", ".npz") or not path.is_file():
        return False
    found = read_numpy(path, ("features",))
    return bool(found) if isinstance(found, dict) else found.ndim == 2


@dataclass(frozen=True)
class Vectors(Reader):
    sizes: tuple[int, ...]  # of each depth, from shallow to deep
    input_name, dtype = "features", np.float32

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (sum(self.sizes),)

    @classmethod
    def source(cls, given: Any, labels: Any = None, groups: Any = None) -> Source:
        """Embeddings to train on, with the reader that they call for."""
        arrays = _as_arrays(_in_file(local_path(given))["features"] if is_path(given) else given)
        reader = cls(tuple(array.shape[1] for array in arrays))
        samples = reader.read(given, labels, groups)
        return Source(lambda role: samples if role == "train" else None, reader=reader)

    def _rows(self, columns: dict[str, Any], path: str, strict: bool = False) -> Samples:
        """Rows that no float32 arithmetic could take have an error, and are zeros."""
        arrays = _as_arrays(columns.pop("features"))
        if tuple(array.shape[1] for array in arrays) not in (self.sizes, self.shape):
            shapes = ", ".join(str(array.shape) for array in arrays)
            raise TuringError(
                f"the features have shape {shapes}, but the model's sizes are {self.sizes}"
            )
        rows = np.concatenate(arrays, axis=1)
        if strict and len(bad := np.flatnonzero(~np.isfinite(rows).all(1))):
            raise TuringError(f"the features hold NaN or infinity, first in row {bad[0]}")
        errors = [""] * len(rows)
        for row in np.flatnonzero(~(abs(rows) <= _LARGEST_VALUE).all(1)):
            errors[row] = f"row {row} holds NaN, or a value past the limit of {_LARGEST_VALUE:g}"
            rows[row] = 0
        names = np.array([path and f"{path}[{row}]" for row in range(len(rows))], str)
        columns = {
            key: as_labels(value, len(rows), f"{path}: {key}") for key, value in columns.items()
        }
        return Samples(Images(rows), names=names, errors=np.array(errors, str), **columns)

    def _sent(self, file: FileBytes) -> Samples:
        """An .npy file's rows, or one with its error. An archive could unpack to any size."""
        try:
            array = np.lib.format.read_array(io.BytesIO(file.content))
            return self._rows({"features": np.atleast_2d(array)}, file.filename)
        except Exception as error:  # A header is parsed as Python, which raises every kind.
            cause = str(error) if isinstance(error, TuringError) else "it is no .npy file"
        names, errors = np.array([[file.filename], [f"cannot read the features: {cause}"]])
        return Samples(Images(np.zeros((1, *self.shape), np.float32)), names=names, errors=errors)

    def _each(self, given: Any) -> Iterator[Samples]:
        files = [given] if is_path(given) else given if isinstance(given, list) else []
        if files and all(isinstance(file, FileBytes) for file in files):
            return map(self._sent, files)
        if files and all(map(is_path, files)):
            return (self._rows(_in_file(local_path(path)), path) for path in files)
        return iter([self._rows({"features": given}, "", strict=True)])

    def stream(self, given: Any, size: int) -> Iterator[Samples]:
        for samples in self._each(given):
            for start in range(0, max(1, len(samples)), size):
                yield samples.select(slice(start, start + size))

    def _whole(self, given: Any, role: str, hints: Hints) -> Samples | None:
        first, *others = self._each(given)
        if not (samples := sum(others, first)):
            return None
        if any(samples.errors):
            raise TuringError(f"in the features, {next(filter(None, samples.errors))}")
        if role != "strays":
            chunks = samples.images.chunks()
            check_no_wild_row(np.concatenate([abs(each).max(1) for each in chunks]), "features")
        return samples if all(samples.names) else samples.replace(names=None)

    def sketches(self, samples: Samples) -> np.ndarray:
        # A random projection keeps distances well enough for a test this coarse.
        directions = np.random.RandomState(0).standard_normal((*self.shape, _SKETCHED_DIMS))
        wide, parts = self.shape[0] > _SKETCHED_DIMS, samples.images.chunks()
        return np.concatenate([x @ np.float32(directions) if wide else x for x in parts])[:, None]

    def farthest(self, view: np.ndarray, labels: np.ndarray) -> float:
        shuffled = np.random.default_rng(0).permutation(len(view))
        by_class = view[shuffled[np.argsort(labels[shuffled], kind="stable")]]
        distances = np.linalg.norm(by_class - np.roll(by_class, 1, 0), axis=1)
        return _NEAR_COPY * float(np.median(distances))
