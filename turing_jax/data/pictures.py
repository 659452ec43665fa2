"""Picture files to pixels, and the one resize rule."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from turing_jax.errors import TuringError

RESIZE_RULE = "stretch the whole picture, bilinear with antialiasing"
MOST_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
# HEIC and DICOM cannot be read. They are listed so that they are named, and not passed over.
_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .jp2 .avif "
    ".heic .heif .dcm".split()
)

Shape = tuple[int, ...]  # height, width, channels


def is_clutter(name: str) -> bool:
    """What operating systems and notebooks leave in folders."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def find_pictures(folder: Path) -> Iterator[str]:
    """Yield the pictures at any depth below a folder, in a fixed order."""
    seen = set()

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(folders)
            if not is_clutter(name) and os.path.realpath(os.path.join(parent, name)) not in seen
        ]
        for name in sorted(files):
            if not is_clutter(name) and os.path.splitext(name)[1].lower() in _SUFFIXES:
                yield os.path.join(parent, name)


def read_picture(path: str) -> Image.Image:
    """Return a file's first frame, upright, in mode L or RGB."""
    too_large = f"it has more than the limit of {MOST_PIXELS:,} pixels"
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise ValueError(too_large)
            return to_eight_bits(ImageOps.exif_transpose(picture))
    except UnidentifiedImageError:
        cause = f"it is damaged, or none of {', '.join(_FORMATS)}"
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = too_large
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise TuringError(f"cannot read {path}: {cause}")


def to_eight_bits(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
    if picture.mode.startswith("I"):
        # Pillow's own conversion clips at 255.
        values = np.asarray(picture)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels do not fit 16 unsigned bits")
        return Image.fromarray(np.round(values / 257).astype(np.uint8))
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert(mode)


def fit_picture(picture: Image.Image, shape: Shape) -> np.ndarray:
    """Apply the resize rule: training, evaluation and prediction all come through here."""
    height, width, channels = shape
    picture = picture.convert("L" if channels == 1 else "RGB")
    return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def picture_of(pixels: np.ndarray) -> Image.Image:
    """Return uint8 (H, W, C) pixels as a picture in mode L or RGB."""
    return to_eight_bits(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))
