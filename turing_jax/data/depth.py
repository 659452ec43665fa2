"""Pictures of over 8 bits, and the range of their values that becomes black to white."""

import re
from typing import Any

import numpy as np
from PIL import Image

Levels = tuple[int, int]  # the 16-bit values that become black and white

FULL_RANGE = (0, 65535)
_MOST_OF_14_BITS = 2**14 - 1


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
