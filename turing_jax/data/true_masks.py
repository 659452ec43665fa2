"""The masks that say where a test picture's defect truly is."""

import functools
import warnings
from pathlib import Path

import numpy as np

from turing_jax.data.images.preprocess import read_picture
from turing_jax.data.masks import is_ground_truth, unmasked_stem
from turing_jax.data.samples import Samples
from turing_jax.errors import TuringError, some

_LEVELS_UP = 3  # from a picture's folder to the one that holds ground_truth/


def read_mask(path: Path | str) -> np.ndarray:
    """True where it is brighter than half of its brightest, so that 1 and 255 mean the same."""

    def marked(values: np.ndarray, _ranged: bool = False) -> np.ndarray:
        return np.uint8(255) * (values > values.max() / 2)

    return marked(np.atleast_3d(np.asarray(read_picture(path, narrowed=marked))).max(-1)) > 0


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


def with_true_masks(defective: Samples) -> Samples:
    """Fill in `masks`, with "" for none. In a set that has masks, each that fails is named."""
    if defective.root is None:
        return defective

    @functools.cache
    def truths_in(folder: Path) -> list[Path]:
        return sorted(each for each in folder.glob("*/") if is_ground_truth(each.name))

    @functools.cache
    def masks_in(folder: Path, marked_by_name: bool) -> dict[str, Path]:
        files = (path for path in sorted(folder.glob("[!.]*")) if path.is_file())
        stems = ((unmasked_stem(path.stem), path) for path in files)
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
        left_out = f"{len(named)} defective pictures are left out of the pixel figures"
        warnings.warn(f"{left_out}: {some(named)}", stacklevel=2)
    pairs = zip(found, faults, strict=True)
    return defective.but(masks=np.array(["" if fault else str(mask) for mask, fault in pairs]))
