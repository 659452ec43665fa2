"""The one road from a file, an opened picture or an array to a model's pixels."""

import functools
import io
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from turing_jax.data import scans
from turing_jax.data.rules import LATEST, RULES, Rules
from turing_jax.errors import TuringError

MOST_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
# Proportions this near the model's are stretched to them, which spares a thin border.
MOST_STRETCH = 1.1
MARGIN_GREY = 128

Shape = tuple[int, ...]  # height, width, channels
Levels = tuple[int, int]  # the 16-bit values that become black and white
Item = str | os.PathLike[str] | Image.Image | np.ndarray

_FULL_RANGE = (0, 65535)
_LARGE, _STRIP = 1_000_000, 256
_ORIENTATION, _FULL_SIZE = 0x0112, "size before shrinking"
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
    levels: Levels | None = None  # None where training saw no deep pictures
    version: int = LATEST

    @property
    def rules(self) -> Rules:
        return RULES[self.version]

    def box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Where a picture of this size lies in the model's: left, top, right, bottom."""
        full_height, full_width = self.shape[:2]
        factors = full_height / height, full_width / width
        if not self.rules.proportions or max(factors) <= MOST_STRETCH * min(factors):
            return 0, 0, full_width, full_height
        down, across = (max(1, round(side * min(factors))) for side in (height, width))
        left, top = (full_width - across) // 2, (full_height - down) // 2
        return left, top, left + across, top + down

    def decode(self, item: Item) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return the model's pixels, and the picture's own height and width."""
        if isinstance(item, np.ndarray) and (item.shape, item.dtype) == (self.shape, np.uint8):
            return item, item.shape[:2]
        height, width, channels = self.shape
        least = 3 * max(height, width) // 2 if self.rules.sized_decoding else 0
        picture = read_picture(item, least, self.rules)
        size = own_size(picture)
        left, top, right, bottom = self.box(*size)
        picture = _as_mode(to_eight_bits(picture, self.levels), "L" if channels == 1 else "RGB")
        picture = picture.resize(
            (right - left, bottom - top), Image.Resampling[self.resize.upper()]
        )
        margins = (top, height - bottom), (left, width - right), (0, 0)
        return np.pad(
            np.atleast_3d(np.asarray(picture)), margins, constant_values=MARGIN_GREY
        ), size

    def __call__(self, item: Item) -> np.ndarray:
        return self.decode(item)[0]


@functools.cache
def prepare_pillow() -> None:
    import pi_heif

    pi_heif.register_heif_opener()
    # Photo editors leave megabytes of XMP. Pillow's limit on all text together still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**25)


def name_of(item: Item) -> str:
    return os.fspath(item) if isinstance(item, str | os.PathLike) else getattr(item, "filename", "")


def read_picture(item: Item, least_side: int = 0, rules: Rules = RULES[LATEST]) -> Image.Image:
    """Return the first frame, upright and opaque, in sRGB: mode L, RGB, or I;16 for deep grey.

    With `least_side`, a large JPEG may come smaller, down to that side.
    """
    prepare_pillow()
    try:
        if isinstance(item, np.ndarray):
            return picture_of(item)
        # A picture that is opened but not yet decoded is read as its file is.
        if isinstance(item, Image.Image) and not (
            getattr(item, "tile", None) and os.path.isfile(name_of(item)) and not item.tell()
        ):
            return _decode(item, rules)
        return _read_file(name_of(item), least_side, rules)
    except UnidentifiedImageError:
        cause = f"it is damaged, or none of {', '.join(FORMATS)}, DICOM"
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = f"it has more than the limit of {MOST_PIXELS:,} pixels"
    except MemoryError:
        cause = "there is not enough memory to decode it"
    except Exception as error:  # Decoders raise every kind, and one file costs only itself.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    raise TuringError(f"cannot read {name_of(item) or 'the picture'}: {cause}")


def own_size(picture: Image.Image) -> tuple[int, ...]:
    """The upright height and width of what `read_picture` read, had it not shrunk."""
    return picture.info.get(_FULL_SIZE, picture.size)[::-1]


def is_too_large(item: Item) -> bool:
    """From a file's header alone. Any other fault is left for `read_picture` to name."""
    prepare_pillow()
    try:
        with Image.open(name_of(item), formats=FORMATS) as picture:
            _check_size(*picture.size)
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning)
    return False


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise Image.DecompressionBombError


