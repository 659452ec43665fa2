"""Sources that are NumPy arrays: in memory, in .npy files, or in MedMNIST's .npz layout."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from turing_jax.data.image_sets import Images, as_labels, as_pixels
from turing_jax.data.samples import Samples, Source
from turing_jax.errors import TuringError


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
