"""Sets of images, and checking the arrays that users hand us."""

import hashlib
import math
import re
from collections.abc import Iterator
from itertools import pairwise
from numbers import Number
from typing import Any

import numpy as np

from turing_jax.data.images.decode import FRAME
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.errors import TuringError
from turing_jax.runtime.tables import concatenated

ClassName = str | int  # a number where the source has no names

_CHUNK_BYTES = 2**24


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


def as_pixels(array: Any, name: str, deep: bool = False) -> np.ndarray:
    """Return uint8 (N, H, W, C), or say why the array cannot be taken for images.

    With `deep`, uint16 is kept as it is.
    """
    array = np.asanyarray(array)
    if array.dtype.kind == "f":
        raise TuringError(
            f"{name} holds floats, but pixels must be uint8 from 0 to 255; "
            "for values in 0..1, use (x * 255).round().astype('uint8')"
        )
    if array.dtype.kind not in "iu":
        raise TuringError(f"{name} has dtype {array.dtype}, but pixels must be uint8")
    shape = array.shape
    if array.ndim == 2 or (array.ndim == 3 and shape[-1] in (1, 3, 4)):
        array = array[None]
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4):
        first = array.ndim == 4 and shape[1] in (1, 3, 4)
        hint = "; it looks channel-first, so use x.transpose(0, 2, 3, 1)" if first else ""
        raise TuringError(f"{name} has shape {shape}, not (N, H, W) or (N, H, W, 1, 3 or 4){hint}")
    if 0 in array.shape[1:]:
        raise TuringError(f"{name} has shape {shape}, so its images have no pixels")
    if deep and array.dtype == np.uint16:
        return array
    if array.dtype != np.uint8 and array.size and not 0 <= array.min() <= array.max() <= 255:
        raise TuringError(f"{name} has values outside 0..255; scale them to uint8")
    return array.astype(np.uint8, copy=False)


def _label(value: Any, row: int, name: str) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or str(value) in ("nan", "<NA>", "NaT") and not isinstance(value, str):
        raise TuringError(f"{name} has no label at row {row}, only {value}")
    return value if isinstance(value, str | Number | np.generic) else str(value)


def as_labels(array: Any, count: int, name: str) -> np.ndarray:
    """Return one label for each image: whole numbers or names."""
    # As objects, or NumPy would turn a NaN among names into the name "nan".
    labels = np.asarray(array, None if hasattr(array, "dtype") else object)
    if labels.shape not in ((count,), (count, 1)):
        raise TuringError(
            f"{name} has shape {labels.shape}, but needs one label for each of {count}"
        )
    labels = labels.reshape(count)
    if labels.dtype.kind in "SO":
        labels = np.array([_label(value, row, name) for row, value in enumerate(labels)])
    if labels.dtype.kind in "UT":
        blank = [row for row, label in enumerate(labels.tolist()) if not label.strip()]
        if blank and not name.endswith("groups"):  # a picture may be in no group
            raise TuringError(f"{name} has no label at row {blank[0]}, only blank text")
        return np.array(labels.tolist(), str)
    if not np.isfinite(labels).all() or (labels != labels.astype(np.int64)).any():
        raise TuringError(f"{name} must be whole numbers or names")
    return labels.astype(np.int64)


def for_each_frame(values: Any, names: Any, count: int, name: str) -> np.ndarray:
    """`as_labels`, where a file of several frames may have one value for them all."""
    frames = [re.match(FRAME, each) for each in ([] if names is None else names)]
    later = [bool(a and b and a[1] == b[1] and int(a[2]) < int(b[2])) for a, b in pairwise(frames)]
    if any(later) and np.shape(values)[:1] != (count,):
        files = np.cumsum([0, *np.logical_not(later)])
        return as_labels(values, files[-1] + 1, name)[files]
    return as_labels(values, count, name)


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
