"""Users' arrays, checked: in memory, in .npy files, or in MedMNIST's .npz layout."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from itertools import pairwise
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from turing_jax.data.images.decode import FRAME
from turing_jax.data.samples import Images, Samples, Source
from turing_jax.errors import TuringError

_MOST_OVER_TYPICAL = 1000


def read_numpy(path: Path, keys: tuple[str, ...] = ()) -> Any:
    """Return a memory-mapped .npy array, or those of `keys` that an .npz file has."""
    if path.exists() and not path.is_file():
        raise TuringError(f"{path} is a pipe, a device or a folder, and no file")
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return {key: loaded[key] for key in keys if key in loaded}
    except (MemoryError, OverflowError) as error:
        raise TuringError(f"{path} is damaged, or states more rows than memory holds") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TuringError(f"{path} is damaged, or is not a NumPy file of numbers") from error


def split_of(arrays: Mapping[str, Any], split: str, name: str) -> Samples | None:
    if arrays.get(f"{split}_images") is None:
        return None
    pixels = as_pixels(arrays[f"{split}_images"], f"{name}: {split}_images")
    labels = arrays.get(f"{split}_labels")
    groups = arrays.get(f"{split}_groups")
    return Samples(
        Images(pixels),
        None if labels is None else as_labels(labels, len(pixels), f"{name}: {split}_labels"),
        groups=None if groups is None else as_labels(groups, len(pixels), f"{name}: groups"),
    )


def read_array_file(path: Path, split: str) -> Samples | None:
    """An .npy file is test images without labels."""
    loaded = read_numpy(path, tuple(f"{split}_{key}" for key in ("images", "labels", "groups")))
    if isinstance(loaded, np.ndarray):
        return Samples(Images(as_pixels(loaded, str(path)))) if split == "test" else None
    return split_of(loaded, split, str(path))


def array_source(arrays: Mapping[str, Any]) -> Source:
    return Source(lambda split: split_of(arrays, split, "the arrays"))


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


def check_no_wild_row(largest: np.ndarray, name: str) -> None:
    """`largest` has each row's largest magnitude. One wild row would decide every mean."""
    wild = np.flatnonzero(largest > _MOST_OVER_TYPICAL * np.quantile(largest, 0.9, method="lower"))
    if len(wild):
        raise TuringError(
            f"in the {name}, row {wild[0]} holds {largest[wild[0]]:.3g}, over "
            f"{_MOST_OVER_TYPICAL} times what other rows do; mend it, or leave it out"
        )


def _label(value: Any, row: int, name: str) -> Any:
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # a scalar tensor
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or str(value) in ("nan", "<NA>", "NaT") and not isinstance(value, str):
        raise TuringError(f"{name} has no label at row {row}, only {value}")
    return value if isinstance(value, str | Number | np.generic) else str(value)


def as_labels(array: Any, count: int, name: str) -> np.ndarray:
    """Return one label for each image: whole numbers or names."""
    array = list(array) if isinstance(array, Iterator) else array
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
