"""A picture's values, brought to 8 bits, made opaque and converted to sRGB."""

import functools
import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from turing_jax.data.images.rules import Rules

Levels = tuple[int, int]  # the 16-bit values that become black and white

FULL_RANGE = (0, 65535)
_MOST_OF_14_BITS = 2**14 - 1

# If nothing is darker than this on white, a transparent picture is shown on black.
NEARLY_WHITE = 240

_STRIP = 256
# By their codes in ITU-T H.273: the x and y of red, green and blue. All have D65 for white.
_PRIMARIES = {
    1: (0.640, 0.330, 0.300, 0.600, 0.150, 0.060),  # sRGB
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3
}
_D65 = (0.3127, 0.3290)
_LINEAR, _HIGH_DYNAMIC_RANGE = 8, (16, 18)


def stretched(values: np.ndarray, black: float, white: float, dtype: Any) -> np.ndarray:
    share = np.nan_to_num((values - float(black)) / (float(white) - float(black))).clip(0, 1)
    return np.round(share * np.iinfo(dtype).max).astype(dtype)


def to_eight_bits(values: np.ndarray, levels: Levels | None = None) -> np.ndarray:
    black, white = levels or FULL_RANGE
    table = np.round((np.arange(2**16) - black) * 255 / (white - black)).clip(0, 255)
    return table.astype(np.uint8)[values]


def check_full_range(values: np.ndarray) -> None:
    """A 12-bit camera's values would be nearly black. Widened 8-bit ones are truly dark."""
    if values.max() <= _MOST_OF_14_BITS and (values % 257).any() and (values % 256).any():
        raise ValueError(
            f"it has 16 bits but its brightest value is {values.max()}, and the model knows only "
            "8-bit pictures; scale it to 8 bits, or train on pictures like it"
        )


def used_levels(counts: np.ndarray) -> Levels:
    """The range that deep pictures use, from the count of each value, a few stray pixels aside."""
    black, white = np.searchsorted(np.cumsum(counts) / counts.sum(), [0.0005, 0.9995]).tolist()
    if white - black >= 2**15:
        return FULL_RANGE
    # Rounded outwards, so that a few more pictures seldom move it.
    step = 2 ** max(0, (white - black).bit_length() - 6)
    return black // step * step, max(black + 1, -(-white // step) * step)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def has_deep_colour(picture: Any) -> bool:
    """Whether Pillow is about to drop the low byte of each value."""
    modes = map(_raw_mode, picture.tile[:1] if picture.format in ("PNG", "TIFF") else ())
    return any(re.fullmatch("(LA|RGB[AX]?);16[BLN]", mode) for mode in modes)


def deep_colour(picture: Image.Image, again: Any) -> np.ndarray:
    """Join the high bytes with the low ones, which the same file gives in the other byte order."""
    mode = _raw_mode(again.tile[0])
    grey = mode.startswith("LA")
    other = "RGBA" if grey else mode[:-1] + ("L" if mode.endswith("B") else "B")
    again.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        for tile in again.tile
    ]
    if grey:
        return np.asarray(again).view(">u2").astype(np.uint16)
    return np.asarray(picture).astype(np.uint16) << 8 | np.asarray(again)


def as_mode(picture: Image.Image, mode: str) -> Image.Image:
    return picture if picture.mode == mode else picture.convert(mode)


def _in_strips(
    picture: Image.Image, mode: str, change: Callable[[Image.Image], Image.Image]
) -> Image.Image:
    """Changing the whole at once would hold several copies of it."""
    result = Image.new(mode, picture.size)
    for top in range(0, picture.height, _STRIP):
        strip = picture.crop((0, top, picture.width, min(top + _STRIP, picture.height)))
        result.paste(as_mode(change(strip), mode), (0, top))
    return result


def opaque(picture: Image.Image, rules: Rules) -> Image.Image:
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if not picture.has_transparency_data:
        return as_mode(picture, mode)

    def on(colour: str) -> Image.Image:
        def laid(strip: Image.Image) -> Image.Image:
            ground = Image.new("RGBA", strip.size, colour)
            return Image.alpha_composite(ground, as_mode(strip, "RGBA"))

        return _in_strips(picture, mode, laid)

    on_white = on("white")
    if not rules.as_shown or np.min(on_white.getextrema()) < NEARLY_WHITE:
        return on_white
    on_black = on("black")
    return on_black if on_black.getbbox() else on_white


def _encoded(light: np.ndarray) -> np.ndarray:
    light = light.clip(0, 1)
    srgb = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.round(255 * srgb).astype(np.uint8)


def _changes_nothing(transform: Any, mode: str) -> bool:
    levels = np.arange(0, 256, 15).astype(np.uint8)
    grid = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    before = Image.fromarray(grid).convert(mode)
    after = np.asarray(transform.apply(before), int)
    return np.abs(after - np.asarray(before.convert("RGB"))).max() <= 2


@functools.lru_cache(16)
def _transform(profile: bytes, mode: str, by_name: bool) -> Any:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if by_name and "sRGB" in ImageCms.getProfileDescription(source):
            return None
        # The transform is shared between threads, so it must keep no state.
        transform = ImageCms.buildTransform(
            source,
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            ImageCms.Flags.NOCACHE,
        )
    except (OSError, ImageCms.PyCMSError):
        return None  # Viewers too pass over a profile that is damaged, or for other channels.
    return transform if by_name or not _changes_nothing(transform, mode) else None


def _to_xyz(primaries: int) -> np.ndarray:
    x, y = np.reshape((*_PRIMARIES[primaries], *_D65), (4, 2)).T
    colours = np.stack([x, y, 1 - x - y]) / y
    return colours[:, :3] * np.linalg.solve(colours[:, :3], colours[:, 3])


def _from_coded_space(picture: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """HEIC, AVIF and PNG may name their colours by two codes, in place of a profile."""
    if transfer in _HIGH_DYNAMIC_RANGE:
        raise ValueError("it has a high dynamic range (PQ or HLG); export it as sRGB")
    primaries = primaries if primaries in _PRIMARIES else 1
    if primaries == 1 and transfer != _LINEAR:
        return picture
    light = np.arange(256) / 255
    if transfer != _LINEAR:
        light = np.where(light < 0.04045, light / 12.92, ((light + 0.055) / 1.055) ** 2.4)
    mixing = np.float32(np.linalg.solve(_to_xyz(1), _to_xyz(primaries)).T)

    def converted(strip: Image.Image) -> Image.Image:
        values = light.astype(np.float32)[np.asarray(as_mode(strip, "RGB"))]
        return Image.fromarray(_encoded(values @ mixing))

    return _in_strips(picture, picture.mode, converted)


def in_srgb(picture: Image.Image, info: dict[Any, Any], rules: Rules) -> Image.Image:
    if profile := info.get("icc_profile"):
        transform = _transform(profile, picture.mode, by_name=not rules.as_shown)
        mode = "L" if picture.mode == "L" else "RGB"
        return as_mode(transform.apply(picture), mode) if transform else picture
    if rules.as_shown and (codes := info.get("nclx_profile")):
        space = codes["color_primaries"], codes["transfer_characteristics"]
        return _from_coded_space(picture, *space)
    gamma = info.get("gamma")  # a PNG's
    if gamma and "srgb" not in info and abs(2.2 * gamma - 1) > 0.05:
        table = _encoded((np.arange(256) / 255) ** (1 / gamma))
        return picture.point(table.tolist() * len(picture.getbands()))
    return picture
