"""Which of a folder's pictures are masks of the others."""

import re
from collections import defaultdict
from pathlib import Path, PurePath

import numpy as np

from turing_jax.data.images.preprocess import read_picture
from turing_jax.errors import TuringError

PathParts = tuple[str, ...]  # a picture's path below some folder

_ENDING = re.compile(r"(?i)[_.-](masks?|gt|labels?|seg|segmentation)(_?[0-9]+)?$")
_FOLDER = re.compile(r"(?i)(.*[_ -])?(masks?|gt|labels?|annotations?|segmentations?)")
_TRUTH = re.compile(r"(?i)(.*[_ -])?ground[_ -]?truths?")
_IMAGES = re.compile(r"(?i)(.*[_ -])?(images?|imgs?)")
_NEARLY_ALL = 0.9  # of a mask's pixels, and of a folder's files
_FEW_COLOURS, _LOOKED_AT = 8, 5


def _is_painted(path: Path) -> bool:
    """Whether nearly all of it has one of a few colours."""
    try:
        grey = np.asarray(read_picture(path, least_side=64).convert("L"))
    except TuringError:
        return False
    return np.sort(np.bincount(grey.ravel()))[-_FEW_COLOURS:].sum() >= _NEARLY_ALL * grey.size


def unmasked_stem(stem: str) -> str:
    """That of the picture that a mask of this name would belong to."""
    return _ENDING.sub("", stem)


def is_ground_truth(folder: str) -> bool:
    return bool(_TRUTH.fullmatch(folder))


def _stem(parts: PathParts) -> str:
    return PurePath(parts[-1]).stem


def masks_among(root: Path, pictures: list[PathParts]) -> set[PathParts]:
    below, stems = defaultdict(list), defaultdict(set)
    for parts in pictures:
        stems[_stem(parts)].add(parts[:-1])
        for depth in range(1, len(parts)):
            below[parts[:depth]].append(parts)
    found = {
        parts
        for parts in pictures
        if (stem := unmasked_stem(_stem(parts))) != _stem(parts) and parts[:-1] in stems[stem]
    }
    with_images = {folder[:-1] for folder in below if _IMAGES.fullmatch(folder[-1])}

    def mirrors_others(folder: PathParts, inside: list[PathParts]) -> bool:
        """A class may be called masks too, so both its names and its looks must say otherwise."""
        homes = (stems[unmasked_stem(_stem(parts))] for parts in inside)
        paired = [any(home[: len(folder)] != folder for home in each) for each in homes]
        return sum(paired) > _NEARLY_ALL * len(paired) and all(
            _is_painted(root.joinpath(*p)) for p in inside[:_LOOKED_AT]
        )

    for folder, inside in below.items():
        named = _FOLDER.fullmatch(folder[-1])
        if is_ground_truth(folder[-1]) or (
            named and (folder[:-1] in with_images or mirrors_others(folder, inside))
        ):
            found.update(inside)
    return found if len(found) < len(pictures) else set()
