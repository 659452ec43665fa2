"""The one road from a file, an opened picture or an array to a model's pixels."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from turing_jax.data.images import colour
from turing_jax.data.images.decode import (
    BOMBS,
    NO_VIDEO,
    PILLOW_FORMATS,
    FileBytes,
    Stored,
    file_and_frame,
    is_video,
    of_file,
    of_picture,
    open_file,
)
from turing_jax.data.images.rules import NEW_RULES, TOO_MANY_PIXELS, Rules
from turing_jax.errors import TuringError

# Proportions this near the model's are stretched to them, which spares a thin border.
MOST_STRETCH = 1.1
MARGIN_GREY = 128
_MOST_OBLONG_TO_ENLARGE = 32

Shape = tuple[int, ...]  # height, width, channels
Item = str | os.PathLike[str] | Image.Image | np.ndarray | FileBytes
Narrowing = Callable[[np.ndarray, bool], np.ndarray]  # 16 bits to 8, and if the file states a range
OnOpen = Callable[[BinaryIO], object]

_SHARED_FILES = threading.Lock()  # one opened picture may be given twice
_FULL_SIZE = "size before shrinking"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Preprocessing:
    """Saved with a model, so that training, evaluation and prediction share it."""

    shape: Shape
    resize: str = "bilinear"
    levels: colour.Levels | None = None  # None where training saw no deep pictures
    rules: Rules = NEW_RULES
    mirror: bool = False  # the margin, since to a model of patches a grey one would be a defect
    # "pad", "stretch", or as timm's classifiers: "crop" once the shorter side is `short_side`.
    framing: str = "pad"
    short_side: int = 0
    in_full: bool = False  # whether large JPEGs are decoded whole, as a published classifier's were
    # The part that the model sees: left, top, right and bottom, as shares of the picture.
    region: tuple[float, ...] = ()

    @property
    def pads(self) -> bool:
        return self.rules.proportions and self.framing == "pad"

    def leaves(self, shape: Shape) -> bool:
        """Whether pixels of this shape are the model's as they are."""
        return shape == self.shape and self.framing != "crop" and not self.region

    def box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Where a picture of this size lies in the model's: left, top, right, bottom."""
        full_height, full_width = self.shape[:2]
        if self.region:  # which fills it, so that the rest of the picture lies outside
            start, end = np.reshape(self.region, (2, 2))
            ends = np.array([-start, 1 - start]) * (full_width, full_height) / (end - start)
            return tuple(ends.round().astype(int).ravel().tolist())
        # In whole numbers, so that the exported graph can find the same.
        least, most = sorted((full_height * width, full_width * height))
        if not self.pads or 10 * most <= round(10 * MOST_STRETCH) * least:
            return 0, 0, full_width, full_height
        down, across = (max(1, int(least / other + 0.5)) for other in (width, height))
        left, top = (full_width - across) // 2, (full_height - down) // 2
        return left, top, left + across, top + down

    def _narrowed(self, values: np.ndarray, ranged: bool) -> np.ndarray:
        if self.levels is None and self.rules.sized_decoding and not ranged:
            colour.check_full_range(values)
        return colour.to_eight_bits(values, self.levels)

    def _cropped(self, picture: Image.Image) -> Image.Image:
        """Rounded as in timm. A long strip is cut first, or enlarging it could take gigabytes."""
        most = _MOST_OBLONG_TO_ENLARGE * min(picture.size)
        picture = _middle(picture, *(min(side, most) for side in picture.size))
        width, height = (self.short_side * side // min(picture.size) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling[self.resize.upper()])
        return _middle(picture, self.shape[1], self.shape[0])

    def decode(self, item: Item) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return the model's pixels, and the picture's own height and width."""
        if isinstance(item, np.ndarray) and item.dtype == np.uint8 and self.leaves(item.shape):
            return item, item.shape[:2]
        height, width, channels = self.shape
        least = 3 * max(height, width) // 2 if self.rules.sized_decoding and not self.in_full else 0
        least = int(least / min(np.subtract(self.region[2:], self.region[:2]), default=1))
        picture = read_picture(item, least, self.rules, self._narrowed)
        size = own_size(picture)
        left, top, right, bottom = self.box(*size)
        picture = colour.as_mode(picture, "L" if channels == 1 else "RGB")
        if self.framing == "crop":
            return np.atleast_3d(np.asarray(self._cropped(picture))), size
        how = Image.Resampling[self.resize.upper()]
        if self.region:
            across, down = picture.width / (right - left), picture.height / (bottom - top)
            seen = -left * across, -top * down, (width - left) * across, (height - top) * down
            seen = tuple(np.minimum(seen, picture.size * 2))
            return np.atleast_3d(np.asarray(picture.resize((width, height), how, seen))), size
        picture = picture.resize((right - left, bottom - top), how)
        margins = (top, height - bottom), (left, width - right), (0, 0)
        pixels = np.atleast_3d(np.asarray(picture))
        if self.mirror:
            return np.pad(pixels, margins, "symmetric"), size
        return np.pad(pixels, margins, constant_values=MARGIN_GREY), size

    def whole(self, item: Item) -> Image.Image:
        """The picture as the model sees it, but at its own size."""
        return read_picture(item, 0, self.rules, self._narrowed)

    def __call__(self, item: Item) -> np.ndarray:
        return self.decode(item)[0]


def _middle(picture: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
    return picture.crop((left, top, left + width, top + height))


def name_of(item: Item) -> str:
    return os.fspath(item) if isinstance(item, str | os.PathLike) else getattr(item, "filename", "")


def _stored(item: Item, least_side: int, rules: Rules, on_open: OnOpen | None = None) -> Stored:
    if isinstance(item, np.ndarray):
        return Stored(item)
    if isinstance(item, FileBytes):
        return of_file(open_file(item), item.frame, least_side, rules)
    if not isinstance(item, Image.Image):
        path, frame = file_and_frame(os.fspath(item))
        with open_file(path) as file:
            if on_open and frame is None:
                on_open(file)
            return of_file(file, frame, least_side, rules)
    # A picture that is opened but not yet decoded is read as its file is.
    if not getattr(item, "tile", None) or item.format not in PILLOW_FORMATS or item.tell():
        return of_picture(item, rules)
    if os.path.isfile(name_of(item)):
        return _stored(name_of(item), least_side, rules)
    with _SHARED_FILES:
        item.fp.seek(0)  # type: ignore[attr-defined]
        content = item.fp.read()  # type: ignore[attr-defined]
    return _stored(FileBytes(content), least_side, rules)


def picture_of(pixels: np.ndarray, rules: Rules = NEW_RULES) -> Image.Image:
    """Return uint8 (H, W, C) pixels as an opaque picture."""
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return colour.opaque(picture, rules)


def _shown(found: Stored, rules: Rules, narrowed: Narrowing | None) -> Image.Image:
    picture, info = found.pixels, found.info if rules.true_colours else {}
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint16:
        bands = 3 if picture.shape[-1] > 2 else 1
        info = info if bands == 3 else {}  # deep grey is a measurement
        deep, picture = picture, colour.to_eight_bits(picture)
        if narrowed and (rules.as_shown or bands == 1):
            picture[..., :bands] = narrowed(deep[..., :bands], found.ranged)
    if isinstance(picture, np.ndarray):
        picture = picture_of(picture, rules)
    elif picture.mode != "CMYK":
        picture = colour.opaque(picture, rules)
    picture = colour.opaque(colour.in_srgb(picture, info, rules), rules)
    turn = _UPRIGHT.get(found.orientation)
    picture = picture if turn is None else picture.transpose(turn)
    if found.full_size:
        picture.info[_FULL_SIZE] = found.full_size[:: -1 if found.orientation > 4 and turn else 1]
    return picture


def read_picture(
    item: Item,
    least_side: int = 0,
    rules: Rules = NEW_RULES,
    narrowed: Narrowing | None = None,
    on_open: OnOpen | None = None,
) -> Image.Image:
    """Return it upright and opaque, in sRGB, with mode L or RGB.

    With `least_side`, a large JPEG may come smaller, down to that side. `on_open` is given a
    named file while that is open.
    """
    try:
        return _shown(_stored(item, least_side, rules, on_open), rules, narrowed)
    except UnidentifiedImageError:
        cause = f"it is damaged, or none of {', '.join(PILLOW_FORMATS)}, HEIC, DICOM"
        cause = NO_VIDEO if is_video(name_of(item)) else cause
    except BOMBS:
        cause = TOO_MANY_PIXELS
    except MemoryError:
        cause = "there is not enough memory to decode it"
    except Exception as error:  # Decoders raise every kind, and one file costs only itself.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    raise TuringError(f"cannot read {name_of(item) or 'the picture'}: {' '.join(cause.split())}")


def own_size(picture: Image.Image) -> tuple[int, ...]:
    """The upright height and width of what `read_picture` read, had it not shrunk."""
    return picture.info.get(_FULL_SIZE, picture.size)[::-1]
