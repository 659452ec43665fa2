"""The reader of a user's own embeddings."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from turing_jax.data.arrays import read_numpy
from turing_jax.data.discovery.manifest import Hints, is_path
from turing_jax.data.image_sets import Images, as_labels
from turing_jax.data.images.decode import FileBytes
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Samples, Source
from turing_jax.errors import TuringError
from turing_jax.runtime.storage import local_path

MOST_DIMS = 16_384
_NEAR_COPY = 0.09  # of the usual distance between two rows of a class
_LARGEST_VALUE, _MOST_OVER_TYPICAL, _SKETCHED_DIMS = 1e12, 1000, 96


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
        largest = np.concatenate([abs(chunk).max(1) for chunk in samples.images.chunks()])
        wild = np.flatnonzero(
            largest > _MOST_OVER_TYPICAL * np.quantile(largest, 0.9, method="lower")
        )
        if len(wild) and role != "strays":
            raise TuringError(
                f"in the features, row {wild[0]} holds {largest[wild[0]]:.3g}, over "
                f"{_MOST_OVER_TYPICAL} times what other rows do; mend it, or leave it out"
            )
        return samples if all(samples.names) else samples.but(names=None)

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
