"""A picture as its file stores it: before it is turned, made 8 bits deep, opaque or sRGB."""

import re
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from turing_jax.data import depth, dicom, tiffs
from turing_jax.data.formats import container_of, open_heif, open_with_pillow
from turing_jax.data.rules import Rules, check_size

_LARGE = 1_000_000
# Pillow passes over the two codes by which these may name their colours.
_COLOUR_CODES = {"AVIF": (b"colrnclx(....)", ">HH"), "PNG": (b"\0\0\0\4cICP(..)", "BB")}


class Stored(NamedTuple):
    pixels: Image.Image | np.ndarray  # an array is (H, W, C), of 8 or 16 bits
    info: dict[Any, Any] = {}
    orientation: int = 1
    full_size: tuple[int, int] | None = None  # width and height, if it shrank as it was decoded
    ranged: bool = False  # whether the file says which values are black and white


def of_picture(picture: Image.Image, rules: Rules, deep: np.ndarray | None = None) -> Stored:
    check_size(*picture.size)
    if picture.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
    if deep is None and rules.true_colours and picture.format == "TIFF":
        deep = tiffs.deep_grey(picture)
    picture.load()
    if deep is None and picture.mode.startswith("I"):
        values = np.asarray(picture)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels do not fit 16 unsigned bits")
        deep = values.astype(np.uint16)[..., None]
    # Pillow turns a TIFF as it loads it, and drops the tag. Its `exif_transpose` would also write
    # the other tags anew, and fail on any that is malformed.
    orientation = picture.getexif().get(tiffs.ORIENTATION, 1)
    return Stored(picture if deep is None else deep, picture.info, orientation)


def _coded_colours(file: BinaryIO, kind: str) -> dict[str, Any]:
    if kind not in _COLOUR_CODES:
        return {}
    pattern, layout = _COLOUR_CODES[kind]
    file.seek(0)
    if not (found := re.search(pattern, file.read(4096), re.S)):
        return {}
    names = ("color_primaries", "transfer_characteristics")
    return {"nclx_profile": dict(zip(names, struct.unpack(layout, found[1]), strict=True))}


def _by_pillow(file: BinaryIO, frame: int | None, least_side: int, rules: Rules) -> Stored:
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a turned one.
    picture = open_with_pillow(file if rules.true_colours else file.name, frame)
    full, deep = picture.size, None
    check_size(*full)
    if least_side and picture.width * picture.height > _LARGE:
        picture.draft(None, (least_side, least_side))
    shrank = picture.size != full
    if rules.as_shown and depth.has_deep_colour(picture):
        deep = depth.deep_colour(picture, open_with_pillow(file, frame))
    stored = of_picture(picture, rules, deep)
    info = stored.info | _coded_colours(file, picture.format)
    return stored._replace(info=info, full_size=full if shrank else None)


def of_file(file: BinaryIO, frame: int | None, least_side: int, rules: Rules) -> Stored:
    """With `least_side`, a large JPEG may come smaller, down to that side."""
    container = container_of(file)
    if container == "DICOM":
        return Stored(dicom.read_dicom(file, frame or 0, rules), ranged=True)
    if container == "HEIF":
        images = open_heif(file)
        image = images[images.primary_index if frame is None else frame]
        check_size(*image.size)
        return Stored(image.to_pillow(), image.info)  # libheif has turned it
    if container == "TIFF" and rules.true_colours and (bands := tiffs.read_bands(file, frame or 0)):
        pixels, orientation, profile = bands
        return Stored(pixels, {"icc_profile": profile}, orientation)
    return _by_pillow(file, frame, least_side, rules)
