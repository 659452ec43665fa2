"""What users hand to `fit`, `predict`, `evaluate` and `calibrate`, as pictures."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from turing_jax.data.arrays import read_numpy
from turing_jax.data.files import find_pictures, is_unreadable_picture, warn_of_unread
from turing_jax.data.image_sets import as_pixels
from turing_jax.data.images.decode import FileBytes
from turing_jax.data.images.preprocess import Shape, name_of
from turing_jax.data.listing import Entry
from turing_jax.errors import TuringError

_MOST_OBLONG = 12  # times the model's proportions; a flatter array is a table of images
_BYTES = bytes, bytearray, memoryview


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _in_folder(folder: Path) -> Iterator[Entry]:
    """Whatever is meant as a picture gets an entry, if only for its error."""
    others: list[str] = []
    faults: dict[str, str] = {}
    path = None
    for path in find_pictures(folder, others, faults):
        yield from Entry(path, path).frames()
    unreadable = list(filter(is_unreadable_picture, others))
    if not (path or unreadable or faults):
        raise TuringError(f"{folder} holds no pictures")
    yield from (Entry(path, path) for path in unreadable)
    yield from (Entry(path, path, error=cause) for path, cause in faults.items())
    warn_of_unread(path for path in others if not is_unreadable_picture(path))


def list_inputs(paths: Iterable[str | os.PathLike[str]], deep: bool = False) -> Iterator[Entry]:
    """Expand files, folders, .npy arrays and the test images of .npz files."""
    for path in (Path(os.path.expanduser(each)) for each in paths):
        try:
            if path.is_dir():
                yield from _in_folder(path)
            elif path.suffix.lower() in (".npy", ".npz"):
                array = read_numpy(path, ("test_images",))
                if isinstance(array, dict) and not array:
                    raise TuringError(f"{path} has no array called test_images")
                array = array["test_images"] if isinstance(array, dict) else array
                pixels = np.asarray(as_pixels(array, str(path), deep))
                yield from (Entry(image, f"{path}[{row}]") for row, image in enumerate(pixels))
            else:
                yield from Entry(str(path), str(path)).frames()
        except (TuringError, OSError) as error:
            yield Entry(str(path), str(path), error=str(error))


def _unambiguous(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Use the model's shape to settle what an array of two or three axes holds."""
    height, width, channels = shape
    if array.ndim == 2 and array.shape != (height, width):
        oblong = array.shape[1] > _MOST_OBLONG * array.shape[0] * width / height
        if oblong or array.shape[1] in (height * width, height * width * channels):
            raise TuringError(
                f"the array has shape {array.shape}, which looks like flattened images; "
                "reshape it to (N, H, W), or give one image as [x]"
            )
    if array.ndim == 3 and len(array) == channels == 3 and array.shape[-1] > 4:
        raise TuringError(
            f"the array has shape {array.shape}: for one channel-first image use "
            "x.transpose(1, 2, 0), and for three grey ones x[..., None]"
        )
    return array[..., None] if array.ndim == 3 and array.shape[1:] == (height, width) else array


def is_array(images: Any) -> bool:
    """Whether this is one array of pixels, and not pictures or paths one by one."""
    if isinstance(images, Image.Image) or not hasattr(images, "__array__"):
        return False
    return np.asanyarray(images).dtype.kind not in "USO"


def as_inputs(images: Any, shape: Shape | None = None, deep: bool = False) -> Iterator[Entry]:
    """Take an array, or any mix of arrays, opened pictures, files, their bytes and folders."""
    if is_array(images):
        array = np.asanyarray(images)
        pixels = as_pixels(_unambiguous(array, shape) if shape else array, "the array", deep)
        yield from (Entry(image, "") for image in np.asarray(pixels))
        return
    alone = is_path(images) or isinstance(images, (Image.Image, *_BYTES))
    for one in [images] if alone else images:
        if isinstance(one, Entry):
            yield one
        elif is_path(one):
            yield from list_inputs([one], deep)
        elif isinstance(one, (FileBytes, *_BYTES)):
            file = one if isinstance(one, FileBytes) else FileBytes(bytes(one))
            yield from Entry(file, file.filename).frames()
        elif isinstance(one, Image.Image):
            yield Entry(one, name_of(one))
        else:
            pixels = np.asarray(one)
            pixels = pixels[..., None] if pixels.ndim == 2 else pixels
            yield Entry(as_pixels(pixels[None], "an image", deep)[0], "")


def files_in(paths: Iterable[str]) -> Iterator[str]:
    """Those named, and the pictures below them. A folder's faults are named when it is read."""
    for path in map(os.path.expanduser, paths):
        yield from find_pictures(Path(path), faults={}) if os.path.isdir(path) else [path]


def count_inputs(paths: Iterable[str]) -> int | None:
    """None if some are arrays, whose rows are not known until they are read."""
    arrays = [path.lower().endswith((".npy", ".npz")) for path in files_in(paths)]
    return None if any(arrays) else len(arrays)
