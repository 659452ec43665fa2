"""A TIFF's pages, and those of them that Pillow misreads or cannot open."""

import importlib.util
import struct
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from turing_jax.data.images.colour import stretched
from turing_jax.data.images.rules import MOST_PAGES, check_size
from turing_jax.errors import missing_extra

ORIENTATION = 274
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339
_BLACK_IS_ZERO, _SEPARATE_PLANES = 1, 2  # of PhotometricInterpretation, and PlanarConfiguration
_THUMBNAIL_MASK_OR_DEPTH = 0b1101  # of NewSubfileType


def _opened(file: BinaryIO) -> Any:
    import tifffile  # slow to import, and few pictures need it

    file.seek(0)
    # As plain pages: the makers' own layouts are slower to open, and no concern of ours.
    return tifffile.TiffFile(file, name="a.tif", _multifile=False, is_lsm=False, is_scanimage=False)


def pages_of(file: BinaryIO) -> list[int]:
    """Those that are pictures of their own. It stops one past the limit."""
    tiff = _opened(file)
    pages = list(islice(tiff.pages, MOST_PAGES + 1))
    if len(pages) > MOST_PAGES:
        return list(range(len(pages)))
    file.seek(tiff.pages.next_page_offset)
    if struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))[0]:
        raise EOFError(f"it is cut short or damaged after page {len(pages)}")
    height, width = max(((page.imagelength, page.imagewidth) for page in pages), key=np.prod)

    def is_auxiliary(page: Any) -> bool:
        down, across = page.imagelength / height, page.imagewidth / width
        reduced = max(down, across) <= 0.5 and abs(down - across) <= 1 / min(height, width) + 0.01
        return reduced or bool(page.subfiletype & _THUMBNAIL_MASK_OR_DEPTH)

    return [index for index, page in enumerate(pages) if not is_auxiliary(page)] or [0]


def read_bands(file: BinaryIO, frame: int) -> tuple[np.ndarray, int, Any] | None:
    """Return (H, W, C), the orientation and the profile; None for a page that is Pillow's."""
    page = _opened(file).pages[frame]
    bands, extra = page.samplesperpixel, tuple(page.extrasamples)
    marked_grey = page.photometric == _BLACK_IS_ZERO and bands > 1
    planar = page.planarconfig == _SEPARATE_PLANES and bands > 1
    if not (marked_grey and bands > 2 or page.bitspersample == 16 and (marked_grey or planar)):
        return None
    check_size(page.imagewidth, page.imagelength)
    if bands > 4 or bands % 2 == 0 and not any(extra[-1:]) and marked_grey:
        raise ValueError(f"it has {bands} bands; save the one or three that are to be seen")
    if page.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"its bands hold {page.dtype}; save it with 8 or 16 unsigned bits")
    try:
        values = page.asarray()
    except (ValueError, KeyError, ImportError) as error:
        if importlib.util.find_spec("imagecodecs") or "imagecodecs" not in str(error):
            raise
        what = f"its compression, {page.compression.name},"
        raise ValueError(missing_extra(what, "codecs")) from error
    values = np.moveaxis(values, 0, -1) if planar else values
    return values, page.tags.valueof(ORIENTATION, 1), page.iccprofile


def deep_grey(picture: Any) -> np.ndarray | None:
    """Of a TIFF that Pillow has opened. Return None for one that it reads rightly."""
    tags = picture.tag_v2
    bits, signed = tags.get(_BITS, (1,))[0], tags.get(_SAMPLE_FORMAT, (1,))[0] == 2
    if bits == 32 or signed:
        # Pillow itself stores 16-bit values so. Any others have no known black and white.
        values = np.asarray(picture)
        if bits != 32 or values.min() < 0 or not 255 < values.max() <= 65535:
            raise ValueError(
                f"its pixels are {'signed ' * signed}{bits}-bit integers, whose range is unknown; "
                "save it with 8 or 16 unsigned bits"
            )
    elif bits > 8 and picture.mode.startswith("I"):
        ends = (0, 2**bits - 1)
        black, white = ends[::-1] if tags.get(_PHOTOMETRIC) == 0 else ends
        return stretched(np.asarray(picture), black, white, np.uint16)[..., None]
    return None
