"""Masks: telling them from pictures, and finding the one that says where a defect truly is."""

import functools
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from turing_jax.data.images.preprocess import read_picture
from turing_jax.data.samples import Samples
from turing_jax.errors import TuringError, counted, some, warn

PathParts = tuple[str, ...]  # a picture's path below some folder

_ENDING = re.compile(r"(?i)[_.-](masks?|gt|labels?|seg|segmentation)(_?[0-9]+)?$")
_FOLDER = re.compile(r"(?i)(?:(.*)[_ -])?(?:masks?|gt|labels?|annotations?|segmentations?)")
_TRUTH = re.compile(r"(?i)(.*[_ -])?ground[_ -]?truths?")
_IMAGES = re.compile(r"(?i)(?:(.*)[_ -])?(?:images?|imgs?)")
_NEARLY_ALL = 0.9  # of a mask's pixels, and of a folder's files
_FEW_COLOURS, _BLACK, _LOOKED_AT = 8, 8, 5  # grey levels, the lightest of a background, and files
_LOSSY, _NOISE = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".avif"), 0.25  # of the brightest

_LEVELS_UP = 3  # from a picture's folder to the one that holds ground_truth/


def _look_like_masks(root: Path, pictures: list[PathParts]) -> bool:
    """Whether they are painted in a few colours, and on black. A document's paper is white."""
    try:
        some_of = pictures[:: -(-len(pictures) // _LOOKED_AT)]
        greys = [read_picture(root.joinpath(*each), least_side=64).convert("L") for each in some_of]
    except TuringError:
        return False
    counts = np.array([grey.histogram() for grey in greys])
    painted = np.sort(counts)[:, -_FEW_COLOURS:].sum(1) >= _NEARLY_ALL * counts.sum(1)
    return painted.all() and counts.argmax(1).min() <= _BLACK


def unmasked_stem(stem: str) -> str:
    """That of the picture that a mask of this name would belong to."""
    return _ENDING.sub("", stem)


def is_ground_truth(folder: str) -> bool:
    return bool(_TRUTH.fullmatch(folder))


def _stem(parts: PathParts) -> str:
    return PurePath(parts[-1]).stem


def masks_among(root: Path, pictures: list[PathParts]) -> set[PathParts]:
    """A class may be called masks too, so both their names and their looks must say otherwise."""
    below, stems = defaultdict(list), defaultdict(set)
    for parts in pictures:
        stems[_stem(parts)].add(parts[:-1])
        for depth in range(1, len(parts)):
            below[parts[:depth]].append(parts)
    of_images = {(*f[:-1], named[1]) for f in below if (named := _IMAGES.fullmatch(f[-1]))}

    def has_pictures(folder: PathParts) -> bool:
        """As train_masks has in train_images, crack_masks in crack, and masks by their names."""
        if not (named := _FOLDER.fullmatch(folder[-1])):
            return is_ground_truth(folder[-1])
        homes = (stems[unmasked_stem(_stem(parts))] for parts in below[folder])
        paired = [any(home[: len(folder)] != folder for home in each) for each in homes]
        beside = (*folder[:-1], named[1])
        mirrors = sum(paired) > _NEARLY_ALL * len(paired) and (not named[1] or beside in below)
        return mirrors or beside in of_images

    beside_their_own = [
        parts
        for parts in pictures
        if (stem := unmasked_stem(_stem(parts))) != _stem(parts) and parts[:-1] in stems[stem]
    ]
    suspects = [beside_their_own, *(inside for each, inside in below.items() if has_pictures(each))]
    found = {parts for each in suspects if each and _look_like_masks(root, each) for parts in each}
    for folder in filter(lambda each: is_ground_truth(each[-1]), below):
        found.update(below[folder] if (*folder[:-1], "test") in below else ())  # MVTec's layout
    return found if len(found) < len(pictures) else set()


def read_mask(path: Path | str, above: float | None = None) -> np.ndarray:
    """True where it is not 0, or `above` a share of its brightest. Of a folder, the union."""
    if (path := Path(path)).is_dir():
        masks = [read_mask(each) for each in sorted(path.glob("[!.]*"))]
        if len({mask.shape for mask in masks}) != 1:
            raise TuringError(f"{path} holds no masks, or some of different sizes")
        return np.any(masks, axis=0)
    share = above or _NOISE * (path.suffix.lower() in _LOSSY)

    def marked(values: np.ndarray, _ranged: bool = False) -> np.ndarray:
        return np.uint8(255) * (values > share * values.max())

    return marked(np.atleast_3d(np.asarray(read_picture(path, narrowed=marked))).max(-1)) > 0


def marked_pixels(path: Path | str, reader: Any, above: float | None = None) -> np.ndarray:
    """A mask, framed as the reader frames a picture."""
    framing = replace(reader, shape=(*reader.shape[:2], 1), resize="bilinear", levels=None)
    return framing(np.uint8(255) * read_mask(path, above)[..., None])[..., 0] / 255


def marked_patches(path: str, reader: Any, grid: tuple[int, int]) -> np.ndarray:
    """True for each patch that the mask touches. Without one, or if it marks none, for all."""
    pixels = marked_pixels(path, reader) if path else np.ones(grid)
    marked = pixels.reshape(grid[0], len(pixels) // grid[0], grid[1], -1).any((1, 3)).ravel()
    return marked | ~marked.any()


def _fault(mask: Path | None, size: list[int]) -> str:
    if mask is None:
        return "has no mask"
    try:
        marked = read_mask(mask)
    except TuringError:
        return "has a mask that cannot be read"
    if list(marked.shape) != size:
        return f"is {size[1]}x{size[0]}, and its mask {marked.shape[1]}x{marked.shape[0]}"
    return "" if marked.any() else "has a mask that marks nothing"


def with_true_masks(defective: Samples, fate: str = "left out of the pixel figures") -> Samples:
    """Fill in `masks`, with "" for none. In a set that has masks, each that fails is named."""
    if defective.root is None:
        return defective

    @functools.cache
    def truths_in(folder: Path) -> list[Path]:
        return sorted(each for each in folder.glob("*/") if is_ground_truth(each.name))

    @functools.cache
    def masks_in(folder: Path, marked_by_name: bool) -> dict[str, Path]:
        stems = ((unmasked_stem(path.stem), path) for path in sorted(folder.glob("[!.]*")))
        return {stem: path for stem, path in stems if stem != path.stem or not marked_by_name}

    def mask_of(path: Path) -> Path | None:
        truths = [truth for above in path.parents[:_LEVELS_UP] for truth in truths_in(above)]
        folders = [masks_in(truth / path.parent.name, False) for truth in truths]
        folders.append(masks_in(path.parent, True))
        return next((masks[path.stem] for masks in folders if path.stem in masks), None)

    found = [mask_of(defective.root / name) for name in defective.names]
    if not any(found):
        return defective
    faults = list(map(_fault, found, defective.sizes.tolist()))
    if named := [f"{name} {f}" for name, f in zip(defective.names, faults, strict=True) if f]:
        left_out = counted(len(named), f"defective picture[s] [is|are] {fate}")
        warn(f"{left_out}: {some(named)}")
    pairs = zip(found, faults, strict=True)
    return defective.replace(masks=np.array(["" if fault else str(mask) for mask, fault in pairs]))