def _read_file(path: str, least_side: int, rules: Rules) -> Image.Image:
    if path.lower().endswith(scans.DICOM_ENDINGS):
        return picture_of(scans.read_dicom(path, _check_size))
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a turned one.
    with (
        open(path, "rb") as file,
        Image.open(file if rules.true_colours else path, formats=FORMATS) as picture,
    ):
        full = picture.size
        if least_side and picture.width * picture.height > _LARGE:
            _check_size(*full)
            picture.draft(None, (least_side, least_side))
        reduced, upright = picture.size, _decode(picture, rules)
    if reduced != full:
        upright.info[_FULL_SIZE] = full if upright.size == reduced else full[::-1]
    return upright


def _decode(picture: Image.Image, rules: Rules) -> Image.Image:
    _check_size(*picture.size)
    if picture.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
    deep = (
        scans.read_deep_tiff(picture) if rules.true_colours and picture.format == "TIFF" else None
    )
    if deep is None:
        picture.load()
    # Pillow turns a TIFF as it loads it, and drops the tag. Its `exif_transpose` would also write
    # the other tags anew, and fail on any that is malformed.
    turn = _UPRIGHT.get(picture.getexif().get(_ORIENTATION, 1))
    info = picture.info
    picture = picture if deep is None else picture_of(deep)
    picture = picture if turn is None else picture.transpose(turn)
    if picture.mode.startswith("I"):
        values = np.asarray(picture)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels do not fit 16 unsigned bits")
        return Image.fromarray(values.astype(np.uint16))
    if rules.true_colours and picture.mode == "CMYK":
        return _in_srgb(picture, info).convert("RGB")
    picture = _opaque(picture)
    return _in_srgb(picture, info) if rules.true_colours else picture


def _opaque(picture: Image.Image) -> Image.Image:
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if not picture.has_transparency_data:
        return _as_mode(picture, mode)
    # In strips, since compositing the whole would hold four copies of it.
    result = Image.new(mode, picture.size)
    for top in range(0, picture.height, _STRIP):
        strip = picture.crop((0, top, picture.width, min(top + _STRIP, picture.height)))
        white = Image.new("RGBA", strip.size, "white")
        result.paste(Image.alpha_composite(white, _as_mode(strip, "RGBA")).convert(mode), (0, top))
    return result


def _as_mode(picture: Image.Image, mode: str) -> Image.Image:
    return picture if picture.mode == mode else picture.convert(mode)


@functools.lru_cache(16)
def _transform(profile: bytes, mode: str) -> Any:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        # The transform is shared between threads, so it must keep no state.
        flags = ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(
            source,
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            flags,
        )
    except (OSError, ImageCms.PyCMSError):
        return None  # Viewers too pass over a profile that is damaged, or for other channels.


def _in_srgb(picture: Image.Image, info: dict[Any, Any]) -> Image.Image:
    if profile := info.get("icc_profile"):
        transform = _transform(profile, picture.mode)
        mode = "L" if picture.mode == "L" else "RGB"
        return _as_mode(transform.apply(picture), mode) if transform else picture
    gamma = info.get("gamma")  # a PNG's
    if gamma and "srgb" not in info and abs(2.2 * gamma - 1) > 0.05:
        light = (np.arange(256) / 255) ** (1 / gamma)
        srgb = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        return picture.point(np.round(255 * srgb).astype(int).tolist() * len(picture.getbands()))
    return picture


def picture_of(pixels: np.ndarray) -> Image.Image:
    """Return (H, W, C) pixels as a picture: uint8, or uint16 if they are deep."""
    if pixels.dtype == np.uint16 and pixels.shape[-1] > 1:
        pixels = np.round(pixels / 257).astype(np.uint8)
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return picture if pixels.dtype == np.uint16 else _opaque(picture)


def to_eight_bits(picture: Image.Image, levels: Levels | None = None) -> Image.Image:
    if picture.mode != "I;16":
        return picture
    black, white = levels or _FULL_RANGE
    table = np.round((np.arange(2**16) - black) * 255 / (white - black)).clip(0, 255)
    return Image.fromarray(table.astype(np.uint8)[np.asarray(picture)])


def used_levels(counts: np.ndarray) -> Levels:
    """The range that deep pictures use, from the count of each value, a few stray pixels aside."""
    black, white = np.searchsorted(np.cumsum(counts) / counts.sum(), [0.0005, 0.9995]).tolist()
    if white - black >= 2**15:
        return _FULL_RANGE
    # Rounded outwards, so that a few more pictures seldom move it.
    step = 2 ** max(0, (white - black).bit_length() - 6)
    return black // step * step, max(black + 1, -(-white // step) * step)
