"""A few numbers for each picture that mirroring, turning, brightening and saving leave alone.

They are the strengths of its coarse waves without their phases, so they cannot be drawn.
"""

import numpy as np
import scipy
from PIL import Image

SIZE = 144
FARTHEST = 0.3  # between the sketches of copies; the patterns have length 1
_CONTRAST_WEIGHT = 0.15  # so that a seventh of the contrast is as far as a copy can be
_BLANK_MIDDLE = 0.2  # of the whole picture's contrast
_SIDE, _WAVES, _RINGS, _HARMONICS = 32, 12, 9, 16
_RADII, _ANGLES = np.linspace(1.7, 15, _RINGS)[:, None], np.linspace(0, 2 * np.pi, 64, False)
_RING_POINTS = (_SIDE - 1) / 2 + _RADII * np.array([np.sin(_ANGLES), np.cos(_ANGLES)])[:, None]


def _thumbnail(picture: Image.Image, box: tuple[float, float, float, float]) -> np.ndarray:
    return np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box), np.float32)


def _with_contrast(strengths: np.ndarray, contrast: float) -> np.ndarray:
    """The first number parts a picture from a copy that darkness has ruined."""
    pattern = strengths.ravel()[1:]
    return np.r_[
        _CONTRAST_WEIGHT * np.log(contrast + 1), pattern / (np.linalg.norm(pattern) + 1e-3)
    ]


def sketch(pixels: np.ndarray) -> np.ndarray:
    """Return two views: of the whole, for any stretch, and of the middle, for any angle."""
    picture, (height, width) = Image.fromarray(pixels.mean(-1, np.float32)), pixels.shape[:2]
    whole = _thumbnail(picture, (0, 0, width, height))
    waves = abs(scipy.fft.dctn(whole, norm="ortho")[:_WAVES, :_WAVES])
    waves *= np.hypot(*np.indices(waves.shape))
    # A quarter turn exchanges the waves across with those down.
    waves = np.where(np.tri(_WAVES), np.maximum(waves, waves.T), np.minimum(waves, waves.T))
    stretched = _with_contrast(waves, whole.std())

    left, top = max(0, width - height) / 2, max(0, height - width) / 2
    middle = _thumbnail(picture, (left, top, width - left, height - top))
    rings = scipy.ndimage.map_coordinates(middle, _RING_POINTS, order=1)
    if rings.std() < _BLANK_MIDDLE * whole.std():  # a blank middle would match every other
        return np.stack([stretched, stretched])
    around = abs(np.fft.rfft(rings - rings.mean())[:, :_HARMONICS]) * np.arange(1, _HARMONICS + 1)
    return np.stack([stretched, _with_contrast(around, rings.std())])
