"""A folder of class folders as a source, with or without train/, val/ and test/ above them."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from turing_jax.data.cache import decoded
from turing_jax.data.images import Source, Split
from turing_jax.data.pictures import Shape, find_pictures, is_clutter, read_picture
from turing_jax.errors import TuringError

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_SAMPLED_FOR_SHAPE = 200


def _split_folders(root: Path) -> dict[str, Path]:
    children = {
        path.name.lower(): path
        for path in root.iterdir()
        if path.is_dir() and not is_clutter(path.name) and any(find_pictures(path))
    }
    splits = {
        split: children[name]
        for split, names in _SPLIT_NAMES.items()
        for name in names
        if name in children
    }
    # "train" is also a vehicle: it is a split only if it holds folders, or has only split siblings.
    nested = any(
        Path(picture).parent != folder
        for folder in splits.values()
        for picture in find_pictures(folder)
    )
    return splits if splits and (nested or len(splits) == len(children)) else {"train": root}


def _class_of(path: str, folder: Path) -> str | None:
    parts = Path(os.path.relpath(path, folder)).parts
    # macOS stores accents decomposed, and other systems composed.
    return unicodedata.normalize("NFC", parts[0]) if len(parts) > 1 else None


def typical_shape(root: Path, most: int) -> Shape:
    """Judge from a sample: the pictures' own size if they share a small one, or else a square."""
    paths = list(find_pictures(_split_folders(root).get("train", root)))
    if not paths:
        raise TuringError(f"{root} holds no pictures")
    sample = paths[:: -(-len(paths) // _SAMPLED_FOR_SHAPE)]
    facts = [(picture.height, picture.width, picture.mode) for picture in map(read_picture, sample)]
    sizes = np.array([fact[:2] for fact in facts])
    channels = 1 if all(fact[2] == "L" for fact in facts) else 3
    if (sizes == sizes[0]).all() and sizes.max() <= most:
        return (*sizes[0].tolist(), channels)
    side = min(most, int(np.median(sizes)))
    return side, side, channels


def folder_source(root: Path, shape: Shape) -> Source:
    folders = _split_folders(root)

    def read(split: str) -> Split | None:
        if split not in folders:
            return None
        paths = list(find_pictures(folders[split]))
        if not paths:
            raise TuringError(f"{folders[split]} holds no pictures")
        classes = [_class_of(path, folders[split]) for path in paths]
        if None in classes and (any(classes) or split == "train"):
            stray = paths[classes.index(None)]
            raise TuringError(f"{stray} is in no class folder; move it into one, or out of {root}")
        labels = np.array(classes) if any(classes) else None
        names = [Path(os.path.relpath(path, root)).as_posix() for path in paths]
        return Split(decoded(folders[split], paths, shape), labels, names)

    return Source(read)


def unlabelled_pictures(root: Path, shape: Shape) -> np.ndarray:
    """Return the pictures under test/ if the folder is split, and otherwise all of them."""
    folder = _split_folders(root).get("test", root)
    paths = list(find_pictures(folder))
    if not paths:
        raise TuringError(f"{folder} holds no pictures")
    return decoded(folder, paths, shape)
