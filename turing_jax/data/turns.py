"""Turned copies of the training pictures, where those show that parts lie at any angle."""

import numpy as np
import scipy

from turing_jax.data.samples import Images, Samples
from turing_jax.grouping import limit
from turing_jax.runtime.process import note

_ENOUGH_VIEWS, _MOST_ANGLES = 128, 8  # pictures and copies together; and the angles of each
_LOOKED_AT, _BINS, _SIDE = 32, 72, 112
# Of the correlation between two pictures' directions of edges: once turned, and gained by that.
_ALIKE, _GAINED = 0.7, 0.35


def _directions(pixels: np.ndarray) -> np.ndarray:
    """How strong the edges are in each direction, wherever they lie; centred, and of length 1."""
    blur, grey = max(1, max(pixels.shape) / _SIDE), pixels.mean(-1)
    down, across = (scipy.ndimage.gaussian_filter(grey, blur, order) for order in ((1, 0), (0, 1)))
    bins = (np.arctan2(down, across) % np.pi * _BINS / np.pi).astype(int) % _BINS
    strengths = np.bincount(bins.ravel(), (down**2 + across**2).ravel(), _BINS)
    strengths -= strengths.mean()
    return strengths / (np.linalg.norm(strengths) + 1e-9)


def lie_at_any_angle(images: Images) -> bool:
    """Whether most pairs look alike once one is turned, but not at 0 or 90 degrees."""
    waves = np.fft.rfft([_directions(images[row]) for row in limit(len(images), _LOOKED_AT)])
    first, second = np.triu_indices(len(waves), 1)
    by_turn = np.fft.irfft(waves[first] * waves[second].conj())
    best, square = by_turn.max(1), by_turn[:, [0, _BINS // 2]].max(1)
    return len(waves) > 2 and np.median(best) > _ALIKE and np.median(best - square) > _GAINED


def turned_copies(samples: Samples, setting: str) -> tuple[Samples, np.ndarray]:
    """Also return each one's original. Many pictures show all angles already, and get none."""
    angles = min(_MOST_ANGLES, _ENOUGH_VIEWS // len(samples))
    wanted = angles > 1 and setting != "no"
    if not (wanted and (setting == "yes" or lie_at_any_angle(samples.images))):
        return samples.select(slice(0)), np.empty(0, int)
    note(f"Parts lie at any angle, so each is learnt at {angles}; inspect.turns=no stops that")
    pixels = [
        scipy.ndimage.rotate(picture, 360 * turn / angles, reshape=False, order=1, mode="reflect")
        for picture in samples.images[:]
        for turn in range(1, angles)
    ]
    return Samples(Images(np.stack(pixels))), np.arange(len(samples)).repeat(angles - 1)
